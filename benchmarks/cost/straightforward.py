"""The method as its equations read: geoopt's broadcast operations and full covariances.

This is the speed benchmark's baseline and the tests' reference. It takes one episode at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from geoopt.manifolds.stereographic import math as ball
from torch import Tensor

from hdfa_plugins.core import estimator, readout
from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.core.estimators.gaussians import Gaussians
from hdfa_plugins.core.losses import Geodesic, Objective
from hdfa_plugins.geometry.numerics import MOMENTUM


def distances(x: Tensor, w: Tensor, kappa: Tensor) -> Tensor:
    k = -(kappa.reshape(()) ** 2)
    return ball.dist(ball.expmap0(x, k=k)[:, None], ball.expmap0(w, k=k)[None], k=k)


def seen_from(p: Tensor, x: Tensor, kappa: Tensor) -> Tensor:
    """log₀(−p_j ⊕ x_m), (J, M, d), for tangent vectors."""
    k = -(kappa.reshape(()) ** 2)
    moved = ball.mobius_add(-ball.expmap0(p, k=k)[:, None], ball.expmap0(x, k=k)[None], k=k)
    return ball.logmap0(moved, k=k)


def covariance(classes: Classes) -> Tensor:
    return classes.diagonal.diag_embed() + classes.factor.mT @ classes.factor


def augmentation_loss(
    kind: str, classes: Classes, kappa: Tensor, scale: Tensor | float, **_: Any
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


def fit_weights(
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


class Density(NamedTuple):
    prototype: Tensor
    mean: Tensor
    root: Tensor
    log_det: Tensor
    evidence: Tensor

    def logits(self: Any, *arguments: Any) -> Tensor:
        return Gaussians.logits(self, *arguments)

    @classmethod
    def of(cls, classes: Classes, evidence: Tensor) -> "Density":
        root = torch.linalg.cholesky(covariance(classes))
        log_det = 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
        return cls(classes.prototype, classes.mean, root, log_det, evidence)

    def log_likelihood(self, x: Tensor, kappa: Tensor) -> Tensor:
        v = seen_from(self.prototype, x, kappa)
        white = torch.linalg.solve_triangular(self.root, (v - self.mean[:, None]).mT, upper=False)
        tau = 2 * kappa * v.norm(dim=-1)
        volume = (x.shape[-1] - 1) * (tau.sinh() / tau).log()
        return (-(white.square().sum(-2) + self.log_det) / 2 - volume).mT


@contextmanager
def installed() -> Iterator[None]:
    """Inside the block, an `Estimator` takes the same steps through the functions above."""
    parts: dict[str, Any] = {
        "augmentation_loss": augmentation_loss,
        "by_autograd": lambda loss, *_: loss,
        "fit_weights": fit_weights,
    }
    with (
        patch.multiple(estimator, **parts),
        patch.object(Geodesic, "written_out", lambda *_: None),
        patch.multiple(readout, gram_distance=distances),
        patch("hdfa_plugins.core.estimators.paper.Gaussians", Density),
    ):
        yield
