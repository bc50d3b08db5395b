"""Columns with heavy tails, and the map scale · asinh((x − centre) / scale) that shortens those."""

import math

import torch
from torch import Tensor

WIDE = 48  # dimensions; narrower features are more often a table's
_SCALES = (2.0, 0.5, 0.1)  # times a column's typical deviation from the centre
_MARGIN = 0.25  # in nats a value
_WIDE_MARGIN, _SCREENED = 0.2, 24  # Wide features must gain that on average over so many columns.
_OTHER_UNIT = 30.0  # times the usual class's spread
_TRIMMED = 0.005  # at each end, so that a lone wild value tames nothing


def tame(x: Tensor, bends: Tensor, inverse: bool = False) -> Tensor:
    """`bends` is (2, d): the centres, and the scales, 0 where a column stays. Or it is empty."""
    if not len(bends):
        return x
    centre, scale = bends[0], bends[1].where(bends[1] > 0, 1)
    bent = (
        (x / scale).sinh() * scale + centre if inverse else ((x - centre) / scale).asinh() * scale
    )
    return bent.where(bends[1] > 0, x)


def choose_bends(x: Tensor, labels: Tensor) -> Tensor:
    """For each column of (N, d) samples, the map under which it is most like a Gaussian in a class.

    The likelihood counts the map's slope, and one variance for all classes. So classes that merely
    lie far apart tame nothing. Values at a column's floor are left out, as a ReLU's zeros must be.
    """
    usual = _in_the_usual_unit(x, labels)
    x, labels = x[usual], labels[usual]
    if len(x) < 3:
        return x[:0]
    if x.shape[1] >= WIDE:
        some = x[:, :: x.shape[1] // _SCREENED]
        if _best_bends(some, labels)[1].relu().mean() < _WIDE_MARGIN:
            return x[:0]
    bends, gain = _best_bends(x, labels)
    return bends * (gain > _MARGIN) if (gain > _MARGIN).any() else x[:0]


def _in_the_usual_unit(x: Tensor, labels: Tensor) -> Tensor:
    """The rows of classes that are not far wider than the others in column after column.

    One that is would pass for a heavy tail, and its map would outlast its replacement.
    """
    _, groups, counts = labels.unique(return_inverse=True, return_counts=True)
    means = x.new_zeros(len(counts), x.shape[1]).index_add(0, groups, x) / counts[:, None]
    sizes = torch.zeros_like(means).index_add(0, groups, (x - means[groups]).abs())
    logs = (sizes / counts[:, None]).masked_fill(sizes == 0, torch.nan).log()
    excess = (logs - logs.nanmedian(0).values).nanmedian(1).values
    return ~(excess > math.log(_OTHER_UNIT))[groups]


def _best_bends(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's best map, and its gain in nats a value, less what chance would give."""
    ordered, trimmed = x.sort(0).values, math.ceil(_TRIMMED * len(x))
    low, high = ordered[trimmed], ordered[-1 - trimmed]
    x, groups = x.clamp(low, high), labels.unique(return_inverse=True)[1]
    counted = (x > ordered[2 * trimmed]) | (ordered[2 * trimmed] > ordered[0])
    sums = x.new_zeros(int(groups.max()) + 1, x.shape[1])
    counts = sums.index_add(0, groups, counted.to(x))

    def log_spread(values: Tensor) -> Tensor:
        means = sums.index_add(0, groups, values * counted) / counts.clamp_min(1)
        return ((values - means[groups]) * counted).norm(dim=0).log()

    plain, freedom = log_spread(x - low), (counts - 1).relu().sum(0)
    best, bends = torch.zeros_like(low), x.new_zeros(2, x.shape[1])
    for centre in (ordered[len(x) // 2], low):
        typical = typical_deviation(x - centre)
        for scale in (typical * factor for factor in _SCALES):
            u = (x - centre) / scale
            slope = (u.square().log1p() * counted).sum(0) / counts.sum(0) / -2
            gain = (plain - log_spread(u.asinh() * scale) + slope).nan_to_num(0, 0, 0)
            bends, best = torch.stack([centre, scale]).where(gain > best, bends), best.maximum(gain)
    return bends, best - math.log(2 * len(_SCALES) * x.shape[1]) / freedom


def typical_deviation(deviations: Tensor) -> Tensor:
    """Each column's median size among those that are not zero; NaN where all are."""
    return deviations.abs().masked_fill(deviations == 0, torch.nan).nanmedian(0).values
