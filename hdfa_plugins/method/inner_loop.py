"""The inner loop: Riemannian steps on the classifier's weights."""

import torch
from torch import Tensor

from hdfa_plugins.geometry._hyperboloid import riemannian_gradient, translate
from hdfa_plugins.geometry._numerics import full_precision
from hdfa_plugins.method.losses import Objective

_MOMENTUM = 0.7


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
    through = torch.is_grad_enabled()
    velocity: Tensor | None = None
    for step in range(steps):
        with torch.enable_grad(), full_precision(weights.device):
            point = weights if weights.requires_grad else weights.detach().requires_grad_()
            losses = loss(point)
            (gradient,) = torch.autograd.grad(losses.sum(), point, create_graph=through)
        if trace is not None:
            trace.append(losses.detach().mean(-1))
        gradient = riemannian_gradient(weights, gradient, kappa)
        direction = gradient * preconditioner
        size2 = (gradient * direction).sum((-2, -1), keepdim=True) / weights.shape[-2]
        direction = direction * (size2 + 1e-6).rsqrt()
        velocity = direction if velocity is None else direction.add(velocity, alpha=_MOMENTUM)
        weights = translate(weights, velocity * (step_size * (step / steps - 1)), kappa)
    return weights
