"""The centre and the scales of the features, derived from class statistics alone."""

import torch

from hdfa_plugins.core.classes import ClassStatistics
from hdfa_plugins.core.columns import column_gains
from hdfa_plugins.core.embedding import Embedding

# A column whose classes are this many times its own variance apart begins to count as decisive.
_DECISIVE = 4.0


@torch.no_grad()
def derive_frame(embedding: Embedding, statistics: ClassStatistics) -> None:
    """Set `embedding.place`. Every class counts alike, whenever it came and however large."""
    (centre, within, between), freedom = statistics.by_column(), statistics.freedom()
    total = within + between
    variance = within + between * (0.01 + 2 / (freedom + 2))
    # A ReLU that seldom fires is on the scale of what it gives when it does.
    rarity = 1 + total / (centre - embedding.zero()).square().clamp_min(1e-35)
    variance = variance * rarity.where(embedding.rooted, 1)
    varies = total > (1e-6 * centre).square() + 1e-35
    apart = between / variance.clamp_min(1e-35)
    decisive = (apart / _DECISIVE - 1).clamp(0, 1) * embedding.by_class
    gain = column_gains(variance, varies, max(1, freedom, min(4, len(statistics) - 1)), decisive)
    embedding.centre, embedding.gain = centre, gain
    embedding.typical2 = (total * gain**2).sum()
