"""Cross-entropy over infinitely many samples of each class: two closed forms, and Monte Carlo.

`augmentation_loss` binds the classes once and returns a function of the weights, so that the
inner loop repeats only what depends on them. Weight j belongs to class j; further weights, of
classes that have no distribution, act as rivals only.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.core.settings import Loss
from hdfa_plugins.core.spread import LogitSpread, own
from hdfa_plugins.geometry._distance import from_haversine
from hdfa_plugins.geometry._hyperboloid import gram_distance, lift, seen_from
from hdfa_plugins.geometry._numerics import dot, sinhc, tanhc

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
    if kind == "sampled":
        return _sampled(classes, kappa, scale, draws)
    return (_paper if kind == "paper" else _geodesic)(classes, kappa, scale, rivals)


def _sampled(classes: Classes, kappa: Tensor, scale: Tensor | float, draws: int) -> Objective:
    features = classes.sample(draws, kappa).flatten(-3, -2)

    def loss(weights: Tensor) -> Tensor:
        logits = (-scale * gram_distance(features, weights, kappa)).unflatten(-2, (-1, draws))
        return logits.logsumexp(-1).mean(-1) - logits.diagonal(dim1=-3, dim2=-1).mean(-2)

    return loss


def _paper(classes: Classes, kappa: Tensor, scale: Tensor | float, rivals: int | None) -> Objective:
    """log Σ_m exp(s Δ·(p̂_j + μ_j) + s(‖w_m‖² − ‖w_j‖²) + ½ s² ΔᵀΣ_jΔ), Δ = w_m − w_j, as printed."""
    centre, spread = classes.prototype + classes.mean, LogitSpread(classes, rivals)

    def loss(weights: Tensor) -> Tensor:
        w = weights * tanhc(kappa**2 * dot(weights, weights))
        logits = scale * (centre @ w.mT + dot(w, w).mT)
        variance = spread(w, scale * torch.ones_like(logits), logits)
        return (logits - own(logits) + variance / 2).logsumexp(-1)

    return loss


def _geodesic(
    classes: Classes, kappa: Tensor, scale: Tensor | float, rivals: int | None
) -> Objective:
    """log Σ_m exp(s(d_jj − d_jm) + ½ (g_jm − g_jj)ᵀ Σ_j (g_jm − g_jj)).

    With ‖v‖ held at its typical value ρ, cosh κd is linear in v: it is
    cosh A cosh B − 4κ² (sinh A / A) v·Y_jm, where Y_jm = W_m + β_jm P_j is weight m as seen from
    prototype j. d_jm is that distance at v = μ_j, and g_jm ∝ Y_jm is the logit's gradient there.
    """
    k2, p = kappa**2, lift(classes.prototype, kappa)
    spread = LogitSpread(classes, rivals, p.space)
    rho2 = dot(classes.mean, classes.mean) + spread.variance.sum(-1, keepdim=True)
    gain = sinhc(4 * k2 * rho2)
    time = (1 + 4 * k2 * rho2 * gain**2).sqrt()
    a = 2 * k2 * rho2 * gain**2 / (1 + time)
    mean = 2 * k2 * gain * classes.mean
    mean_along = dot(mean, p.space)

    def loss(weights: Tensor) -> Tensor:
        w = lift(weights, kappa)
        beta, norm2 = seen_from(p, w, kappa)
        b = 2 * k2 * norm2 / (1 + (1 + 4 * k2 * norm2).sqrt())
        h = (a + b * time - mean @ w.space.mT - beta * mean_along).clamp_min(1e-6 * k2)
        logits = -scale * from_haversine(h, kappa)
        slope = (2 * scale * kappa * gain) * (h * (1 + h)).rsqrt()
        variance = spread(w.space, slope, logits, slope * beta)
        return (logits - own(logits) + variance / 2).logsumexp(-1)

    return loss
