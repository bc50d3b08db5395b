"""Linear algebra on many classes at once.

Classes of unequal sizes lie in one tensor, padded with zeros. Their sizes are kept on the host, in
NumPy arrays, so that a GPU need not be asked for them.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hdfa_plugins._support.devices import at_once, identity_like, in_float64, like, sent
from hdfa_plugins.geometry.numerics import cholesky, exact_inner

HostArray = NDArray[Any]

# The subspace iteration carries this many directions beyond those that it keeps, for this many
# rounds. Halko et al. recommend 5 to 10, and 1 or 2.
OVERSAMPLING = 8
_POWER_ITERATIONS = 2
# In choosing the leading directions, a column counts for at most this many times the median one's
# spread. Otherwise a wide table's columns of large units would take all the directions.
_LOUDEST_COLUMN = 4.0
_BATCHED_UP_TO = 32  # rows, in cuSOLVER's eigendecomposition


def padded_places(counts: HostArray) -> tuple[HostArray, HostArray]:
    """For rows that lie class after class: each class's rows (C, most), and False at padding."""
    steps = np.arange(counts.max(initial=0))
    places = (counts.cumsum() - counts)[:, None] + steps
    return places.clip(max=(counts.cumsum() - 1).clip(0)[:, None]), steps < counts[:, None]


def places_by_class(labels: HostArray, classes: int = 0) -> tuple[HostArray, HostArray]:
    """`padded_places` for rows in any order, whose labels count from 0 among at least `classes`."""
    places, present = padded_places(np.bincount(labels, minlength=classes))
    return labels.argsort(kind="stable")[places], present


def places_in_class(labels: HostArray) -> HostArray:
    """How many earlier rows have each row's label."""
    order, places = labels.argsort(kind="stable"), np.empty(len(labels), int)
    places[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return places


def groups_by(*keys: HostArray) -> list[HostArray]:
    """The groups of classes that agree in all keys."""
    kinds, which = np.unique(np.stack(keys, 1), axis=0, return_inverse=True)
    return [np.flatnonzero(which == kind) for kind in range(len(kinds))]


def packed(rows: Tensor, present: HostArray) -> Tensor:
    """Of (C, N, d) rows, those that are `present` (C, N), followed by as few zeros as will do."""
    order = (~present).argsort(1, kind="stable")[:, : present.sum(1).max()]
    kept = take_rows(rows, sent(order, rows.device))
    return kept * column(np.take_along_axis(present, order, 1), rows)


def column(numbers: HostArray, like: Tensor) -> Tensor:
    """The numbers with a last dimension of 1, in the dtype and on the device of `like`."""
    return sent(torch.from_numpy(numbers[..., None].copy()).to(like.dtype), like.device)


def take_rows(values: Tensor, places: Tensor) -> Tensor:
    """The rows `places` (C, K) of each class's (C, N, d) values."""
    return values[torch.arange(len(values), device=values.device)[:, None], places]


def padded_to(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Pad with zeros, or cut, so that the dimensions after the first begin with `shape`."""
    sizes = zip(reversed(shape), reversed(values.shape[1 : 1 + len(shape)]), strict=True)
    untouched = (0, 0) * (values.ndim - 1 - len(shape))
    margins = (margin for wanted, size in sizes for margin in (0, wanted - size))
    return torch.nn.functional.pad(values, (*untouched, *margins))


def leading_directions(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """A factor F (..., ≤ rank, d), largest row first, and the rest R: FᵀF + RᵀR = rowsᵀ rows.

    F = Uᵀ rows, for the orthonormal U with which F holds as much as that rank can. Among many rows,
    U is found by subspace iteration (Halko, Martinsson and Tropp, "Finding Structure with
    Randomness", 2011). The order of the rows does not matter, nor does their scale.
    """
    count, dim = rows.shape[-2:]
    rank, scaled, span = min(rank, count, dim), rows, None
    if min(count, dim) > rank:
        spread = rows.square().sum(-2, True).sqrt()
        typical = spread.masked_fill(spread == 0, torch.nan).nanmedian(-1, True).values
        scaled = rows / spread.clamp_min(_LOUDEST_COLUMN * typical.nan_to_num(1.0))
    elif count > dim:
        scaled = rows = like(torch.linalg.qr(rows.cpu(), mode="r").R, rows)
    if rows.shape[-2] > 2 * (rank + OVERSAMPLING):
        span = _orthonormal(scaled @ like(_fixed_start(dim, rank + OVERSAMPLING), rows))
        for _ in range(_POWER_ITERATIONS):
            span = _orthonormal(scaled @ (scaled.mT @ span))
        scaled = span.mT @ scaled
    vectors = eigh_of_each(scaled @ scaled.mT)[1]
    kept = like(vectors.flip(-1)[..., :rank], rows)
    kept = kept if span is None else span @ kept
    factor = kept.mT @ rows
    return factor, rows[..., :0, :] if rank == min(count, dim) else rows - kept @ factor


def _orthonormal(columns: Tensor) -> Tensor:
    """Orthonormal columns with the same span, by Cholesky QR (Fukaya et al., 2014) in float64.

    A GPU runs this as a batch, and Householder's QR one matrix at a time. Columns that add nothing
    to the span come out short.
    """
    x = in_float64(columns)
    gram = x.mT @ x
    gram.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-12).add_(1e-300)
    root = torch.linalg.cholesky_ex(gram).L
    return like(torch.linalg.solve_triangular(root.mT, x, upper=True, left=False), columns)


def eigh_of_each(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of many small symmetric matrices, in float64.

    cuSOLVER takes a hundred launches for each matrix that is too large for its batched solver. The
    host solves those, and then holds the results.
    """
    is_looped = matrices.shape[-1] > _BATCHED_UP_TO and matrices.shape[:-2].numel() > 1
    return torch.linalg.eigh(in_float64(matrices.cpu() if is_looped else matrices))


@lru_cache(4)
def _fixed_start(dim: int, count: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(dim, count, generator=torch.Generator().manual_seed(0), device="cpu")


def woodbury(factor: Tensor, gain: Tensor, jitter: float = 1e-5) -> tuple[Tensor, Tensor]:
    """Invert I + FᵀF, for F = factor · gain, of shapes (..., C, r, d) and (..., C, d).

    By Woodbury's identity the inverse is I − RᵀR, with R = L⁻¹F and LLᵀ = I + FFᵀ. This gives the
    downdates R, and log det(I + FᵀF) as (..., C, 1). `jitter` keeps float32's Cholesky factor real.
    """
    identity = identity_like(factor.shape[-2], factor)
    # A few classes at a time, so that no copy of all factors is made.
    most, downdates, log_dets = at_once(factor.device, factor[..., :1, :, :].numel()), [], []
    for some_factors, some_gains in zip(factor.split(most, -3), gain.split(most, -2), strict=True):
        scaled = some_factors * some_gains.unsqueeze(-2)
        gram = exact_inner(scaled, scaled)
        root = cholesky(torch.addcmul(gram + identity, identity, gram, value=jitter))
        downdates.append(torch.linalg.solve_triangular(root, scaled, upper=False).contiguous())
        log_dets.append(2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True))
    return torch.cat(downdates, -3), torch.cat(log_dets, -2)
