"""Pooling what the classes' factors leave out, so that no single class can take the pool over.

Nothing can be taken back out of that sum. So a class that is far wider than the usual one, as one
in a wrong unit is, stays out of it, and does no harm once it has been replaced.
"""

import math

import torch
from torch import Tensor

_STEP, _WIDEST = 4.0, 3  # A class is too wide from about _STEP ** _WIDEST times the usual variance.


def levels_of(factor: Tensor, remainder: Tensor, size: Tensor) -> Tensor:
    """The order of magnitude of each class's variance; NaN where its factor lacks nothing."""
    variance = (factor.norm(dim=(-2, -1)) ** 2 + remainder) / size
    return (variance.log2() / math.log2(_STEP)).floor().where(remainder > 0, torch.nan)


def trimmed(cut: Tensor, remainder: Tensor, levels: Tensor) -> Tensor:
    """With the trace that the classes which are not too wide have left out."""
    trace = (remainder * (levels <= levels.nanmedian() + _WIDEST)).sum()
    return cut * (trace / cut.trace().clamp_min(1e-30)).clamp_max(2)


class Cuts:
    """Sums by level, until the usual level is known."""

    def __init__(self, like: Tensor) -> None:
        self._zero, self._sums = torch.zeros_like(like), dict[float, Tensor]()

    def add(self, scatter: Tensor, level: float) -> None:
        if math.isfinite(level):
            self._sums[level] = self._sums.get(level, self._zero) + scatter

    def add_rows(self, rests: Tensor, levels: Tensor) -> None:
        """The scatters of (C, n, d) rows, each class's at its level."""
        for level in (levels := levels.cpu())[levels.isfinite()].unique():
            own = rests[levels == level].flatten(0, 1)
            self.add(own.mT @ own, float(level))

    def total(self, levels: Tensor) -> Tensor:
        widest = float(levels.nanmedian()) + _WIDEST if self._sums else 0
        return sum((own for level, own in self._sums.items() if level <= widest), self._zero)
