"""Cross-entropy over infinitely many samples of each class: two closed forms, and Monte Carlo.

A sample of class j is x = p_j ⊕ exp₀(v), with v ~ N(μ_j, Σ_j). Against weights m, its loss is

    E log Σ_m exp(z_m(v) − z_j(v)),        z_m = −s · d(x, w_m)

Both closed forms take the same three steps.

1. Make each logit linear in v: z_m ≈ z_m(μ_j) + g_jm·(v − μ_j). They differ only in this step.
2. Move the expectation inside the logarithm. By Jensen's inequality that can only raise the loss.
3. For a Gaussian, E exp(g·(v − μ)) = exp(½ gᵀΣg). So the loss is at most

    log Σ_m exp(z_m(μ_j) − z_j(μ_j) + ½ (g_jm − g_jj)ᵀ Σ_j (g_jm − g_jj))

That is a cross-entropy at the mean, in which every other logit gains half its variance against the
class's own. It bounds the linearised loss; step 1 is an approximation, so not the true one.

ISDA derives this bound for a linear classifier in flat space (Wang et al., "Implicit Semantic Data
Augmentation for Deep Networks", NeurIPS 2019).

A loss binds its classes once and is then a function of the weights, so that the inner loop
repeats only what depends on them. Weight j belongs to class j; further weights, of classes that
have no distribution, only act as negatives.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.devices import full_precision, in_full_precision
from hdfa_plugins._support.messages import Table
from hdfa_plugins._support.torch_internals import is_traced, wanted
from hdfa_plugins.core.distributions import ClassNormals
from hdfa_plugins.core.settings import CHOICES, Loss
from hdfa_plugins.geometry.hyperboloid import gram_distance, lift, stretch
from hdfa_plugins.geometry.kernels import dispatch
from hdfa_plugins.geometry.numerics import dot, inner, promote, square_sum, tanhc

Objective = Callable[[Tensor], Tensor]
Scale = Tensor | float
LOSSES = Table[type["AugmentationLoss"]]("loss", {})


# Gathered weights are used in pieces of this many numbers, which stay in the CPU's cache.
_PIECE_NUMBERS = 2**18


class LossOptions(NamedTuple):
    hard_negatives: int | None  # the nearest weights, which a class's factor meets in a closed form
    draws: int  # samples of a class, in the sampled loss


def augmentation_loss(
    kind: Loss,
    classes: ClassNormals,
    kappa: Tensor,
    scale: Tensor | float,
    *,
    hard_negatives: int | None = None,
    draws: int = 5,
) -> Objective:
    """The loss of each class, (..., C), as a function of tangent weights (..., M ≥ C, d).

    A class's factor meets only so many `hard_negatives`, and the other weights meet its diagonal.
    """
    with full_precision(kappa.device):
        loss = LOSSES[kind](classes, kappa, scale, LossOptions(hard_negatives, draws))

    def objective(weights: Tensor) -> Tensor:
        with full_precision(kappa.device):
            return loss(*promote(weights))

    return objective


class AugmentationLoss(ABC):
    """`class Mine(AugmentationLoss, name="mine")` makes `Settings(loss="mine")` choose it."""

    steepness = 1.0  # The weights are fitted at this multiple of the classifier's scale.

    def __init_subclass__(cls, name: str) -> None:
        LOSSES[name], CHOICES["loss"][name] = cls, None

    @abstractmethod
    def __init__(
        self, classes: ClassNormals, kappa: Tensor, scale: Scale, options: LossOptions
    ) -> None:
        """Compute here whatever does not depend on the weights."""

    @abstractmethod
    def __call__(self, weights: Tensor) -> Tensor:
        """Tangent weights (..., M, d) to each class's loss, (..., C)."""


class Sampled(AugmentationLoss, name="sampled"):
    """Cross-entropy on draws: the ground truth for the closed forms."""

    def __init__(
        self, classes: ClassNormals, kappa: Tensor, scale: Scale, options: LossOptions
    ) -> None:
        self.features = classes.sample(options.draws, kappa).flatten(-3, -2)
        self.kappa, self.scale, self.draws = kappa, scale, options.draws

    def __call__(self, weights: Tensor) -> Tensor:
        logits = -self.scale * gram_distance(self.features, weights, self.kappa)
        logits = logits.unflatten(-2, (-1, self.draws))
        return logits.logsumexp(-1).mean(-1) - logits.diagonal(dim1=-3, dim2=-1).mean(-2)


