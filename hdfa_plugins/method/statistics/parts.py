"""A class as a mixture: its samples cut into parts, of which only summaries are kept."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import in_float64, like
from hdfa_plugins.method.statistics.columns import column_gains

LEAST_SAMPLES = 3  # The samples of a smaller part could be read back from its summary.
_MOST_PARTS, _NUMBERS = 32, 2**13  # A class's parts have at most so many numbers in their means.
_DIMENSIONS_A_SAMPLE, _ENOUGH_SAMPLES = 10, 12  # In more dimensions, a part needs more samples.
_SHAPED_UP_TO, _RANK = 48, 8  # In more dimensions, a part's own shape was of no use.
_ROUNDS = 3


class Parts(NamedTuple):
    """Of one class, or of C with a leading dimension. Padding has a share of zero."""

    share: Tensor  # (K,): of the class's samples
    offset: Tensor  # (K, d): its mean less the class's
    factor: Tensor  # (K, q, d): its covariance is about factorᵀ factor
    spread: Tensor  # (K,): its variance against the class's

    def mapped(self, matrix: Tensor) -> "Parts":
        return self._replace(offset=self.offset @ matrix, factor=self.factor @ matrix)


def undivided(factor: Tensor, size: float) -> Parts:
    """A class as its only part, from the (r, d) factor of its scatter."""
    own, one = factor[None, : _rank(factor.shape[1])] / size**0.5, factor.new_ones(1)
    return Parts(one, factor.new_zeros(1, factor.shape[1]), own, one)


def divide(pieces: Parts, size: float, leading: Tensor) -> Parts | None:
    """Group `pieces` into parts; None if the class, of `size` samples, is too small for two.

    The pieces are single samples, or the parts of sets of samples that arrived apart. Wide ones
    are grouped by where they lie along the `leading` directions of the class.
    """
    share, offset, factor, spread = pieces
    dim = offset.shape[1]
    each = min(_ENOUGH_SAMPLES, max(LEAST_SAMPLES, dim / _DIMENSIONS_A_SAMPLE))
    most = min(_MOST_PARTS, _NUMBERS // dim, size / each * (1.5 if each == LEAST_SAMPLES else 1))
    if most < 2 or size < 2 * LEAST_SAMPLES:
        return None
    variance = share @ (offset.square() + factor.square().sum(1))
    gain = column_gains(variance, variance > 1e-35, size - 1)
    gain = gain * (variance @ gain**2).clamp_min(1e-35).rsqrt()
    points = offset * gain
    seen = points
    if dim > _SHAPED_UP_TO and dim > 2 * len(leading):
        seen = points @ nn.functional.normalize(leading * gain, dim=1).mT
    member = _k_means(seen, share, int(most), (LEAST_SAMPLES - 1e-3) / size)
    if member.shape[1] < 2:
        return None
    within, shares = member / member.sum(0), member.sum(0)
    means = within.mT @ points
    deviations = points - means[member.argmax(1)]
    # `spread` is a share of the whole variance, of which the pieces' offsets make the rest.
    unit = (1 - share @ spread) / (share @ points.square().sum(1)).clamp_min(1e-30)
    spreads = within.mT @ (spread + unit * deviations.square().sum(1))
    shapes = _shapes(deviations, factor * gain, within)
    # Rounded as a file holds them, so that a loaded copy answers alike.
    return Parts(shares, (means / gain).bfloat16().to(offset), shapes / gain, spreads)


def _k_means(points: Tensor, share: Tensor, most: int, least: float) -> Tensor:
    """Each point's share in the column of its group, (N, K), with no group's sum below `least`.

    Every group is halved across its direction of most variance, and then they settle, until there
    are enough. Nothing is drawn at random.
    """
    member = share[:, None]
    if len(points) <= most:
        member = _settled(points, share, share.diag(), least)
    for _ in range(0 if len(points) <= most else most.bit_length() - 1):
        group = member.argmax(1)
        own = points - (member.mT @ points / member.sum(0)[:, None])[group]
        direction = own[(member * own.square().sum(1, keepdim=True)).argmax(0)]
        for _ in range(_ROUNDS):
            along = (own * direction[group]).sum(1, keepdim=True)
            direction = nn.functional.normalize((member * along).mT @ own, dim=1)
        member = _settled(
            points, share, torch.cat([member * (along > 0), member * (along <= 0)], 1), least
        )
    return member


def _settled(points: Tensor, share: Tensor, member: Tensor, least: float) -> Tensor:
    """Lloyd's steps. After the first few, the smallest group goes until none is too small."""
    member, done = member[:, member.sum(0) > 0], 0
    while (small := bool(member.sum(0).min() < least)) or done < _ROUNDS:
        sums = member.sum(0)
        means = member.mT @ points / sums[:, None]
        far = means.square().sum(1) - 2 * points @ means.mT
        if small and done >= _ROUNDS:
            far[:, sums.argmin()] = torch.inf
        member = nn.functional.one_hot(far.argmin(1), len(means)) * share[:, None]
        member, done = member[:, member.sum(0) > 0], done + 1
    return member


def _shapes(deviations: Tensor, factor: Tensor, within: Tensor) -> Tensor:
    """The factors (K, q, d) of the groups' covariances, from the pieces' own and their places."""
    dim = factor.shape[-1]
    if not (rank := _rank(dim)):
        return factor.new_zeros(within.shape[1], 0, dim)
    rows = torch.cat([deviations[:, None], factor], 1)
    covariance = (within.mT @ (rows.mT @ rows).flatten(1)).unflatten(1, (dim, dim))
    values, vectors = torch.linalg.eigh(in_float64(covariance))
    return like((vectors * values.clamp_min(0).sqrt()[:, None])[..., -rank:].flip(-1).mT, rows)


def _rank(dim: int) -> int:
    return min(dim, _RANK) if dim <= _SHAPED_UP_TO else 0
