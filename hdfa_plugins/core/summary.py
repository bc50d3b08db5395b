"""What is remembered of a batch of classes, and picking classes from several batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hdfa_plugins.core.parts import Parts
from hdfa_plugins.core.ragged import Numbers


class Tally(NamedTuple):
    """The numbers of each class that the host holds.

    Copies of a sample add to its weight, and weights move the moments. Neither is evidence. So
    `size` is (Σ √w)² / Σ w over the different samples: their number, where they weigh alike.
    """

    label: Numbers
    count: Numbers  # type: ignore[assignment]  # samples that were given
    mass: Numbers  # the sum of their weights
    size: Numbers
    sketch: Numbers
    # How many of these are not padding:
    rank: Numbers
    parts: Numbers
    probes: Numbers


class Summary(NamedTuple):
    """Of C classes, padded with zeros. A scatter is `size` times the weighted covariance."""

    tally: Tally
    mean: Tensor  # (C, d)
    factor: Tensor  # (C, r, d): the scatter's leading directions
    remainder: Tensor  # (C,): the trace of the rest of it
    probes: Tensor  # (C, P, 1 + d): some samples' weights in the scatter, and their deviations
    parts: Parts

    def places(self) -> dict[int, tuple["Summary", int]]:
        """Where each label stands."""
        return {label: (self, row) for row, label in enumerate(self.tally.label.tolist())}


def picked(places: Sequence[tuple[Summary, int]]) -> Summary:
    """Those rows of those summaries, with no more padding than they need."""
    groups: dict[int, tuple[Summary, list[int], list[int]]] = {}
    for to, (summary, row) in enumerate(places):
        _, rows, targets = groups.setdefault(id(summary), (summary, [], []))
        rows.append(row)
        targets.append(to)
    summaries, sources, goals = zip(*groups.values(), strict=True)
    order = np.concatenate(goals).argsort()
    tally = Tally(
        *(
            np.concatenate([own[rows] for own, rows in zip(field, sources, strict=True)])[order]
            for field in zip(*(summary.tally for summary in summaries), strict=True)
        )
    )

    def stacked(tensors: Sequence[Tensor], used: Numbers | None) -> Tensor:
        tensors = [own if used is None else own[:, : used.max()] for own in tensors]
        shape = map(max, zip(*(own.shape[1:] for own in tensors), strict=True))
        whole = tensors[0].new_zeros(len(places), *shape)
        for own, rows, targets in zip(tensors, sources, goals, strict=True):
            all_rows = rows == list(range(len(own)))
            whole[targets, *map(slice, own.shape[1:])] = own if all_rows else own[rows]
        return whole

    fields = zip(*((*summary[1:-1], *summary.parts) for summary in summaries), strict=True)
    used = None, tally.rank, None, tally.probes, *[tally.parts] * len(Parts._fields)
    mean, factor, remainder, probes, *parts = map(stacked, fields, used)
    return Summary(tally, mean, factor, remainder, probes, Parts(*parts))