class Paper(AugmentationLoss, name="paper"):
    """log Σ_m exp(s Δ·(p̂_j + μ_j) + s(‖w_m‖² − ‖w_j‖²) + ½ s² ΔᵀΣ_jΔ), with Δ = w_m − w_j.

    This is the paper's Eq. 21 as printed: the weights are ball points, and g_jm = s w_m.
    """

    steepness = 2.0  # Its derivation drops a factor 2 from the logits' slope.

    def __init__(
        self, classes: ClassNormals, kappa: Tensor, scale: Scale, options: LossOptions
    ) -> None:
        self.centre, self.k2 = classes.prototype + classes.mean, kappa**2
        self.logit_variance = LogitVariance(classes, options.hard_negatives)
        self.scale = scale * torch.ones_like(kappa)

    def __call__(self, weights: Tensor) -> Tensor:
        w = weights * tanhc(self.k2 * square_sum(weights))
        score = inner(self.centre, w) + square_sum(w).mT
        terms, reference = self.logit_variance(w, -score.detach()), partial(_cross_entropy, False)
        return dispatch("paper_loss", reference, score, *terms, self.scale, self.scale)


class Geodesic(AugmentationLoss, name="geodesic"):
    """log Σ_m exp(s(d_jj − d_jm) + ½ (g_jm − g_jj)ᵀ Σ_j (g_jm − g_jj)).

    Translating by −p_j keeps distances, and leaves the sample at exp₀(v). In hyperboloid
    coordinates (see `geometry/hyperboloid.py`) it takes weight m to Y_jm = W_m + β_jm P_j, with
    time coordinate cosh B = t_j t_m − 4κ² P_j·W_m. The law of cosines, with A = 2κ‖v‖, is then

        cosh κd = cosh A cosh B − 4κ² (sinh A / A) v·Y_jm

    In many dimensions ‖v‖ barely varies, so it is held at ρ = √(‖μ_j‖² + tr Σ_j), and cosh κd is
    linear in v. With h = sinh²(κd/2) = (cosh κd − 1)/2 at v = μ_j, the logit and its gradient are

        z_m = −(2s/κ) asinh √h,        g_jm = 2sκ (sinh A / A) Y_jm / √(h(1 + h))

    Substituting Y_jm, and writing each cosh as 1 + 2 sinh² so that nothing cancels as κ → 0,

        h = constant_j + per_b_j · ‖W_m‖² / (1 + t_m) − toward_j·W_m

    so one matrix product with the weights gives both h and β.
    """

    def __init__(
        self, classes: ClassNormals, kappa: Tensor, scale: Scale, options: LossOptions
    ) -> None:
        k2, p = kappa**2, lift(classes.prototype, kappa)
        self.kappa = kappa
        self.logit_variance = LogitVariance(classes, options.hard_negatives, p.space)
        rho2 = square_sum(classes.mean) + self.logit_variance.variance.sum(-1, keepdim=True)
        gain, time = stretch(4 * k2 * rho2)  # sinh A / A and cosh A
        # sinh² of half of A, and of half of the prototype's own A.
        a, a_p = 2 * k2 * rho2 * gain**2 / (1 + time), 2 * k2 * p.norm2 / (1 + p.time)
        mean, self.bend = 2 * k2 * gain * classes.mean, 4 * k2 / (1 + p.time)
        along = dot(mean, p.space)
        self.constant, self.per_b = a + time * a_p + along, (time * p.time + 2 * along) * (2 * k2)
        toward = mean + (2 * k2 * time + along * self.bend) * p.space
        self.rows, self.floor = torch.cat([toward, p.space], -2), 1e-6 * k2.detach()
        self.scales = 2 * scale / kappa, 2 * scale * kappa * gain

    def __call__(self, weights: Tensor) -> Tensor:
        w = lift(weights, self.kappa)
        toward, gram = inner(self.rows, w.space).chunk(2, -2)
        h = self.constant + self.per_b * (w.norm2 / (1 + w.time)).mT - toward
        h = torch.where(h < self.floor, self.floor, h)
        terms = self.logit_variance(w.space, h.detach(), gram * self.bend - w.time.mT)
        return dispatch("geodesic_loss", partial(_cross_entropy, True), h, *terms, *self.scales)


def _cross_entropy(
    geodesic: bool,
    score: Tensor,
    square: Tensor,
    cross: Tensor,
    own_square: Tensor,
    logit_scale: Tensor,
    slope_scale: Tensor,
) -> Tensor:
    """log Σ_m exp(logit_jm − logit_jj + ½ (g_jm − g_jj)ᵀ Σ_j (g_jm − g_jj)), g_jm = slope_jm Y_jm.

    `score` (..., C, M) is h for the geodesic loss, and the unscaled logit for the paper's. The
    three terms that follow it are `LogitVariance`'s, and the scales broadcast against (..., C, 1).
    """
    if geodesic:
        root = (score + score * score).sqrt()
        level, slope = (2 * (score + root)).log1p() * -0.5, slope_scale / root  # −asinh √h
        own_slope = _diagonal(slope)
    else:
        level, slope, own_slope = score, slope_scale, slope_scale
    half = (slope * slope * square + own_slope * own_slope * own_square) / 2
    logits = logit_scale * (level - _diagonal(level)) + half - slope * own_slope * cross
    return logits.logsumexp(-1)


