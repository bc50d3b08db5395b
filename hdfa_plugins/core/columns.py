"""How far to even out the scales of columns."""

import math

import torch
from torch import Tensor

# Columns are left as they are while the variance of their log-variances is below the first number,
# as a network's are. From the second, as in most tables, each is scaled to the same spread.
_ALIKE, _UNLIKE = 0.8, 2.0
_OUTLIER = math.log(30)  # A lone column's variance is always brought this near the others'.


def column_gains(
    variance: Tensor, varies: Tensor, freedom: Tensor | float, decisive: Tensor | float = 0.0
) -> Tensor:
    """A factor (..., d) for each column. A quiet one is raised as far as it is `decisive`."""
    level = variance.log().masked_fill(~varies, torch.nan)
    level = (level - level.nanmedian(-1, True).values).nan_to_num(0.0)
    # Few samples make equal columns look unequal: this is about the variance of log χ².
    chance = 2 / freedom + 3 / freedom**2
    reach = _OUTLIER + 5 * chance**0.5
    body = level.clamp(-reach, reach)  # type: ignore[arg-type]
    unevenness = body.square().sum(-1, True) / varies.sum(-1, True).clamp_min(1)
    real = (unevenness - 2 * chance).clamp_min(0)
    share = ((real - _ALIKE) / (_UNLIKE - _ALIKE)).clamp(0, 1) * real / unevenness.clamp_min(1e-6)
    share = share.maximum(decisive * (level < 0))
    return ((share * body + level - body) / -2).exp()
