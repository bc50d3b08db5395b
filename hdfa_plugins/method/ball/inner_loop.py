"""The inner loop: Riemannian steps on the classifier's weights."""

import torch
from torch import Tensor

from hdfa_plugins.geometry._hyperboloid import riemannian_gradient, translate
from hdfa_plugins.geometry._numerics import dot, full_precision, square_sum
from hdfa_plugins.method.ball.losses import Objective

_MOMENTUM = 0.7
WEIGHT_RADIUS = 0.5  # About that of a class's mean, where features have radius 1.
_LONGEST_STEP = WEIGHT_RADIUS / 10  # It shrinks, so a rate too high for the data still settles.


def fit_weights(
    loss: Objective,
    weights: Tensor,
    kappa: Tensor,
    steps: int,
    step_size: Tensor,
    preconditioner: Tensor,
    trace: list[Tensor] | None = None,
) -> Tensor:
    """Descend from (..., C, d) tangent weights. With gradients on, the steps stay in the graph.

    The loss curves like the shared covariance, whose spectrum spans decades, so the Riemannian
    gradient is multiplied by `preconditioner` (d,). Steps are normalised per episode and shrink
    linearly: one step size then serves any number of classes, and cannot diverge. `trace`
    receives the mean loss before each step.
    """
    velocity: Tensor | None = None
    for step in range(steps):
        gradient = _gradient(loss, weights, kappa, trace)
        direction = gradient * preconditioner
        size2 = (gradient * direction).sum((-2, -1), keepdim=True) / weights.shape[-2]
        direction = direction * (size2 + 1e-6).rsqrt()
        velocity = direction if velocity is None else direction.add(velocity, alpha=_MOMENTUM)
        weights = translate(weights, velocity * (step_size * (step / steps - 1)), kappa)
    return weights


def descend_plainly(
    loss: Objective,
    weights: Tensor,
    kappa: Tensor,
    steps: int,
    rate: Tensor,
    trace: list[Tensor] | None = None,
) -> Tensor:
    """The paper's descent: steps of `rate` times the Riemannian gradient, along the sphere."""
    for done in range(steps):
        gradient = _gradient(loss, weights, kappa, trace)
        step = rate * (weights * (dot(weights, gradient) / WEIGHT_RADIUS**2) - gradient)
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


def _gradient(
    loss: Objective, weights: Tensor, kappa: Tensor, trace: list[Tensor] | None
) -> Tensor:
    through = torch.is_grad_enabled()
    with torch.enable_grad(), full_precision(weights.device):
        point = weights if weights.requires_grad else weights.detach().requires_grad_()
        losses = loss(point)
        (gradient,) = torch.autograd.grad(losses.sum(), point, create_graph=through)
    if trace is not None:
        trace.append(losses.detach().mean(-1))
    return riemannian_gradient(weights, gradient, kappa)
