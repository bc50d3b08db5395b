"""A class as a mixture: its samples are grouped into subclusters, of which only moments are kept.

The grouping is bisecting k-means (Steinbach, Karypis and Kumar, 2000), and draws nothing at random.
When a class gets more samples, its old subclusters and the new samples are grouped again, as in
BIRCH (Zhang, Ramakrishnan and Livny, 1996).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import like, sent
from hdfa_plugins.core.batched import HostArray, column, eigh_of_each, packed, padded_to, take_rows
from hdfa_plugins.core.preprocessing import WIDE, column_gains

LEAST_SAMPLES = 3  # The samples of a smaller subcluster could be read back from its moments.
MOST_SUBCLUSTERS = 32
_MOST_NUMBERS = 2**13  # in a class's subcluster means together, which keeps files small
# A subcluster needs a sample for each so many dimensions, up to `_ENOUGH_SAMPLES`. These and the
# rank were chosen on held-out training rows of the suite.
_DIMENSIONS_PER_SAMPLE = 10
_ENOUGH_SAMPLES = 12
_RANK = 8  # of a subcluster's covariance. In wide features it has none, since that gained nothing.
_ITERATIONS = 3  # of the power method, and of Lloyd's algorithm, after each halving


class Subclusters(NamedTuple):
    """K for each of C classes. Padding has a share of zero, and comes last."""

    share: Tensor  # (C, K): of the class's samples
    offset: Tensor  # (C, K, d): the subcluster's mean less the class's
    factor: Tensor  # (C, K, q, d): its covariance is about factorᵀ factor
    spread: Tensor  # (C, K): its variance, as a share of the class's

    @classmethod
    def of_samples(cls, share: Tensor, deviations: Tensor) -> "Subclusters":
        """Each of the (C, N, d) deviations from the classes' means as a subcluster by itself."""
        no_factor = deviations.new_zeros(*share.shape, 0, deviations.shape[-1])
        return cls(share, deviations, no_factor, torch.zeros_like(share))

    def mapped(self, matrix: Tensor) -> "Subclusters":
        """The subclusters of the features x · matrix."""
        return self._replace(offset=self.offset @ matrix, factor=self.factor @ matrix)


