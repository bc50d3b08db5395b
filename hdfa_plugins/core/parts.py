"""A class as a mixture: its samples cut into parts, of which only summaries are kept."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import in_float64, like
from hdfa_plugins.core.columns import column_gains
from hdfa_plugins.core.ragged import Numbers, column, padded_to, taken

LEAST_SAMPLES = 3  # The samples of a smaller part could be read back from its summary.
_MOST_PARTS, _NUMBERS = 32, 2**13  # A class's parts have at most so many numbers in their means.
_DIMENSIONS_A_SAMPLE, _ENOUGH_SAMPLES = 10, 12  # In more dimensions, a part needs more samples.
_SHAPED_UP_TO, _RANK = 48, 8  # In more dimensions, a part's own shape was of no use.
_ROUNDS = 3


class Parts(NamedTuple):
    """K for each of C classes. Padding has a share of zero, and comes last."""

    share: Tensor  # (C, K): of the class's samples
    offset: Tensor  # (C, K, d): its mean less the class's
    factor: Tensor  # (C, K, q, d): its covariance is about factorᵀ factor
    spread: Tensor  # (C, K): its variance against the class's

    def mapped(self, matrix: Tensor) -> "Parts":
        return self._replace(offset=self.offset @ matrix, factor=self.factor @ matrix)


def path_of(dim: int, size: Numbers, pieces: Numbers, rank: Numbers) -> tuple[Numbers, ...]:
    """What classes must have in common for `divide` to take them together.

    That is how often they are halved, whether their pieces are already few enough to be parts, and
    whether those are grouped by where they lie along the leading directions alone.
    """
    each = min(_ENOUGH_SAMPLES, max(LEAST_SAMPLES, dim / _DIMENSIONS_A_SAMPLE))
    most = np.minimum(size / each * (1.5 if each == LEAST_SAMPLES else 1), _MOST_PARTS)
    most = most.clip(1, max(1, _NUMBERS // dim)).astype(int)
    halvings = np.log2(most).astype(int) * (size >= 2 * LEAST_SAMPLES)
    return halvings, pieces <= most, (dim > _SHAPED_UP_TO) & (dim > 2 * rank)


def numbers_a_row(dim: int) -> int:
    """About how many `divide` holds for each sample."""
    return max(_MOST_PARTS, dim * dim if _rank(dim) else dim)


def divide(
    pieces: Parts, size: Numbers, leading: Tensor, path: tuple[int, ...]
) -> tuple[Parts, Numbers]:
    """Group each class's `pieces` into parts, and count those. A small class is its only part.

    The pieces are single samples, or the parts of sets of samples that arrived apart. `leading`
    (C, r, d) holds the factors of the classes' scatters.
    """
    (share, offset, factor, spread), (halvings, few, projected) = pieces, path
    sizes, one = column(size, share), torch.ones_like(share[:, :1])
    own = leading[:, None, : _rank(offset.shape[-1])] * sizes.rsqrt()[..., None, None]
    whole = Parts(one, torch.zeros_like(offset[:, :1]), own, one)
    if not halvings:
        return whole, np.ones(len(size), int)
    variance = share[:, None] @ (offset.square() + factor.square().sum(2))
    gain = column_gains(variance, variance > 1e-35, sizes[..., None] - 1)
    gain = gain * (variance * gain**2).sum(-1, True).clamp_min(1e-35).rsqrt()
    points = offset * gain
    seen = points @ nn.functional.normalize(leading * gain, dim=-1).mT if projected else points
    least = (LEAST_SAMPLES - 1e-3) / sizes[:, 0]
    if few:
        member = _settled(seen, share, share.diag_embed(), least)
    else:
        member = _k_means(seen, share, halvings, least)
    used = member.sum(1) > 0
    if (counts := used.sum(1).cpu().numpy()).max() < 2:
        return whole, counts
    member = taken(member.mT, (~used).byte().argsort(stable=True)[:, : counts.max()]).mT
    means = (within := _within(member)).mT @ points
    deviations = points - taken(means, member.argmax(-1))
    # `spread` is a share of the whole variance, of which the pieces' offsets make the rest.
    apart = (share * points.square().sum(-1)).sum(1, True).clamp_min(1e-30)
    unit = (1 - (share * spread).sum(1, True)) / apart
    spreads = (within * (spread + unit * deviations.square().sum(-1))[..., None]).sum(1)
    shapes = _shapes(deviations, factor * gain[:, None], within) / gain[:, None]
    # Rounded as a file holds them, so that a loaded copy answers alike.
    found = Parts(member.sum(1), (means / gain).bfloat16().to(offset), shapes, spreads)
    alone = np.flatnonzero(counts < 2)
    for mine, plain in zip(found, whole, strict=True):
        mine[alone] = padded_to(plain[alone], mine.shape[1:])
    return found, counts


def _k_means(points: Tensor, share: Tensor, halvings: int, least: Tensor) -> Tensor:
    """Each point's share in its group's column, (C, N, K). No group's sum is in (0, least).

    Every group is halved across its direction of most variance, and then they settle, until there
    are enough. Nothing is drawn at random.
    """
    member = share[..., None]
    for _ in range(halvings):
        group = member.argmax(-1)
        own = points - taken(_within(member).mT @ points, group)
        direction = taken(own, (member * own.square().sum(-1, True)).argmax(1))
        for _ in range(_ROUNDS):
            along = (own * taken(direction, group)).sum(-1, True)
            direction = nn.functional.normalize((member * along).mT @ own, dim=-1)
        halves = torch.cat([member * (along > 0), member * (along <= 0)], -1)
        member = _settled(points, share, halves, least)
    return member


def _settled(points: Tensor, share: Tensor, member: Tensor, least: Tensor) -> Tensor:
    """Lloyd's steps. After the first few, a class's smallest group goes until none is too small."""
    for _ in range(_ROUNDS):
        member = _regrouped(points, share, member)
    while True:
        sums = member.sum(1)
        smallest, group = sums.where(sums > 0, torch.inf).min(1)
        if not len(rows := (smallest < least).nonzero()[:, 0]):
            return member
        others = torch.ones_like(sums).scatter(1, group[:, None], 0)[rows, None]
        member[rows] = _regrouped(points[rows], share[rows], member[rows] * others)


def _regrouped(points: Tensor, share: Tensor, member: Tensor) -> Tensor:
    means = _within(member).mT @ points
    norm2 = means.square().sum(-1).where(member.sum(1) > 0, torch.inf)
    nearest = torch.baddbmm(norm2[:, None], points, means.mT, alpha=-2).argmin(-1, True)
    return torch.zeros_like(member).scatter_(-1, nearest, share[..., None])


def _within(member: Tensor) -> Tensor:
    """Each point's share of its group."""
    return member / member.sum(1, True).clamp_min(1e-30)


def _shapes(deviations: Tensor, factor: Tensor, within: Tensor) -> Tensor:
    """The factors (C, K, q, d) of the groups' covariances, from the pieces' own and places."""
    dim = factor.shape[-1]
    if not (rank := _rank(dim)):
        return factor.new_zeros(len(within), within.shape[-1], 0, dim)
    rows = torch.cat([deviations[:, :, None], factor], 2)
    covariance = (within.mT @ (rows.mT @ rows).flatten(2)).unflatten(2, (dim, dim))
    values, vectors = torch.linalg.eigh(in_float64(covariance))
    roots = vectors * values.clamp_min(0).sqrt().unsqueeze(-2)
    return like(roots[..., -rank:].flip(-1).mT, rows)


def _rank(dim: int) -> int:
    return min(dim, _RANK) if dim <= _SHAPED_UP_TO else 0
