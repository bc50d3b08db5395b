"""The variance of a rival's logit against a class's own, which both closed forms need."""

from typing import Any

import torch
from torch import Tensor

from hdfa_plugins._support.devices import in_full_precision
from hdfa_plugins._support.torch_internals import is_traced, wanted
from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.geometry.numerics import dot, inner, square_sum

# Gathered weights are used in pieces of this size, which stay in the CPU's cache.
_PIECE_ELEMENTS = 2**18


def own(pairs: Tensor) -> Tensor:
    """Entry (j, j) of each row: (..., C, M) -> (..., C, 1)."""
    return pairs.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)


class LogitSpread:
    """Y_jmᵀ Σ_j Y_jm, Y_jjᵀ Σ_j Y_jm and Y_jjᵀ Σ_j Y_jj, for Y_jm = W_m + β_jm P_j.

    All are Gram products. `axis` is P; without it, Y_jm = W_m. A rank-r factor that meets every
    weight costs as much as r samples. With many classes it meets only the `rivals` nearest
    weights, and the others meet the diagonal of Σ_j.
    """

    def __init__(self, classes: Classes, rivals: int | None, axis: Tensor | None = None) -> None:
        self.factor, self.variance = classes.factor, classes.variance()
        self.rivals, self.axis = rivals, axis
        self.exact = _Diagonal(classes.diagonal, axis)
        count, rank = self.factor.shape[-3:-1]
        if rank and axis is not None and self._meets_all(count):
            self.axis_image = inner(self.factor, axis.unsqueeze(-2))

    def _meets_all(self, weights: int) -> bool:
        """Gathering rivals pays only when it leaves most weights out."""
        return self.rivals is None or weights <= 3 * self.rivals

    def __call__(
        self, w: Tensor, remoteness: Tensor, beta: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The three forms, to broadcast against (..., C, M). Rivals have the least `remoteness`."""
        count, rank = self.factor.shape[-3:-1]
        squared = w * w
        square, cross = self.exact(w, squared, beta)
        if rank == 0:
            return square, cross, own(square)
        if self.rivals is None or self._meets_all(w.shape[-2]):
            images = inner(self.factor.flatten(-3, -2), w).unflatten(-2, (count, rank))
            if beta is not None:
                images = images + beta.unsqueeze(-2) * self.axis_image
            own_image = images.diagonal(dim1=-3, dim2=-1).mT.unsqueeze(-1)
            square = square + square_sum(images, -2).squeeze(-2)
            return square, cross + (images * own_image).sum(-2), own(square)

        ranking = remoteness.clone()
        own(ranking).fill_(-torch.inf)
        near = ranking.topk(self.rivals + 1, largest=False).indices  # The class itself comes first.
        images = self._near_images(w, near, beta)
        near_square = square.gather(-1, near) + square_sum(images).squeeze(-1)
        near_cross = cross.gather(-1, near) + dot(images, images[..., :1, :]).squeeze(-1)
        square, cross = _Diagonal(self.variance, self.axis)(w, squared, beta)
        own_square = own(square).expand_as(square)
        return (
            square.scatter(-1, near, near_square),
            cross.scatter(-1, near, near_cross),
            own_square.scatter(-1, near, near_square[..., :1].expand_as(near)),
        )

    def _near_images(self, w: Tensor, near: Tensor, beta: Tensor | None) -> Tensor:
        """factor_j Y_jm, (..., C, k, r), for the weights `near` (..., C, k)."""
        if self.axis is None or beta is None:
            return _images(w, self.factor, near)
        # P_j goes along as one more row, which spares a pass over the factors.
        batch, count = near.shape[:-2], near.shape[-2]
        table = torch.cat([t.expand(*batch, -1, -1) for t in (w, self.axis)], -2)
        of_axis = torch.arange(w.shape[-2], w.shape[-2] + count, device=w.device)
        index = torch.cat([near, of_axis[:, None].expand(*batch, -1, -1)], -1)
        images, axis_image = _images(table, self.factor, index).split(near.shape[-1], -2)
        return images + beta.gather(-1, near).unsqueeze(-1) * axis_image


class _Diagonal:
    """Y_jmᵀ D_j Y_jm and Y_jjᵀ D_j Y_jm, both (..., C, M), for diagonal matrices D (..., C, d)."""

    def __init__(self, diagonal: Tensor, axis: Tensor | None) -> None:
        self.diagonal = diagonal
        if axis is not None:
            self.pushed = diagonal * axis
            self.axis_square = dot(self.pushed, axis)

    def __call__(self, w: Tensor, squared: Tensor, beta: Tensor | None) -> tuple[Tensor, Tensor]:
        own_w = w[..., : self.diagonal.shape[-2], :]
        square, cross = inner(self.diagonal, squared), inner(self.diagonal * own_w, w)
        if beta is None:
            return square, cross
        with_w = inner(self.pushed, w)  # PᵀD W_m
        with_y = with_w + beta * self.axis_square  # PᵀD Y_m
        return square + beta * (with_w + with_y), cross + beta * own(with_w) + own(beta) * with_y


def _images(w: Tensor, factor: Tensor, index: Tensor) -> Tensor:
    """factor_j w[index_jk]: (..., M, d), (..., C, r, d), (..., C, k) -> (..., C, k, r)."""
    batch, count = index.shape[:-2], w.shape[-2]
    offset = torch.arange(batch.numel(), device=w.device).view(*batch, 1, 1) * count
    rows = (index + offset).flatten(0, -2)
    w = w.expand(*batch, -1, -1).flatten(0, -2)
    factor = factor.expand(*batch, -1, -1, -1).flatten(0, -3)
    images = w[rows] @ factor.mT if is_traced() else _GatheredProduct.apply(w, factor, rows)
    return images.unflatten(0, index.shape[:-1])


class _GatheredProduct(torch.autograd.Function):
    """w[rows] @ factorᵀ, without keeping the gathered weights, which are k times the size of w."""

    @staticmethod
    def forward(ctx: Any, w: Tensor, factor: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(w, factor, rows)
        ctx.piece = (
            max(1, _PIECE_ELEMENTS // rows[0].numel() // w.shape[1]) if w.is_cpu else len(rows)
        )
        pieces = zip(rows.split(ctx.piece), factor.split(ctx.piece), strict=True)
        return torch.cat([torch.embedding(w, i).bmm(f.mT) for i, f in pieces])

    @staticmethod
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (w, factor, rows), (for_w, for_factor, *_) = ctx.saved_tensors, wanted(ctx)
        gradient, dw, d_factor = gradient.to(w), None, None
        if torch.is_grad_enabled():
            if for_w:
                dw = torch.zeros_like(w).index_add(
                    0, rows.flatten(), gradient.bmm(factor).flatten(0, 1)
                )
            return dw, gradient.mT.bmm(torch.embedding(w, rows)) if for_factor else None, None
        dw = torch.zeros_like(w) if for_w else None
        d_factor = factor.new_empty(factor.shape) if for_factor else None
        for start in range(0, len(rows), ctx.piece):
            at = slice(start, start + ctx.piece)
            if dw is not None:
                dw.index_add_(0, rows[at].flatten(), gradient[at].bmm(factor[at]).flatten(0, 1))
            if d_factor is not None:
                torch.bmm(gradient[at].mT, torch.embedding(w, rows[at]), out=d_factor[at])
        return dw, d_factor, None
