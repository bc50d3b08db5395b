"""Leaving probes out of the statistics, and keeping their scores in their place."""

import math

import torch
from torch import Tensor

from hdfa_plugins.method.statistics.classes import ClassStatistics
from hdfa_plugins.method.statistics.moments import by_label
from hdfa_plugins.method.statistics.scatter import without_rows

_FOLDS = 5
_LEFT_OUT = 0.05  # of a class at a time, if that takes no more than _FOLDS refits
_LEAST_LEFT = 0.02  # of a column's scatter, which is about what rounded probes can take


def folds_of(statistics: ClassStatistics) -> Tensor:
    """The fold in which each probe is left out; −1 where its class cannot spare it."""
    rows, sizes = statistics.rows_of(statistics.probe_classes), statistics.size.tolist()
    groups = {row: own for row, own in by_label(rows).items() if sizes[row] > 1.9}
    needed = (math.ceil(len(own) / (_LEFT_OUT * sizes[row])) for row, own in groups.items())
    folds, count = torch.full_like(rows, -1), min(_FOLDS, max(needed, default=0))
    for row, own in groups.items():
        folds[own] = (torch.arange(len(own), device=own.device) + row) % count
    return folds


def samples_of(statistics: ClassStatistics, chosen: Tensor) -> Tensor:
    rows = statistics.rows_of(statistics.probe_classes[chosen])
    return statistics.probes[chosen, 1:] + statistics.mean[rows]


def put_probes(statistics: ClassStatistics, ids: Tensor, samples: Tensor) -> None:
    """Let these (N, d) samples, which the statistics have taken in, be their classes' probes."""
    stays = ~torch.isin(statistics.probe_classes, ids)
    deviations = samples - statistics.mean[statistics.rows_of(ids)]
    probes = torch.cat([torch.ones_like(deviations[:, :1]), deviations], 1)
    statistics.probes = torch.cat([statistics.probes[stays], probes])
    statistics.probe_classes = torch.cat([statistics.probe_classes[stays], ids])


def without_probes(statistics: ClassStatistics, chosen: Tensor) -> ClassStatistics:
    """A copy without parts that never saw the probes `chosen`, as nearly as the factors allow."""
    rest, (weight, gone) = statistics.copy(), statistics.probes[chosen].tensor_split([1], 1)
    rows, size = statistics.rows_of(statistics.probe_classes[chosen]), statistics.size
    rest.size = size.index_add(0, rows, -weight[:, 0]).clamp_min(1)
    total = torch.zeros_like(statistics.mean).index_add_(0, rows, gone * weight)
    step, gone, whole = -total / rest.size[:, None], gone * weight.sqrt(), statistics.pooled()
    rest.mean, pooled = statistics.mean + step, whole - gone.mT @ gone + total.mT @ step
    # A column that varied in those probes alone would keep a rounding error as its variance.
    pooled.diagonal().clamp_(min=_LEAST_LEFT * whole.diagonal())
    rest.remainder = statistics.remainder * (rest.size - 1) / (size - 1).clamp_min(1)
    rest.factor, rest.part_share = statistics.factor.clone(), statistics.parts.share[:, :0]
    for row, own in by_label(rows).items():
        shift = step[row, None] * rest.size[row].sqrt()
        rest.factor[row] = without_rows(statistics.factor[row], torch.cat([gone[own], shift]))
    rest.cut = pooled - rest.factor.flatten(0, 1).mT @ rest.factor.flatten(0, 1)
    return rest


def with_scores(statistics: ClassStatistics, ids: Tensor, scores: Tensor) -> ClassStatistics:
    """A copy without probes, which has these `scores` of the classes `ids` before its old ones.

    A class's scores count for 1 at most, together. A small class is much changed by leaving a
    sample out, so its scores count for less.
    """
    new, size = statistics.copy(), statistics.size[statistics.rows_of(ids)]
    new.drop_probes()
    both = torch.cat([torch.stack([scores, (size - 1) / (size + 1)], 1), statistics.scores])
    owners, kept = torch.cat([ids, statistics.score_classes]), []
    for rows in by_label(owners).values():
        old = statistics.scores[rows[rows >= len(ids)] - len(ids), 1].sum()
        total = old if rows[0] >= len(ids) else old.maximum(both[rows[0], 1])
        kept.append(rows := rows[: max(statistics.quota(), int((rows >= len(ids)).sum()))])
        both[rows, 1] = total / len(rows)
    rows = torch.cat(kept) if kept else owners
    new.scores, new.score_classes = both[rows], owners[rows]
    return new
