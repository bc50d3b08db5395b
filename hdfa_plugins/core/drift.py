"""Moving class statistics as the same samples' features moved, from `before` to `after`."""

import math

import torch
from torch import Tensor

from hdfa_plugins._support.devices import at_once, identity_like
from hdfa_plugins.core.classes import ClassStatistics, symmetric
from hdfa_plugins.core.moments import within_classes
from hdfa_plugins.core.scatter import leading_directions

_RIDGE = 0.3
# Ridges, each with the multiple of the identity that it pulls the map toward. The later ones are
# for a network that has moved far, seen through fewer samples than it has features.
_FREE_MAPS = ((0.015, 1.0), (0.15, 0.7), (1.0, 0.4), (3.0, 0.2))
# Those blur the directions in which only old classes differ, so each must explain this much more.
_WORTH = 0.05
# The network has been trained on a class's exemplars, so they have moved more kindly than its other
# samples. This share of the class would earn half of their say in its mean.
_EXEMPLAR_DOUBT = 0.25
_LEFT_OUT, _SHRINKAGE = 10, 0.05  # classes that are left out in turn, at most


@torch.no_grad()
def carry_plainly(
    old: ClassStatistics, before: Tensor, after: Tensor, labels: Tensor, new: ClassStatistics
) -> ClassStatistics:
    """Fill the empty `new`, for features that stiff distillation has kept nearly in place.

    A linear map, fitted within classes and shrunk toward the identity, carries the scatters.
    A class's mean follows its own samples, or the map where it has none.
    """
    ids = labels.unique()
    (then, source), (now, target) = (within_classes(x, labels) for x in (before, after))
    gram, identity = source.mT @ source, identity_like(before.shape[1], before)
    # Fewer samples than dimensions cannot pin the map down, so the ridge grows as they thin.
    ridge = _RIDGE * gram.trace() / min(before.shape) + 1e-6
    carry = identity + torch.linalg.solve(gram + ridge * identity, source.mT @ (target - source))

    anchors = [x.mean(0).repeat(len(old), 1) for x in (before, after)]
    known = torch.isin(ids, old.classes)
    for anchor, means in zip(anchors, (then, now), strict=True):
        anchor[old.rows_of(ids[known])] = means[known]
    old.mapped(carry, new).mean = anchors[1] + (old.mean - anchors[0]) @ carry
    return new


@torch.no_grad()
def carry_with_doubt(
    old: ClassStatistics, before: Tensor, after: Tensor, labels: Tensor, new: ClassStatistics
) -> ClassStatistics:
    """Fill the empty `new`, for features that were free to move.

    A ridge regression, after ≈ before · A, gives m′ = m A and Σ′ = AᵀΣA + Cov(error). Without the
    last term, a carried class would have no variance where the old features predict nothing, and
    would reject its own samples.
    """
    count, (carry, errors) = len(before), _free_map(before, after)
    mean = after.mean(0) + (old.mean - before.mean(0)) @ carry
    known = torch.isin(labels, old.classes)
    rows, own = old.rows_of(labels[known]), errors[known]
    seen = torch.zeros_like(mean[:, :1]).index_add_(0, rows, torch.ones_like(own[:, :1]))
    doubt = _EXEMPLAR_DOUBT * old.size[:, None]
    mean = mean + torch.zeros_like(mean).index_add_(0, rows, own) / (seen + doubt)

    old.mapped(carry, new).mean = mean
    _widen(new, errors / count**0.5)
    new.probes[:, 1:] += errors.flip(0)[torch.arange(len(new.probes), device=errors.device) % count]
    return new


@torch.no_grad()
def miss_of_means(carried: ClassStatistics, before: Tensor, after: Tensor, labels: Tensor) -> float:
    """How far a map misses the mean of a class that it was not fitted to.

    That is a squared Mahalanobis distance, over that from a `carried` class to its nearest
    neighbour. So from about 1 on, classes that have no samples may have changed places.
    """
    ids, misses = labels.unique(), []
    if len(ids) < 2:
        return math.inf
    for label in ids[:: math.ceil(len(ids) / _LEFT_OUT)]:
        out = labels == label
        then, now = (x[out].mean(0) - x[~out].mean(0) for x in (before, after))
        misses.append(now - then @ _free_map(before[~out], after[~out])[0])
    scatter = carried.pooled()
    scatter.diagonal().add_(_SHRINKAGE * scatter.diagonal().mean() + 1e-12)
    root = torch.linalg.cholesky(scatter).mT
    means, missed = (
        torch.linalg.solve_triangular(root, x, upper=True, left=False)
        for x in (carried.mean - carried.mean.mean(0), torch.stack(misses))
    )
    nearest = torch.cdist(means, means).fill_diagonal_(math.inf).amin(1)
    return float(missed.square().sum(1).mean() / nearest.square().mean().clamp_min(1e-30))


def _free_map(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    source, target = before - before.mean(0), after - after.mean(0)
    maps = (_regression(source, target, *own) for own in _FREE_MAPS)
    carry, errors = next(maps)
    worth = _WORTH * target.norm() ** 2
    while errors.norm() ** 2 > worth and (other := next(maps, None)):
        if errors.norm() ** 2 - other[1].norm() ** 2 <= worth:
            break
        carry, errors = other
    return carry, errors


def _regression(source: Tensor, target: Tensor, ridge: float, kept: float) -> tuple[Tensor, Tensor]:
    """The map between centred features, and its leave-one-out errors: residual / (1 − leverage)."""
    gram, identity = source.mT @ source, identity_like(source.shape[1], source)
    pull = ridge * gram.trace() / min(source.shape) + 1e-12
    solved = torch.linalg.solve(gram + pull * identity, source.mT)
    carry = kept * identity + solved @ (target - kept * source)
    leverage = (source * solved.mT).sum(1, keepdim=True) + 1 / len(source)
    return carry, (target - source @ carry) / (1 - leverage).clamp_min(0.05)


def _widen(statistics: ClassStatistics, doubt: Tensor) -> None:
    """Add doubtᵀ doubt to every class's covariance.

    Its leading directions compete for a place in each factor. Left among the remainders, they
    would make carried classes look unlike fresh ones, which costs about a point.
    """
    rank, freedom = statistics.factor.shape[1], statistics.size - 1
    variance = (statistics.factor.square().sum((1, 2)) + statistics.remainder) / statistics.size
    added = (doubt.square().sum() / (variance + doubt.square().sum()).clamp_min(1e-30))[:, None]
    statistics.part_spread = statistics.parts.spread * (1 - added) + added
    if not rank:
        return
    leading, rest = leading_directions(doubt, rank)
    cut = statistics.cut + freedom.sum() * rest.mT @ rest
    remainder, factor = statistics.remainder + freedom * rest.square().sum(), statistics.factor
    size = at_once(doubt.device, 2 * rank * doubt.shape[1])
    for own, count, left in zip(
        *(t.split(size) for t in (factor, freedom, remainder)), strict=True
    ):
        rows = torch.cat([own, leading * count.sqrt()[:, None, None]], 1)
        own[:], rest = leading_directions(rows, rank)
        cut.addmm_(rest.flatten(0, 1).mT, rest.flatten(0, 1))
        left += rest.square().sum((1, 2))
    statistics.cut, statistics.remainder = symmetric(cut), remainder
