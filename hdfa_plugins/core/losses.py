"""Cross-entropy over infinitely many samples of each class: two closed forms, and Monte Carlo.

`augmentation_loss` binds the classes once and returns a function of the weights, so that the
inner loop repeats only what depends on them. Weight j belongs to class j; further weights, of
classes that have no distribution, act as rivals only.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.core.settings import Loss
from hdfa_plugins.core.spread import LogitSpread, own
from hdfa_plugins.geometry._hyperboloid import gram_distance, lift, stretch
from hdfa_plugins.geometry._numerics import dot, full_precision, inner, promote, square_sum, tanhc
from hdfa_plugins.geometry.kernels import dispatch

Objective = Callable[[Tensor], Tensor]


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
        if kind == "sampled":
            loss = _sampled(classes, kappa, scale, draws)
        else:
            loss = (_paper if kind == "paper" else _geodesic)(classes, kappa, scale, rivals)

    def objective(weights: Tensor) -> Tensor:
        with full_precision(kappa.device):
            return loss(*promote(weights))

    return objective


def _sampled(classes: Classes, kappa: Tensor, scale: Tensor | float, draws: int) -> Objective:
    features = classes.sample(draws, kappa).flatten(-3, -2)

    def loss(weights: Tensor) -> Tensor:
        logits = (-scale * gram_distance(features, weights, kappa)).unflatten(-2, (-1, draws))
        return logits.logsumexp(-1).mean(-1) - logits.diagonal(dim1=-3, dim2=-1).mean(-2)

    return loss


def _paper(classes: Classes, kappa: Tensor, scale: Tensor | float, rivals: int | None) -> Objective:
    """log Σ_m exp(s Δ·(p̂_j + μ_j) + s(‖w_m‖² − ‖w_j‖²) + ½ s² ΔᵀΣ_jΔ), with Δ = w_m − w_j."""
    centre, spread = classes.prototype + classes.mean, LogitSpread(classes, rivals)
    k2, scale = kappa**2, scale * torch.ones_like(kappa)

    def loss(weights: Tensor) -> Tensor:
        w = weights * tanhc(k2 * square_sum(weights))
        score = inner(centre, w) + square_sum(w).mT
        terms = spread(w, -score.detach())
        return dispatch("paper_loss", partial(_cross_entropy, False), score, *terms, scale, scale)

    return loss


def _geodesic(
    classes: Classes, kappa: Tensor, scale: Tensor | float, rivals: int | None
) -> Objective:
    """log Σ_m exp(s(d_jj − d_jm) + ½ (g_jm − g_jj)ᵀ Σ_j (g_jm − g_jj)).

    With ‖v‖ held at its typical value ρ, cosh κd is linear in v: it is
    cosh A cosh B − 4κ² (sinh A / A) v·Y_jm, where Y_jm = W_m + β_jm P_j is weight m as seen from
    prototype j. d_jm is that distance at v = μ_j, and g_jm ∝ Y_jm is the logit's gradient there.
    """
    k2, k4, p = kappa**2, 4 * kappa**2, lift(classes.prototype, kappa)
    spread = LogitSpread(classes, rivals, p.space)
    rho2 = square_sum(classes.mean) + spread.variance.sum(-1, keepdim=True)
    gain, time = stretch(k4 * rho2)
    # h = sinh²(κd/2) and β are both affine in W_m and b_m = sinh²(κ‖w_m‖), so one product with
    # the weights gives them. Written in such sinh² terms, h does not cancel as κ → 0.
    a, a_p = 2 * k2 * rho2 * gain**2 / (1 + time), 2 * k2 * p.norm2 / (1 + p.time)
    mean, bend = 2 * k2 * gain * classes.mean, k4 / (1 + p.time)
    along = dot(mean, p.space)
    constant, per_b = a + time * a_p + along, (time * p.time + 2 * along) * (2 * k2)
    rows = torch.cat([mean + (2 * k2 * time + along * bend) * p.space, p.space], -2)
    floor, logit_scale, slope_scale = (
        1e-6 * k2.detach(),
        2 * scale / kappa,
        2 * scale * kappa * gain,
    )

    def loss(weights: Tensor) -> Tensor:
        w = lift(weights, kappa)
        toward, gram = inner(rows, w.space).chunk(2, -2)
        h = constant + per_b * (w.norm2 / (1 + w.time)).mT - toward
        h = torch.where(h < floor, floor, h)
        terms = spread(w.space, h.detach(), gram * bend - w.time.mT)
        reference = partial(_cross_entropy, True)
        return dispatch("geodesic_loss", reference, h, *terms, logit_scale, slope_scale)

    return loss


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
