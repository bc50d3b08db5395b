"""Drift compensation: moving class statistics as some samples' features have moved.

`before` and `after` are the same samples' features, by the old and by the new network. The idea is
from Yu et al., "Semantic Drift Compensation for Class-Incremental Learning", CVPR 2020. LDC
(Gomez-Villa et al., 2024) learns a linear map for the means, and AdaGauss (Rypeść et al., 2024) one
for the covariances too. The numbers here were chosen on held-out CIFAR-100 training images.
"""

import math

import torch
from torch import Tensor

from hdfa_plugins._support.devices import at_once, identity_like
from hdfa_plugins.core.batched import leading_directions
from hdfa_plugins.core.statistics import ClassStatistics, symmetric, within_classes

# The ridges of the two regressions, in mean eigenvalues of the features' Gram matrix.
_SMALL_DRIFT_RIDGE = 0.3  # for features that distillation has held in place
_RIDGE = 0.015  # for features that were free to move
# The network has been trained on a class's exemplars, so they have moved less than its other
# samples. Exemplars that are this share of the class correct its mean by half of their error.
_EXEMPLAR_PRIOR = 0.25
_MOST_LEFT_OUT = 10  # classes, which `error_of_means` leaves out in turn
_SHRINKAGE = 0.05  # of the covariance by which it measures, in mean eigenvalues


@torch.no_grad()
def compensate_small_drift(
    old: ClassStatistics, before: Tensor, after: Tensor, labels: Tensor
) -> ClassStatistics:
    """The new statistics, for features that stiff distillation has kept nearly in place.

    A linear map, fitted within classes and shrunk toward the identity, moves the scatters.
    A class's mean follows its own samples, or the map where it has none.
    """
    ids = labels.unique()
    (then, source), (now, target) = (within_classes(x, labels) for x in (before, after))
    gram, identity = source.mT @ source, identity_like(before.shape[1], before)
    # Fewer samples than dimensions cannot pin the map down, so the ridge grows as they thin.
    ridge = _SMALL_DRIFT_RIDGE * gram.trace() / min(before.shape) + 1e-6
    matrix = identity + torch.linalg.solve(gram + ridge * identity, source.mT @ (target - source))

    start, end = (x.mean(0).repeat(len(old), 1) for x in (before, after))
    known = torch.isin(ids, old.classes)
    rows = old.rows_of(ids[known])
    start[rows], end[rows] = then[known], now[known]
    new = old.mapped(matrix)
    new.mean = end + (old.mean - start) @ matrix
    return new


@torch.no_grad()
def compensate_drift(
    old: ClassStatistics, before: Tensor, after: Tensor, labels: Tensor
) -> ClassStatistics:
    """The new statistics, for features that were free to move.

    A ridge regression, after ≈ before · A, gives m′ = m A and Σ′ = AᵀΣA + Cov(error). Without the
    last term, an old class would have no variance where the old features predict nothing, and
    would reject its own samples.
    """
    count, (matrix, errors) = len(before), _linear_map(before, after)
    mean = after.mean(0) + (old.mean - before.mean(0)) @ matrix
    known = torch.isin(labels, old.classes)
    rows, of_exemplars = old.rows_of(labels[known]), errors[known]
    ones = torch.ones_like(of_exemplars[:, :1])
    exemplars = mean.new_zeros(len(old), 1).index_add_(0, rows, ones)
    summed_errors = torch.zeros_like(mean).index_add_(0, rows, of_exemplars)

    new = old.mapped(matrix)
    new.mean = mean + summed_errors / (exemplars + _EXEMPLAR_PRIOR * old.size[:, None])
    _widen(new, errors / count**0.5)
    some = torch.arange(len(new.calibration), device=errors.device) % count
    new.calibration[:, 1:] += errors.flip(0)[some]
    return new


@torch.no_grad()
def error_of_means(moved: ClassStatistics, before: Tensor, after: Tensor, labels: Tensor) -> float:
    """How far a map misses the mean of a class that it was not fitted to.

    That is a squared Mahalanobis distance, over that from a `moved` class to its nearest
    neighbour. So from about 1 on, classes that have no samples may have changed places.
    """
    ids, errors = labels.unique(), []
    if len(ids) < 2:
        return math.inf
    for label in ids[:: math.ceil(len(ids) / _MOST_LEFT_OUT)]:
        out = labels == label
        then, now = (x[out].mean(0) - x[~out].mean(0) for x in (before, after))
        errors.append(now - then @ _linear_map(before[~out], after[~out])[0])
    scatter = moved.pooled()
    scatter.diagonal().add_(_SHRINKAGE * scatter.diagonal().mean() + 1e-12)
    root = torch.linalg.cholesky(scatter).mT
    means, white_errors = (
        torch.linalg.solve_triangular(root, x, upper=True, left=False)
        for x in (moved.mean - moved.mean.mean(0), torch.stack(errors))
    )
    nearest = torch.cdist(means, means).fill_diagonal_(math.inf).amin(1)
    return float(white_errors.square().sum(1).mean() / nearest.square().mean().clamp_min(1e-30))


def _linear_map(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """The map between centred features, which the ridge shrinks toward the identity.

    Its leave-one-out errors come with it. They are residual / (1 − leverage).
    """
    source, target = before - before.mean(0), after - after.mean(0)
    is_wide = len(source) < source.shape[1]
    rows = source if is_wide else source.mT  # The smaller of two Gram matrices serves.
    gram = rows @ rows.mT
    gram.diagonal().add_(_RIDGE * gram.trace() / len(gram) + 1e-12)
    solved = torch.linalg.solve(gram, rows)
    solved = solved.mT if is_wide else solved
    matrix = solved @ (target - source)
    matrix.diagonal().add_(1)
    leverage = (source * solved.mT).sum(1, keepdim=True) + 1 / len(source)
    return matrix, (target - source @ matrix) / (1 - leverage).clamp_min(0.05)


def _widen(statistics: ClassStatistics, errors: Tensor) -> None:
    """Add the covariance errorsᵀ errors to every class's covariance.

    Its leading directions compete for a place in each factor. Left among the residuals, they
    would make old classes look unlike fresh ones, which costs about a point.
    """
    rank, dof = statistics.factor.shape[1], statistics.size - 1
    variance = (statistics.factor.square().sum((1, 2)) + statistics.residual) / statistics.size
    added = (errors.square().sum() / (variance + errors.square().sum()).clamp_min(1e-30))[:, None]
    statistics.subcluster_spread = statistics.subclusters.spread * (1 - added) + added
    if not rank:
        return
    leading, rest = leading_directions(errors, rank)
    pooled = statistics.pooled_residual + dof.sum() * rest.mT @ rest
    residual, factor = statistics.residual + dof * rest.square().sum(), statistics.factor
    size = at_once(errors.device, 2 * rank * errors.shape[1])
    for factors, count, left in zip(*(t.split(size) for t in (factor, dof, residual)), strict=True):
        rows = torch.cat([factors, leading * count.sqrt()[:, None, None]], 1)
        factors[:], rest = leading_directions(rows, rank)
        pooled.addmm_(rest.flatten(0, 1).mT, rest.flatten(0, 1))
        left += rest.square().sum((1, 2))
    statistics.pooled_residual, statistics.residual = symmetric(pooled), residual
