"""Choosing exemplars."""

import torch
from torch import Tensor


def herd(features: Tensor, count: int) -> list[int]:
    """Rows of (N, d) features, greedily chosen so that their running mean follows the class's."""
    centred = features - features.mean(0)
    cost, total = centred.square().sum(1), torch.zeros_like(centred[0])
    chosen: list[int] = []
    for _ in range(min(count, len(features))):
        chosen.append(int((cost + 2 * centred @ total).argmin()))
        cost[chosen[-1]] = torch.inf
        total = total + centred[chosen[-1]]
    return chosen
