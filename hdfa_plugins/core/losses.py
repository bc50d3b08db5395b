"""Cross-entropy over infinitely many samples of each class: two closed forms, and Monte Carlo.

A sample of class j is x = p_j ⊕ exp₀(v), with v ~ N(μ_j, Σ_j). Against weights m, its loss is

    E log Σ_m exp(z_m(v) − z_j(v)),        z_m = −s · d(x, w_m)

Both closed forms take the same three steps.

1. Make each logit linear in v: z_m ≈ z_m(μ_j) + g_jm·(v − μ_j). They differ only in this step.
2. Move the expectation inside the logarithm. By Jensen's inequality that can only raise the loss.
3. For a Gaussian, E exp(g·(v − μ)) = exp(½ gᵀΣg). So the loss is at most

    log Σ_m exp(z_m(μ_j) − z_j(μ_j) + ½ (g_jm − g_jj)ᵀ Σ_j (g_jm − g_jj))

That is a cross-entropy at the mean, in which each rival's logit gains half its variance against
the class's own. It bounds the linearised loss; step 1 is an approximation, so not the true one.

A loss binds its classes once and is then a function of the weights, so that the inner loop
repeats only what depends on them. Weight j belongs to class j; further weights, of classes that
have no distribution, act as rivals only.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.messages import Table
from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.core.few_classes import MOST_CLASSES, GeodesicGradient
from hdfa_plugins.core.settings import CHOICES, Loss
from hdfa_plugins.core.spread import LogitSpread, own
from hdfa_plugins.geometry.hyperboloid import gram_distance, lift, stretch
from hdfa_plugins.geometry.kernels import dispatch
from hdfa_plugins.geometry.numerics import dot, inner, promote, square_sum, tanhc

Objective = Callable[[Tensor], Tensor]
Scale = Tensor | float
LOSSES = Table[type["AugmentationLoss"]]("loss", {})


class Effort(NamedTuple):
    rivals: int | None  # the nearest weights, which a class's factor meets in a closed form
    draws: int  # samples of a class, in the sampled loss


def augmentation_loss(
    kind: Loss,
    classes: Classes,
    kappa: Tensor,
    scale: Tensor | float,
    *,
    rivals: int | None = None,
    draws: int = 5,
) -> Objective:
    """The loss of each class, (..., C), as a function of tangent weights (..., M ≥ C, d).

    A class's factor meets only its `rivals` nearest weights, and the others meet its diagonal.
    """
    with full_precision(kappa.device):
        loss = LOSSES[kind](classes, kappa, scale, Effort(rivals, draws))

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
    def __init__(self, classes: Classes, kappa: Tensor, scale: Scale, effort: Effort) -> None:
        """Compute here whatever does not depend on the weights."""

    @abstractmethod
    def __call__(self, weights: Tensor) -> Tensor:
        """Tangent weights (..., M, d) to each class's loss, (..., C)."""

    @staticmethod
    def written_out(classes: Classes, kappa: Tensor, scale: Scale) -> Objective | None:
        """Weights (..., C, d) to the Riemannian gradient, where that can beat autograd."""
        return None


class Sampled(AugmentationLoss, name="sampled"):
    """Cross-entropy on draws: the ground truth for the closed forms."""

    def __init__(self, classes: Classes, kappa: Tensor, scale: Scale, effort: Effort) -> None:
        self.features = classes.sample(effort.draws, kappa).flatten(-3, -2)
        self.kappa, self.scale, self.draws = kappa, scale, effort.draws

    def __call__(self, weights: Tensor) -> Tensor:
        logits = -self.scale * gram_distance(self.features, weights, self.kappa)
        logits = logits.unflatten(-2, (-1, self.draws))
        return logits.logsumexp(-1).mean(-1) - logits.diagonal(dim1=-3, dim2=-1).mean(-2)


class Paper(AugmentationLoss, name="paper"):
    """log Σ_m exp(s Δ·(p̂_j + μ_j) + s(‖w_m‖² − ‖w_j‖²) + ½ s² ΔᵀΣ_jΔ), with Δ = w_m − w_j.

    This is the paper's Eq. 21 as printed: the weights are ball points, and g_jm = s w_m.
    """

    steepness = 2.0  # Its derivation drops a factor 2 from the logits' slope.

    def __init__(self, classes: Classes, kappa: Tensor, scale: Scale, effort: Effort) -> None:
        self.centre, self.k2 = classes.prototype + classes.mean, kappa**2
        self.spread = LogitSpread(classes, effort.rivals)
        self.scale = scale * torch.ones_like(kappa)

    def __call__(self, weights: Tensor) -> Tensor:
        w = weights * tanhc(self.k2 * square_sum(weights))
        score = inner(self.centre, w) + square_sum(w).mT
        terms, reference = self.spread(w, -score.detach()), partial(_cross_entropy, False)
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

    def __init__(self, classes: Classes, kappa: Tensor, scale: Scale, effort: Effort) -> None:
        k2, p = kappa**2, lift(classes.prototype, kappa)
        self.kappa, self.spread = kappa, LogitSpread(classes, effort.rivals, p.space)
        rho2 = square_sum(classes.mean) + self.spread.variance.sum(-1, keepdim=True)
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
        terms = self.spread(w.space, h.detach(), gram * self.bend - w.time.mT)
        return dispatch("geodesic_loss", partial(_cross_entropy, True), h, *terms, *self.scales)

    @staticmethod
    def written_out(classes: Classes, kappa: Tensor, scale: Scale) -> Objective | None:
        few = classes.mean.shape[-2] <= MOST_CLASSES
        return GeodesicGradient(classes, kappa, scale) if few else None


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
    three terms that follow it are `LogitSpread`'s, and the scales broadcast against (..., C, 1).
    """
    if geodesic:
        root = (score + score * score).sqrt()
        level, slope = (2 * (score + root)).log1p() * -0.5, slope_scale / root  # −asinh √h
        own_slope = own(slope)
    else:
        level, slope, own_slope = score, slope_scale, slope_scale
    half = (slope * slope * square + own_slope * own_slope * own_square) / 2
    return (logit_scale * (level - own(level)) + half - slope * own_slope * cross).logsumexp(-1)
