"""What is remembered of one class, from its samples or from two earlier summaries."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.devices import like
from hdfa_plugins.method.statistics.copies import distinct, overlap
from hdfa_plugins.method.statistics.parts import Parts, divide, undivided
from hdfa_plugins.method.statistics.scatter import leading_directions

_HEAVIEST_PROBE = 1.5  # times an average sample. Leaving out a heavier one would change too much.
_LEAST_ROUNDED = 0.05  # of a class. Rounding its factor would swallow a smaller addition.


class Summary(NamedTuple):
    """Copies of a sample add to its weight, and weights move the moments. Neither is evidence.

    So `size` is (Σ √w)² / Σ w over the different samples: their number, where they weigh alike.
    The scatter is `size` times the weighted covariance.
    """

    count: int  # type: ignore[assignment]  # samples that were given
    mass: float  # the sum of their weights
    size: float
    mean: Tensor
    factor: Tensor  # (r, d): the scatter's leading directions
    remainder: Tensor  # the trace of the rest of it
    sketch: Tensor
    parts: Parts
    probes: Tensor  # (P, 1 + d): some samples' weights in the scatter, and their deviations


def summarise(
    rows: Tensor, weights: Tensor | None, rank: int, probes: int
) -> tuple[Summary, Tensor]:
    """The summary of (N, d) samples, and rows whose scatter is what its factor leaves out."""
    places, which, sketch = distinct(rows)
    weights = which.bincount(None if weights is None else weights.cpu().double()).double()
    mass, count, rows = float(weights.sum()), len(rows), rows[places.to(rows.device)]
    share, size = like(weights / mass, rows), float(weights.sqrt().sum()) ** 2 / mass
    mean = rows[0] + share @ (rows - rows[0])  # exact where a column is constant
    deviations, relative = rows - mean, share[:, None] * size
    factor, rest = _truncated(deviations * relative.sqrt(), rank, len(rows) - 1)
    samples = Parts(share, deviations, rows.new_zeros(len(rows), 0, len(mean)), 0 * share)
    parts = divide(samples, size, factor) or undivided(factor, size)
    light = (relative[:, 0] <= _HEAVIEST_PROBE).nonzero()[:probes, 0]
    chosen, remainder = torch.cat([relative[light], deviations[light]], 1), rest.square().sum()
    return Summary(count, mass, size, mean, factor, remainder, sketch, parts, chosen), rest


def join(a: Summary, b: Summary, rank: int, probes: int) -> tuple[Summary, Tensor]:
    """Chan's update on scatter factors, truncated back to the leading directions."""
    (sketch, shared), mass, step = overlap(a.sketch, b.sketch), a.mass + b.mass, b.mean - a.mean
    copies = min(a.size, b.size, shared / (1 + shared) * (a.size + b.size))
    each = [own.mass / own.size for own in (a, b)]
    roots = sum((own.size - copies) * w**0.5 for own, w in zip((a, b), each, strict=True))
    size, mean = (roots + copies * sum(each) ** 0.5) ** 2 / mass, a.mean + step * (b.mass / mass)
    gains = [size * w / mass for w in each]  # of the two scatters: 1, but for weights and copies
    between = step * (size * a.mass * b.mass) ** 0.5 / mass
    rows = torch.cat([a.factor * gains[0] ** 0.5, b.factor * gains[1] ** 0.5, between[None]])
    factor, rest = _truncated(rows, rank, len(rows), b.mass > _LEAST_ROUNDED * mass)
    remainder = a.remainder * gains[0] + b.remainder * gains[1] + rest.square().sum()
    scatter = (factor.square().sum() + remainder).clamp_min(1e-30)

    pieces, kept = [], []
    for own, gain in zip((a, b), gains, strict=True):
        (share, offset, shape, spread), moved = own.parts, own.mean - mean
        variance = (own.factor.square().sum() + own.remainder) / own.size
        pieces.append(
            (share * own.mass / mass, offset + moved, shape, spread * variance * size / scatter)
        )
        # Each gives probes in proportion to its samples, as far as it has them.
        some = own.probes[: math.ceil(probes * own.mass / mass)]
        kept.append(torch.cat([some[:, :1] * gain, some[:, 1:] + moved], 1))
    if copies > b.size / 2:  # A job was retried. Its probes' twins are among the older probes.
        weight = a.probes[:, :1] * (gains[0] + gains[1] * copies / a.size)
        kept = [torch.cat([weight, a.probes[:, 1:] + a.mean - mean], 1)]
    parts = divide(Parts(*map(concatenated, zip(*pieces, strict=True))), size, factor)
    tensors = mean, factor, remainder, sketch, parts or undivided(factor, size), torch.cat(kept)
    return Summary(a.count + b.count, mass, size, *tensors), rest


def _truncated(
    rows: Tensor, rank: int, spanned: int, rounded: bool = True
) -> tuple[Tensor, Tensor]:
    """A factor that lacks something anyway is rounded, which halves it in a file."""
    factor, rest = leading_directions(rows, min(rank, spanned))
    if min(spanned, rows.shape[1]) <= rank:
        return factor, rest[:0]
    return factor.bfloat16().to(rows) if rounded else factor, rest


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Tensors of any shapes along a new first dimension, padded with zeros."""
    shape = map(max, zip(*(t.shape for t in tensors), strict=True))
    whole = tensors[0].new_zeros(len(tensors), *shape)
    for row, own in zip(whole, tensors, strict=True):
        row[tuple(map(slice, own.shape))] = own
    return whole


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([row[: len(own)] for row, own in zip(stacked(tensors), tensors, strict=True)])
