"""The method as its equations read: geoopt's broadcast operations and full covariances.

This is the speed benchmark's baseline and the tests' reference. It takes one episode at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from geoopt.manifolds.stereographic import math as ball
from torch import Tensor

from hdfa_plugins._support.devices import identity_like
from hdfa_plugins.core import distributions, inner_loop
from hdfa_plugins.core.distributions import ClassNormals
from hdfa_plugins.core.estimators import wrapped_density
from hdfa_plugins.core.estimators.wrapped_density import WrappedDensity
from hdfa_plugins.core.losses import Objective
from hdfa_plugins.geometry.numerics import MOMENTUM


def distances(x: Tensor, w: Tensor, kappa: Tensor) -> Tensor:
    k = -(kappa.reshape(()) ** 2)
    return ball.dist(ball.expmap0(x, k=k)[:, None], ball.expmap0(w, k=k)[None], k=k)


def seen_from(p: Tensor, x: Tensor, kappa: Tensor) -> Tensor:
    """log₀(−p_j ⊕ x_m), (J, M, d), for tangent vectors."""
    k = -(kappa.reshape(()) ** 2)
    moved = ball.mobius_add(-ball.expmap0(p, k=k)[:, None], ball.expmap0(x, k=k)[None], k=k)
    return ball.logmap0(moved, k=k)


def covariance(classes: ClassNormals) -> Tensor:
    return classes.diagonal.diag_embed() + classes.factor.mT @ classes.factor


def augmentation_loss(
    kind: str, classes: ClassNormals, kappa: Tensor, scale: Tensor | float, **_: Any
) -> Objective:
    sigma, mean, kappa = covariance(classes), classes.mean[:, None], kappa.reshape(())
    j = torch.arange(len(mean), device=mean.device)

    def paper(weights: Tensor) -> Tensor:
        w = ball.expmap0(weights, k=-(kappa**2))
        delta, norm2 = w[None] - w[j, None], w.square().sum(-1)
        shift = (delta * (classes.prototype[:, None] + mean)).sum(-1) + norm2 - norm2[j, None]
        return (scale * shift + scale**2 / 2 * ((delta @ sigma) * delta).sum(-1)).logsumexp(-1)

    rho = (mean.square().sum(-1) + sigma.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)).sqrt()

    def geodesic(weights: Tensor) -> Tensor:
        u = seen_from(classes.prototype, weights, kappa)
        norm = (u.square().sum(-1) + 1e-20).sqrt()
        unit, a, b = u / norm[..., None], 2 * kappa * rho, 2 * kappa * norm
        t = 2 * ((a - b) / 2).sinh() ** 2 + a.sinh() * b.sinh() * (1 - (unit * mean).sum(-1) / rho)
        root = (t * (t + 2)).sqrt()
        d = (t + root).log1p() / kappa
        g = (scale * a.sinh() * b.sinh() / (kappa * rho * root))[..., None] * unit
        delta = g - g[j, j, None]
        return (scale * (d[j, j, None] - d) + ((delta @ sigma) * delta).sum(-1) / 2).logsumexp(-1)

    return {"paper": paper, "geodesic": geodesic}[kind]


def descend_normalised(
    loss: Objective,
    weights: Tensor,
    kappa: Tensor,
    steps: int,
    step_size: Tensor,
    preconditioner: Tensor,
) -> Tensor:
    k = -(kappa.reshape(()) ** 2)
    w, velocity = ball.expmap0(weights, k=k), torch.zeros_like(weights)
    for step in range(steps):
        (gradient,) = torch.autograd.grad(loss(ball.logmap0(w, k=k)).sum(), w, create_graph=True)
        # The metric at the origin is 4 times the Euclidean one, in which steps are measured.
        gradient = 4 * ball.parallel_transport0back(w, ball.egrad2rgrad(w, gradient, k=k), k=k)
        direction = gradient * preconditioner
        size = ((gradient * direction).sum(-1).mean() + 1e-6).sqrt()
        velocity = MOMENTUM * velocity + direction / size
        move = ball.parallel_transport0(w, -step_size * (1 - step / steps) * velocity, k=k)
        w = ball.expmap(w, move, k=k)
    return ball.logmap0(w, k=k)


def log_likelihood(density: WrappedDensity, x: Tensor, kappa: Tensor) -> Tensor:
    precision = density.precision.diag_embed() - density.downdate.mT @ density.downdate
    v = seen_from(density.prototype, x, kappa)
    deviations, tau = v - density.mean[:, None], 2 * kappa * v.norm(dim=-1)
    mahalanobis = (deviations @ precision * deviations).sum(-1)
    volume = (x.shape[-1] - 1) * (tau.sinh() / tau).log()
    return (-(mahalanobis + density.log_det) / 2 - volume).mT


def woodbury(factor: Tensor, gain: Tensor, jitter: float) -> tuple[Tensor, Tensor]:
    """The same downdate, by way of the whole inverse: I − (I + FᵀF)⁻¹ = (RF)ᵀ RF."""
    scaled = factor * gain.unsqueeze(-2)
    whole = scaled.mT @ scaled + identity_like(factor.shape[-1], factor)
    root = torch.linalg.cholesky(whole)
    inner = identity_like(factor.shape[-2], factor) - scaled @ torch.cholesky_solve(scaled.mT, root)
    log_det = 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
    return torch.linalg.cholesky(inner).mT @ scaled, log_det


@contextmanager
def installed() -> Iterator[None]:
    """Inside the block, the paper's estimator takes the same steps through the functions above."""
    replacements: dict[str, Any] = {
        "augmentation_loss": augmentation_loss,
        "by_autograd": lambda loss, *_: loss,
        "descend_normalised": descend_normalised,
        "FEW_CLASSES": 0,
    }
    with (
        patch.multiple(inner_loop, **replacements),
        patch.object(distributions, "gram_distance", distances),
        patch.object(wrapped_density, "woodbury", woodbury),
        patch.object(WrappedDensity, "log_likelihood", log_likelihood),
    ):
        yield
