"""Letting an episode's queries inform each other.

Soft k-means is from Ren et al., "Meta-Learning for Semi-Supervised Few-Shot Classification", ICLR
2018, and the smoothing from Rodríguez et al., "Embedding Propagation", ECCV 2020.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hdfa_plugins._support.devices import at_once
from hdfa_plugins.geometry.numerics import dot

# Chosen on the validation classes of CIFAR-FS, FC100 and Banking77, with even, skewed and unknown
# queries. Nothing assumes that the classes have equal numbers of queries.
_NEIGHBOURS = 5  # toward which each sample is drawn
_STEPS = 5  # of soft k-means
_SHARPNESS = 10.0  # from cosines to logits
_LEAST_ROWS = 256  # of a product, below which it runs slowly


def transduce(logits: Tensor, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
    """Refine the `logits` (..., Q, ways) that each query got alone, by soft k-means.

    `support` (..., ways, shots, d) and `query` (..., Q, d) are centred features, and `mask` is
    False at padding. A query counts toward a class by its probability of that class, and by its
    cosine to it, so that queries of no known class count little.
    """
    ways, shots = support.shape[-3:-1]
    real = torch.ones_like(support[..., 0]) if mask is None else mask.to(support)
    points = normalize(torch.cat([(support * real[..., None]).flatten(-3, -2), query], -2), dim=-1)
    smoothed, query = _smoothed(points).tensor_split([ways * shots], -2)
    anchors = smoothed.unflatten(-2, (ways, shots)).sum(-2)
    alone, trust = logits.log_softmax(-1), real.sum(-1, True).mean(-2, True).sqrt()
    weights = torch.zeros_like(alone)
    for _ in range(_STEPS):
        sums = anchors + weights.mT @ query
        # Each query meets the classes without its own part in them.
        dots = query @ sums.mT
        norm2 = sums.square().sum(-1).unsqueeze(-2) - 2 * weights * dots + weights**2
        cosines = (dots - weights) * norm2.clamp_min(1e-12).rsqrt()
        logits = _SHARPNESS * cosines + trust * alone
        probabilities = logits.softmax(-1)
        fit = (probabilities * cosines).sum(-1, True).clamp_min(1e-6)
        weights = probabilities * fit / fit.amax(-2, True)
    return logits / (1 + trust)


def _smoothed(points: Tensor) -> Tensor:
    """Unit vectors (..., N, d), each drawn toward its nearest others. Zeros stay zeros."""
    rows = _nearest_others(points.detach())
    drawn = points
    for place in rows.split(1, -1):
        others = points.gather(-2, index := place.expand_as(points))
        weight = dot(points, others).relu() / 2
        drawn = (drawn + weight * others).scatter_add(-2, index, weight * points)
    return normalize(drawn, dim=-1)


def _nearest_others(points: Tensor) -> Tensor:
    """Their rows (..., N, k). A few points are compared at a time, which bounds the memory."""
    count, found = points.shape[-2], []
    most = max(_LEAST_ROWS, at_once(points.device, points[..., 0].numel()))
    for start in range(0, count, most):
        cosines = points[..., start : start + most, :] @ points.mT
        cosines.diagonal(start, -2, -1).fill_(-2)
        found.append(cosines.topk(min(_NEIGHBOURS, count - 1), -1).indices)
    return torch.cat(found, -2)
