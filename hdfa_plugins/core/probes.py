"""Leaving probes out of the statistics, and keeping their scores in their place."""

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins._support.devices import at_once
from hdfa_plugins.core.classes import ClassStatistics
from hdfa_plugins.core.ragged import column, places_by_class, places_in_class
from hdfa_plugins.core.scatter import without_rows

_FOLDS = 5
_LEFT_OUT = 0.05  # of a class at a time, if that takes no more than _FOLDS refits
_LEAST_LEFT = 0.02  # of a column's scatter, which is about what rounded probes can take


def folds_of(statistics: ClassStatistics) -> Tensor:
    """The fold in which each probe is left out; −1 where its class cannot spare it."""
    rows = statistics.rows_of(statistics.probe_classes).cpu().numpy()
    sizes = statistics.size.cpu().double().numpy()[rows]
    needed = np.ceil(np.bincount(rows)[rows] / (_LEFT_OUT * sizes))
    count = int(min(_FOLDS, needed.max(where=sizes > 1.9, initial=1)))
    folds = np.where(sizes > 1.9, (places_in_class(rows) + rows) % count, -1)
    return statistics.classes.new_tensor(folds)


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
    changed, owners = np.unique(rows.cpu().numpy(), return_inverse=True)
    places, present = places_by_class(owners)
    gone = gone[places] * column(present, gone)
    gone = torch.cat([gone, (step * rest.size[:, None].sqrt())[changed, None]], 1)
    most = at_once(gone.device, statistics.factor[0].numel())
    for at in (slice(start, start + most) for start in range(0, len(changed), most)):
        rest.factor[changed[at]] = without_rows(statistics.factor[changed[at]], gone[at])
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
    owners = torch.cat([ids, statistics.score_classes])
    rows, weights = statistics.rows_of(owners).cpu().numpy(), both[:, 1].cpu().numpy()
    fresh = np.bincount(rows[: len(ids)], minlength=len(statistics))
    total = np.bincount(rows[len(ids) :], weights[len(ids) :], len(statistics)).astype(float)
    np.maximum.at(total, rows[: len(ids)], weights[: len(ids)])
    kept = np.flatnonzero(places_in_class(rows) < fresh.clip(statistics.quota())[rows])
    each = column(total[rows[kept]] / np.bincount(rows[kept])[rows[kept]], both)
    new.scores, new.score_classes = torch.cat([both[kept, :1], each], 1), owners[kept]
    return new
