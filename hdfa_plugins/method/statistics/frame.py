"""The centre and the scales of the features, derived from class statistics alone."""

import math

import torch
from torch import Tensor

from hdfa_plugins.method.statistics.classes import ClassStatistics
from hdfa_plugins.method.statistics.embedding import Embedding

# Columns are left as they are while the variance of their log-variances is below the first number,
# as a network's are. From the second, as in most tables, each is scaled to the same spread.
_ALIKE, _UNLIKE = 0.8, 2.0
_OUTLIER = math.log(30)  # A lone column's variance is always brought this near the others'.


@torch.no_grad()
def derive_frame(embedding: Embedding, statistics: ClassStatistics) -> None:
    """Set `embedding.place`. Every class counts alike, whenever it came and however large."""
    centre, freedom = statistics.mean.mean(0), int(statistics.count.sum()) - len(statistics)
    within = statistics.pooled.diagonal().clamp_min(0) / max(1, freedom)
    between = (statistics.mean - centre).square().mean(0)
    total = within + between
    variance = within + between * (0.01 + 2 / (freedom + 2))
    # A ReLU that seldom fires is on the scale of what it gives when it does.
    rarity = 1 + total / (centre - embedding.zero()).square().clamp_min(1e-35)
    variance = variance * rarity.where(embedding.rooted, 1)
    varies = total > (1e-6 * centre).square() + 1e-35
    gain = _column_gains(variance, varies, max(1, freedom, min(4, len(statistics) - 1)))
    embedding.centre, embedding.gain = centre, gain
    embedding.typical2 = (total * gain**2).sum()


def _column_gains(variance: Tensor, varies: Tensor, freedom: int) -> Tensor:
    level = variance.log().masked_fill(~varies, torch.nan)
    level = (level - level.nanmedian()).nan_to_num(0.0)
    # Few samples make equal columns look unequal: this is about the variance of log χ².
    chance = 2 / freedom + 3 / freedom**2
    reach = _OUTLIER + 5 * chance**0.5
    body = level.clamp(-reach, reach)
    unevenness = body.square().sum() / varies.sum().clamp_min(1)
    real = (unevenness - 2 * chance).clamp_min(0)
    share = ((real - _ALIKE) / (_UNLIKE - _ALIKE)).clamp(0, 1) * real / unevenness.clamp_min(1e-6)
    return ((share * body + level - body) / -2).exp()
