"""The inner loop: Riemannian steps on the classifier's weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from hdfa_plugins.core.losses import Objective
from hdfa_plugins.geometry.hyperboloid import riemannian_gradient, translate
from hdfa_plugins.geometry.kernels import dispatch
from hdfa_plugins.geometry.numerics import MOMENTUM, STEP_FLOOR, dot, square_sum

WEIGHT_RADIUS = 0.5  # About that of a class's mean, where features have radius 1.
_LONGEST_STEP = WEIGHT_RADIUS / 10  # It shrinks, so a rate too high for the data still settles.


Gradient = Callable[[Tensor], Tensor]  # from tangent weights to the loss's Riemannian gradient


def fit_weights(
    gradient: Gradient,
    weights: Tensor,
    kappa: Tensor,
    steps: int,
    step_size: Tensor,
    preconditioner: Tensor,
) -> Tensor:
    """Descend from (..., C, d) tangent weights. With gradients on, the steps stay in the graph.

    The loss curves like the shared covariance, whose spectrum spans decades, so the Riemannian
    gradient is multiplied by `preconditioner` (d,). Steps are normalised per episode and shrink
    linearly: one step size then serves any number of classes, and cannot diverge.
    """
    velocity = torch.zeros_like(weights)
    for step in range(steps):
        direction = (own := gradient(weights)) * preconditioner
        size2 = (own * direction).sum((-2, -1), keepdim=True) / weights.shape[-2]
        inputs = weights, velocity, direction, size2, step_size * (step / steps - 1), kappa
        weights, velocity = dispatch("inner_step", _step, *inputs)
    return weights


def _step(
    weights: Tensor, velocity: Tensor, direction: Tensor, size2: Tensor, rate: Tensor, kappa: Tensor
) -> tuple[Tensor, Tensor]:
    velocity = (direction * (size2 + STEP_FLOOR).rsqrt()).add(velocity, alpha=MOMENTUM)
    return translate(weights, velocity * rate, kappa), velocity


def descend_plainly(
    gradient: Gradient, weights: Tensor, kappa: Tensor, steps: int, rate: Tensor
) -> Tensor:
    """The paper's descent: steps of `rate` times the Riemannian gradient, along the sphere."""
    for done in range(steps):
        own = gradient(weights)
        step = rate * (weights * (dot(weights, own) / WEIGHT_RADIUS**2) - own)
        longest = _LONGEST_STEP * (1 - done / steps)
        step = step * (square_sum(step) / longest**2).clamp_min(1).rsqrt()
        weights = on_sphere(translate(weights, step, kappa))
    return weights


def on_sphere(weights: Tensor) -> Tensor:
    """Tangent weights at one radius.

    The paper's loss rewards a weight for being longer than its rivals, without bound, while its
    distance classifier punishes that. Among weights of one length the two agree.
    """
    return weights * (WEIGHT_RADIUS * (square_sum(weights) + 1e-8).rsqrt())


def by_autograd(loss: Objective, kappa: Tensor, trace: list[Tensor] | None = None) -> Gradient:
    """`trace` receives the mean loss at each call."""

    def gradient(weights: Tensor) -> Tensor:
        through = torch.is_grad_enabled()
        with torch.enable_grad():
            point = weights if weights.requires_grad else weights.detach().requires_grad_()
            losses = loss(point)
            (found,) = torch.autograd.grad(losses.sum(), point, create_graph=through)
        if trace is not None:
            trace.append(losses.detach().mean(-1))
        return riemannian_gradient(weights, found, kappa)

    return gradient