def clustering_plan(dim: int, size: HostArray, rank: HostArray) -> tuple[HostArray, HostArray]:
    """What classes must have in common for `cluster` to take them together.

    That is how often a class of this `size` is halved, and whether its samples are compared along
    its `rank` leading directions alone, which is quicker.
    """
    least = min(_ENOUGH_SAMPLES, max(LEAST_SAMPLES, dim / _DIMENSIONS_PER_SAMPLE))
    # Groups that come out too small are dissolved, so the smallest are aimed at more often.
    aim = np.minimum(size / least * (1.5 if least == LEAST_SAMPLES else 1), MOST_SUBCLUSTERS)
    aim = aim.clip(1, max(1, _MOST_NUMBERS // dim)).astype(int)
    halvings = np.log2(aim).astype(int) * (size >= 2 * LEAST_SAMPLES)
    return halvings, (dim > WIDE) & (dim > 2 * rank)


def numbers_per_sample(dim: int) -> int:
    """About how many numbers `cluster` holds for each sample."""
    return max(MOST_SUBCLUSTERS, dim * dim if _rank(dim) else dim)


def cluster(
    pieces: Subclusters, size: HostArray, leading: Tensor, halvings: int, projected: bool
) -> tuple[Subclusters, HostArray]:
    """Group each class's `pieces` into subclusters, and count those. A small class is one.

    The pieces are single samples, or earlier subclusters. `leading` (C, r, d) holds the factors of
    the classes' scatters. The last two arguments are a `clustering_plan`.
    """
    share, offset, factor, spread = pieces
    sizes, one = column(size, share), torch.ones_like(share[:, :1])
    class_factor = leading[:, None, : _rank(offset.shape[-1])] * sizes.rsqrt()[..., None, None]
    whole = Subclusters(one, torch.zeros_like(offset[:, :1]), class_factor, one)
    if not halvings:
        return whole, np.ones(len(size), int)

    # Each class is measured in its own units, in which its variance sums to 1.
    variance = share[:, None] @ (offset.square() + factor.square().sum(2))
    gain = column_gains(variance, variance > 1e-35, sizes[..., None] - 1)
    gain = gain * (variance * gain**2).sum(-1, True).clamp_min(1e-35).rsqrt()
    points, factor = offset * gain, factor * gain[:, None]
    # The offsets account for the variance outside the pieces, which converts them to `spread`.
    offsets2 = (share * points.square().sum(-1)).sum(1, True).clamp_min(1e-30)
    to_spread = (1 - (share * spread).sum(1, True)) / offsets2
    if factor.shape[2]:
        share, points, factor, spread = _split(
            Subclusters(share, points, factor, spread), to_spread
        )

    compared = points @ nn.functional.normalize(leading * gain, dim=-1).mT if projected else points
    member, used = _bisecting_k_means(compared, share, halvings, (LEAST_SAMPLES - 1e-3) / size)
    if (counts := used.sum(1)).max() < 2:
        return whole, counts
    member = packed(member.mT, used).mT

    weights = _within_group(member)
    means = weights.mT @ points
    deviations = points - take_rows(means, member.argmax(-1))
    spreads = (weights * (spread + to_spread * deviations.square().sum(-1))[..., None]).sum(1)
    factors = _covariance_factors(deviations, factor, weights) / gain[:, None]
    # The means are rounded as a file holds them, so that a loaded copy answers alike.
    found = Subclusters(member.sum(1), (means / gain).bfloat16().to(offset), factors, spreads)
    undivided = sent(np.flatnonzero(counts < 2), share.device)
    for field, of_whole in zip(found, whole, strict=True):
        field[undivided] = padded_to(of_whole[undivided], field.shape[1:])
    return found, counts


def _split(pieces: Subclusters, to_spread: Tensor) -> Subclusters:
    """Cut each piece into the two halves of a Gaussian, across its first direction.

    The subclusters of a class's first few samples are coarse, and could otherwise only ever merge.
    Two halves that end in one group give their piece back exactly.
    """
    share, offset, factor, spread = pieces
    step = factor[:, :, 0] * math.sqrt(2 / math.pi)
    factor = torch.cat([factor[:, :, :1] * math.sqrt(1 - 2 / math.pi), factor[:, :, 1:]], 2)
    spread = (spread - to_spread * step.square().sum(-1)).clamp_min(0)
    halves = (Subclusters(share / 2, offset + sign * step, factor, spread) for sign in (1, -1))
    return Subclusters(*(torch.cat(pair, 1) for pair in zip(*halves, strict=True)))


def _bisecting_k_means(
    points: Tensor, share: Tensor, halvings: int, least: HostArray
) -> tuple[Tensor, HostArray]:
    """Each of the (C, N, d) points' share in its group's column (C, N, K), and which are `used`.

    Every group is halved across its direction of most variance, which the power method finds from
    its farthest point. No group's shares sum to less than `least` (C,), unless it is empty.
    """
    member = share[..., None]
    for _ in range(halvings):
        group = member.argmax(-1)
        deviations = points - take_rows(_within_group(member).mT @ points, group)
        direction = take_rows(deviations, (member * deviations.square().sum(-1, True)).argmax(1))
        for _ in range(_ITERATIONS):
            along = (deviations * take_rows(direction, group)).sum(-1, True)
            direction = nn.functional.normalize((member * along).mT @ deviations, dim=-1)
        member = torch.cat([member * (along > 0), member * (along <= 0)], -1)
        for _ in range(_ITERATIONS):
            member = _lloyd_step(points, share, member)
        used = _dissolve_small_groups(points, share, member, least)
    return member, used


def _dissolve_small_groups(
    points: Tensor, share: Tensor, member: Tensor, least: HostArray
) -> HostArray:
    """Dissolve each class's smallest group in place, until none is below `least`.

    This gives the groups (C, K) that are left.
    """
    while True:
        used = (sums := member.sum(1).cpu().numpy()) > 0
        smallest = np.where(used, sums, np.inf)
        if not len(small := np.flatnonzero(smallest.min(1) < least)):
            return used
        others = np.arange(sums.shape[1]) != smallest[small].argmin(1)[:, None]
        rows, kept = sent(small, share.device), column(others, share).mT
        member[rows] = _lloyd_step(points[rows], share[rows], member[rows] * kept)


def _lloyd_step(points: Tensor, share: Tensor, member: Tensor) -> Tensor:
    """Give each point to the group whose mean is nearest."""
    means = _within_group(member).mT @ points
    norm2 = means.square().sum(-1).where(member.sum(1) > 0, torch.inf)
    nearest = torch.baddbmm(norm2[:, None], points, means.mT, alpha=-2).argmin(-1, True)
    return torch.zeros_like(member).scatter_(-1, nearest, share[..., None])


def _within_group(member: Tensor) -> Tensor:
    """Each point's share of its group."""
    return member / member.sum(1, True).clamp_min(1e-30)


def _covariance_factors(deviations: Tensor, factor: Tensor, weights: Tensor) -> Tensor:
    """The groups' factors (C, K, q, d), from their pieces' deviations, factors and weights."""
    dim = factor.shape[-1]
    if not (rank := _rank(dim)):
        return factor.new_zeros(len(weights), weights.shape[-1], 0, dim)
    rows = torch.cat([deviations[:, :, None], factor], 2)
    covariance = (weights.mT @ (rows.mT @ rows).flatten(2)).unflatten(2, (dim, dim))
    values, vectors = eigh_of_each(covariance)
    roots = vectors * values.clamp_min(0).sqrt().unsqueeze(-2)
    return like(roots[..., -rank:].flip(-1).mT, rows)


def _rank(dim: int) -> int:
    return min(dim, _RANK) if dim <= WIDE else 0