def _diagonal(pairs: Tensor) -> Tensor:
    """Each class's entry for its own weight: (..., C, M) -> (..., C, 1)."""
    return pairs.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)


class LogitVariance:
    """The three quadratic forms that make up the variance of a logit against the class's own.

    They are Y_jmᵀ Σ_j Y_jm, Y_jjᵀ Σ_j Y_jm and Y_jjᵀ Σ_j Y_jj, for Y_jm = W_m + β_jm P_j, and all
    are Gram products. `axis` is P; without it, Y_jm = W_m. A factor of rank r that meets every
    weight costs as much as r samples. So among many classes it meets only the nearest weights,
    which are its `hard_negatives`, and the others meet the diagonal of Σ_j.
    """

    def __init__(
        self, classes: ClassNormals, hard_negatives: int | None, axis: Tensor | None = None
    ) -> None:
        self.factor, self.variance = classes.factor, classes.variance()
        self.hard_negatives, self.axis = hard_negatives, axis
        self.exact = _DiagonalForms(classes.diagonal, axis)
        count, rank = self.factor.shape[-3:-1]
        if rank and hard_negatives is not None:
            self.both = _DiagonalForms(torch.stack([classes.diagonal, self.variance]), axis)
        if rank and axis is not None and self._meets_all(count):
            self.axis_image = inner(self.factor, axis.unsqueeze(-2))

    def _meets_all(self, weights: int) -> bool:
        """Gathering the hard negatives pays only when it leaves most weights out."""
        return self.hard_negatives is None or weights <= 3 * self.hard_negatives

    def __call__(
        self, w: Tensor, remoteness: Tensor, beta: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The three forms, to broadcast against (..., C, M).

        A class's hard negatives are the weights of least `remoteness`.
        """
        count, rank = self.factor.shape[-3:-1]
        if rank == 0:
            square, cross = self.exact(w, beta)
            return square, cross, _diagonal(square)
        if self.hard_negatives is None or self._meets_all(w.shape[-2]):
            square, cross = self.exact(w, beta)
            images = inner(self.factor.flatten(-3, -2), w).unflatten(-2, (count, rank))
            if beta is not None:
                images = images + beta.unsqueeze(-2) * self.axis_image
            own_image = images.diagonal(dim1=-3, dim2=-1).mT.unsqueeze(-1)
            square = square + square_sum(images, -2).squeeze(-2)
            return square, cross + (images * own_image).sum(-2), _diagonal(square)

        ranking = remoteness.clone()
        _diagonal(ranking).fill_(-torch.inf)  # The class itself comes first.
        near = ranking.topk(self.hard_negatives + 1, largest=False).indices
        images = self._near_images(w, near, beta)
        (exact_square, square), (exact_cross, cross) = self.both(w, beta)
        near_square = exact_square.gather(-1, near) + square_sum(images).squeeze(-1)
        near_cross = exact_cross.gather(-1, near) + dot(images, images[..., :1, :]).squeeze(-1)
        own_square = _diagonal(square).expand_as(square)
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


class _DiagonalForms:
    """Y_jmᵀ D_j Y_jm and Y_jjᵀ D_j Y_jm, both (..., C, M), for diagonal matrices D (..., C, d)."""

    def __init__(self, diagonal: Tensor, axis: Tensor | None) -> None:
        self.diagonal = diagonal
        if axis is not None:
            self.pushed = diagonal * axis
            self.axis_square = dot(self.pushed, axis)

    def __call__(self, w: Tensor, beta: Tensor | None) -> tuple[Tensor, Tensor]:
        own_w = w[..., : self.diagonal.shape[-2], :]
        square, cross = inner(self.diagonal, w * w), inner(self.diagonal * own_w, w)
        if beta is None:
            return square, cross
        with_w = inner(self.pushed, w)  # PᵀD W_m
        with_y = with_w + beta * self.axis_square  # PᵀD Y_m
        square = square + beta * (with_w + with_y)
        return square, cross + beta * _diagonal(with_w) + _diagonal(beta) * with_y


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
        in_cache = max(1, _PIECE_NUMBERS // rows[0].numel() // w.shape[1])
        ctx.piece = in_cache if w.is_cpu else len(rows)
        pieces = zip(rows.split(ctx.piece), factor.split(ctx.piece), strict=True)
        return torch.cat([torch.embedding(w, i).bmm(f.mT) for i, f in pieces])

    @staticmethod
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (w, factor, rows), (for_w, for_factor, *_) = ctx.saved_tensors, wanted(ctx)
        gradient, dw, d_factor = gradient.to(w), None, None
        if torch.is_grad_enabled():
            if for_w:
                gathered = gradient.bmm(factor).flatten(0, 1)
                dw = torch.zeros_like(w).index_add(0, rows.flatten(), gathered)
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
