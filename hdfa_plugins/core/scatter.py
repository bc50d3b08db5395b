"""Classes' scatter matrices, as their leading directions."""

from functools import lru_cache

import torch
from torch import Tensor

from hdfa_plugins._support.devices import in_float64, like

SPARE = 8  # directions that the search carries beyond those that it keeps
_ROUNDS = 2
_LOUDEST = 4.0  # A column counts for at most this many times the median one's spread.


def leading_directions(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """F (..., ≤ rank, d), largest first, and the rest R, such that FᵀF + RᵀR = rowsᵀ rows.

    F = Uᵀ rows for orthonormal U, chosen so that F holds as much as that rank can. The order of the
    rows does not matter, nor does their scale.
    """
    count, dim = rows.shape[-2:]
    rank, heard, span = min(rank, count, dim), rows, None
    if min(count, dim) > rank:
        spread = rows.square().sum(-2, True).sqrt()
        typical = spread.masked_fill(spread == 0, torch.nan).nanmedian(-1, True).values
        heard = rows / spread.clamp_min(_LOUDEST * typical.nan_to_num(1.0))
    elif count > dim:
        heard = rows = torch.linalg.qr(rows, mode="r").R
    if rows.shape[-2] > 2 * (rank + SPARE):
        # Subspace iteration, from a fixed start in feature space.
        span = torch.linalg.qr(heard @ _start(dim, rank + SPARE).to(rows)).Q
        for _ in range(_ROUNDS):
            span = torch.linalg.qr(heard @ (heard.mT @ span)).Q
        heard = span.mT @ heard
    vectors = torch.linalg.eigh(in_float64(heard @ heard.mT)).eigenvectors
    kept = like(vectors.flip(-1)[..., :rank], rows)
    kept = kept if span is None else span @ kept
    factor = kept.mT @ rows
    return factor, rows[..., :0, :] if rank == min(count, dim) else rows - kept @ factor


def without_rows(factor: Tensor, rows: Tensor) -> Tensor:
    """The factor of FᵀF − GᵀG, for `rows` G (..., n, d) that went into F.

    Write G = PᵀF + R, with R outside F's span. Within the span the result is exact: F′ = M^½ F,
    with M = I − PPᵀ. The directions also lean toward R, which taking M^−½ P R off them undoes.
    """
    own, gone = in_float64(factor), in_float64(rows)
    places = torch.linalg.pinv(own @ own.mT, rtol=1e-6, hermitian=True) @ own @ gone.mT
    taken, axes = torch.linalg.eigh(places @ places.mT)
    # Rounded rows, or ones that were carried through a drift, may seem to take more than all.
    left, lean = 1 - taken[..., None], axes.mT @ places @ (gone - places.mT @ own)
    lean = lean * (left.clamp_min(0.1) * taken[..., None].clamp_min(1)).rsqrt()
    return like(left.clamp_min(0).sqrt() * (axes.mT @ own) - lean, factor)


@lru_cache(4)
def _start(dim: int, count: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(dim, count, generator=torch.Generator().manual_seed(0), device="cpu")
