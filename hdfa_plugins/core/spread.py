"""The variance of a rival's logit against a class's own, which both closed forms need."""

from collections.abc import Callable

import torch
from torch import Tensor

from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.geometry._numerics import dot


def own(pairs: Tensor) -> Tensor:
    """Entry (j, j) of each row: (..., C, M) -> (..., C, 1)."""
    return pairs.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)


class LogitSpread:
    """(g_jm − g_jj)ᵀ Σ_j (g_jm − g_jj) for g_jm = slope_jm W_m + along_jm P_j, by Gram products.

    A rank-r factor that meets every weight costs as much as r samples. With many classes it
    meets only the `rivals` weights of highest logit, and the others meet the diagonal of Σ_j.
    """

    def __init__(self, classes: Classes, rivals: int | None, axis: Tensor | None = None) -> None:
        self.diagonal, self.factor, self.variance = (
            classes.diagonal,
            classes.factor,
            classes.variance(),
        )
        self.rivals, self.axis = rivals, axis
        if axis is not None:
            through_factor = (self.factor @ axis.unsqueeze(-1)).mT @ self.factor
            self.pushed_axis = self.diagonal * axis + through_factor.squeeze(-2)  # Σ_j P_j

    def __call__(
        self, w: Tensor, slope: Tensor, logits: Tensor, along: Tensor | None = None
    ) -> Tensor:
        count, rank = self.factor.shape[-3:-1]
        squared, own_w = w.square().mT, w[..., :count, :]
        terms = [slope, self.diagonal @ squared, (self.diagonal * own_w) @ w.mT]
        if self.axis is not None and along is not None:
            terms += _axis_terms(self.pushed_axis, self.axis, w, along)
        if rank == 0:
            return _combine(own, *terms)
        # Gathering rivals pays only when it leaves most weights out.
        if self.rivals is None or w.shape[-2] <= 3 * self.rivals:
            images = (self.factor.flatten(-3, -2) @ w.mT).unflatten(-2, (count, rank))
            own_image = images.diagonal(dim1=-3, dim2=-1).mT.unsqueeze(-1)
            return _combine(own, *_add_factor(terms, images, own_image))

        ranking = logits.detach().clone()
        own(ranking).fill_(torch.inf)
        near = ranking.topk(self.rivals + 1).indices  # The class itself comes first.
        images = self.factor @ _rows(w, near).mT
        gathered = [t.expand_as(slope).gather(-1, near) for t in terms]
        exact = _combine(lambda t: t[..., :1], *_add_factor(gathered, images, images[..., :1]))
        rough = [slope, self.variance @ squared, (self.variance * own_w) @ w.mT]
        if self.axis is not None and along is not None:
            rough += _axis_terms(self.variance * self.axis, self.axis, w, along)
        return _combine(own, *rough).scatter(-1, near, exact)


def _axis_terms(pushed: Tensor, axis: Tensor, w: Tensor, along: Tensor) -> list[Tensor]:
    return [along, pushed @ w.mT, dot(pushed, axis)]


def _add_factor(terms: list[Tensor], images: Tensor, own_image: Tensor) -> list[Tensor]:
    slope, square, cross, *rest = terms
    return [slope, square + images.square().sum(-2), cross + (images * own_image).sum(-2), *rest]


def _combine(
    pick_own: Callable[[Tensor], Tensor],
    slope: Tensor,
    square: Tensor,
    cross: Tensor,
    *axis: Tensor,
) -> Tensor:
    """Expand the form from W_mᵀΣW_m, W_jᵀΣW_m and, with an axis, along, PᵀΣW_m and PᵀΣP."""
    own_slope = pick_own(slope)
    result = slope * (slope * square - 2 * own_slope * cross) + own_slope**2 * pick_own(square)
    if not axis:
        return result
    along, axis_cross, axis_square = axis
    shift, axis_cross = along - pick_own(along), slope * axis_cross
    return result + shift * (2 * (axis_cross - pick_own(axis_cross)) + shift * axis_square)


def _rows(w: Tensor, index: Tensor) -> Tensor:
    """(..., M, d), (..., C, k) -> (..., C, k, d)."""
    batch, (count, dim) = index.shape[:-2], w.shape[-2:]
    offset = torch.arange(batch.numel(), device=w.device).view(*batch, 1, 1) * count
    flat = w.expand(*batch, count, dim).reshape(-1, dim)
    return flat.index_select(0, (index + offset).flatten()).view(*index.shape, dim)
