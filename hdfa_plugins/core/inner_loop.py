"""The inner loop: the classifier's weights descend the augmentation loss by Riemannian steps.

Bonnabel, "Stochastic Gradient Descent on Riemannian Manifolds", 2013, describes such steps.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hdfa_plugins._support.cuda_graphs import replayed
from hdfa_plugins._support.devices import at_once, full_precision, identity_like
from hdfa_plugins._support.graph_cache import can_capture
from hdfa_plugins._support.modules import outside_inference, seeded
from hdfa_plugins.core.batched import take_rows
from hdfa_plugins.core.distributions import ClassDistributions, ClassNormals, Readout
from hdfa_plugins.core.losses import Objective, augmentation_loss
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.geometry.hyperboloid import riemannian_gradient, stretch, translate
from hdfa_plugins.geometry.kernels import dispatch
from hdfa_plugins.geometry.numerics import MOMENTUM, STEP_FLOOR, dot, square_sum

Gradient = Callable[[Tensor], Tensor]  # from tangent weights to the loss's Riemannian gradient

WEIGHT_RADIUS = 0.5  # in the paper's descent: about that of a class's mean, where features have 1
_LONGEST_STEP = WEIGHT_RADIUS / 10  # It shrinks, so a rate too high for the data still settles.
_CLOSE_CLASSES = 8  # However many classes there are, about this many act on one weight.
FEW_CLASSES = 10  # Up to this many, the written-out gradient is quicker than autograd's.
MOST_NEGATIVES = 256  # weights that one class meets, so that time grows as the number of classes


@outside_inference()
def fit_readout(
    distributions: ClassDistributions, settings: Settings, trace: list[Tensor] | None = None
) -> Readout:
    """Fit the weights, and join them to the density if the settings' readout takes one."""
    weights, count = fit_weights(distributions, settings, trace), distributions.real.mean.shape[-2]
    density = distributions.density if settings.readout == "likelihood" else None
    density = density and density.for_weights(weights[..., :count, :])
    kappa, scale = distributions.kappa, distributions.inner_loop.readout_scale
    return Readout(weights, count, kappa, scale, density, in_ball=distributions.in_ball)


def fit_weights(
    distributions: ClassDistributions, settings: Settings, trace: list[Tensor] | None = None
) -> Tensor:
    """Weights (..., C + P, d) of real and synthetic classes, which start at the class means.

    With gradients on, the steps stay in the graph. `trace` receives the mean loss at the start and
    after each step.
    """
    weights = _starting_weights(distributions, settings)
    if not settings.augment:
        return weights
    descend, inputs = partial(_descend, settings, trace), distributions._replace(density=None)
    with full_precision(weights.device):
        if replays(settings, weights) and trace is None:
            return replayed(("inner loop", settings), descend, inputs, weights)
        return descend(inputs, weights)


def replays(settings: Settings, example: Tensor) -> bool:
    """Whether to use CUDA graphs. Their backward pass computes again, so nothing may be drawn."""
    return settings.cuda_graph and settings.loss != "sampled" and can_capture([example])


def repeatable(settings: Settings, device: torch.device) -> AbstractContextManager[object]:
    """Seed the sampled loss. Nothing else in a fit is drawn, so no generator is touched for it."""
    draws = settings.augment and settings.loss == "sampled"
    return seeded(settings.seed, device) if draws else nullcontext()


def _starting_weights(distributions: ClassDistributions, settings: Settings) -> Tensor:
    """The class means, all at one length."""
    real, synthetic = distributions.real, distributions.synthetic
    means = torch.cat([c.prototype + c.mean for c in (real, synthetic) if c is not None], -2)
    if settings.descent == "plain":
        return on_sphere(means)
    norms = means.norm(dim=-1, keepdim=True).clamp_min(1e-6)
    typical = norms[..., : real.mean.shape[-2], :].mean(-2, keepdim=True)
    return means * (distributions.inner_loop.start_gain * typical / norms)


def _descend(
    settings: Settings,
    trace: list[Tensor] | None,
    distributions: ClassDistributions,
    weights: Tensor,
) -> Tensor:
    """This reads nothing but its arguments, so that a CUDA graph can replay it."""
    classes, kappa, count = distributions.all_classes(), distributions.kappa, weights.shape[-2]
    scale, step_size, damping, *_ = distributions.inner_loop
    gradient: Gradient
    # The written-out gradient has no value to trace, and meets every weight with a class's factor.
    few = count <= min(FEW_CLASSES, 3 * settings.rivals)
    if settings.loss == "geodesic" and few and trace is None:
        gradient = GeodesicGradient(classes, kappa, scale)
    else:
        options: dict[str, Any] = {"hard_negatives": settings.rivals, "draws": settings.draws}
        bind = partial(augmentation_loss, settings.loss, kappa=kappa, scale=scale, **options)
        gradient = by_autograd(in_blocks(bind, classes), kappa, trace)
    spectrum, steps = distributions.spectrum, settings.inner_steps
    if settings.descent == "plain":
        rate = step_size / _stiffness(spectrum, distributions.real, scale)
        weights = descend_plainly(gradient, weights, kappa, steps, rate)
    else:
        preconditioner = (spectrum / spectrum.mean(-1, keepdim=True) + damping).reciprocal()
        rate = step_size / scale
        weights = descend_normalised(gradient, weights, kappa, steps, rate, preconditioner)
    if trace is not None:
        gradient(weights)  # for the loss after the last step
    return weights


def descend_normalised(
    gradient: Gradient,
    weights: Tensor,
    kappa: Tensor,
    steps: int,
    step_size: Tensor,
    preconditioner: Tensor,
) -> Tensor:
    """Normalised gradient descent with momentum (Cutkosky and Mehta, 2020), on tangent weights.

    The loss curves like the shared covariance, whose spectrum spans decades, so the Riemannian
    gradient is multiplied by `preconditioner` (d,). Steps are normalised per episode and shrink
    linearly: one step size then serves any number of classes, and cannot diverge.
    """
    velocity = torch.zeros_like(weights)
    for step in range(steps):
        slope = gradient(weights)
        direction = slope * preconditioner
        size2 = (slope * direction).sum((-2, -1), keepdim=True) / weights.shape[-2]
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
        slope = gradient(weights)
        step = rate * (weights * (dot(weights, slope) / WEIGHT_RADIUS**2) - slope)
        longest = _LONGEST_STEP * (1 - done / steps)
        step = step * (square_sum(step) / longest**2).clamp_min(1).rsqrt()
        weights = on_sphere(translate(weights, step, kappa))
    return weights


def on_sphere(weights: Tensor) -> Tensor:
    """Tangent weights at one radius.

    The paper's loss rewards a weight for being longer than the others, without bound, while its
    distance classifier punishes that. Among weights of one length the two agree.
    """
    return weights * (WEIGHT_RADIUS * (square_sum(weights) + 1e-8).rsqrt())


def _stiffness(spectrum: Tensor, real: ClassNormals, scale: Tensor) -> Tensor:
    """About the loss's greatest second derivative, so that one step size serves any features."""
    between = square_sum(real.prototype).mean(-2, keepdim=True)
    between = between / min(real.prototype.shape[-2], _CLOSE_CLASSES)
    return (scale * (1 + scale * (spectrum.amax(-1, keepdim=True) + between))).detach()


def by_autograd(loss: Objective, kappa: Tensor, trace: list[Tensor] | None = None) -> Gradient:
    """The gradient of the sum of the classes' losses. `trace` receives their mean at each call."""

    def gradient(weights: Tensor) -> Tensor:
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            point = weights if weights.requires_grad else weights.detach().requires_grad_()
            losses = loss(point)
            (found,) = torch.autograd.grad(losses.sum(), point, create_graph=differentiable)
        if trace is not None:
            trace.append(losses.detach().mean(-1))
        return riemannian_gradient(weights, found, kappa)

    return gradient


class GeodesicGradient:
    """The geodesic loss's `Gradient`, written out, for so few classes that all pairs can be formed.

    An episode's tensors are tiny, so its time goes by the number of operations, and autograd would
    take three times as many. These are plain operations, which can be differentiated again.

    The symbols are those of `losses.Geodesic`. With a = sinh²(A/2) and b = sinh²(B/2),

        h_jm = a + b cosh A − 2κ² (sinh A / A) μ_j·Y_jm,       cosh B = √(1 + 4κ² ‖Y_jm‖²)

    Tensors of pairs are (..., C, C, n): the class j, then the weight m.
    """

    def __init__(self, classes: ClassNormals, kappa: Tensor, scale: Tensor | float) -> None:
        prototype, mean, self.diagonal = (t.unsqueeze(-2) for t in classes[:3])
        self.factor, kappa = classes.factor, kappa.unsqueeze(-1)
        self.k4 = k4 = 4 * kappa.square()
        gain, time = stretch(k4 * square_sum(prototype))
        self.space, self.bend = prototype * gain, k4 / (1 + time)
        trace = self.diagonal.sum(-1, True) + square_sum(self.factor.flatten(-2)).unsqueeze(-1)
        gain, self.time = stretch(z2 := k4 * (square_sum(mean) + trace))
        # Both sinh² are held doubled, which spares the halves.
        self.a2, self.toward = z2 * gain.square() / (1 + self.time), k4 * gain * mean
        self.floor = 5e-7 * k4.detach()
        self.logit_scale, self.slope_scale = 2 * scale / kappa, 4 * scale * kappa * gain
        self.target = identity_like(mean.shape[-3], mean).unsqueeze(-1)

    def __call__(self, weights: Tensor) -> Tensor:
        k4, weights = self.k4, weights.unsqueeze(-3)
        gain, time = stretch(k4 * square_sum(weights))
        w = weights * gain
        y = w.addcmul(dot(w, self.space) * self.bend - time, self.space)
        cosh = (1 + (sinh2 := k4 * square_sum(y))).sqrt()
        raw = self.a2.addcmul(self.time, sinh2 / (1 + cosh)) - dot(y, self.toward)
        h2 = raw.maximum(self.floor)  # 2h = cosh κd − 1
        root = (h2 * (h2 + 2)).sqrt()  # sinh κd
        slope = self.slope_scale / root

        # The logits' gradients g_jm, those less the class's own, and the differences times Σ_j.
        g = slope * y
        apart = g - g.diagonal(dim1=-3, dim2=-2).mT.unsqueeze(-2)
        spread = (apart @ self.factor.mT @ self.factor).addcmul(self.diagonal, apart)
        doubled_logits = dot(apart, spread).addcmul(self.logit_scale, (h2 + root).log1p(), value=-1)
        probability = (doubled_logits / 2).softmax(-2)

        # Backward from here: d_x is the loss's derivative in x, and `fall` is minus that in h2.
        d_apart = probability * spread
        d_g = d_apart.addcmul(self.target, d_apart.sum(-2, True), value=-1)
        fall = dot(d_g, g) * (1 + h2) / root
        fall = fall.addcmul(self.logit_scale, probability - self.target, value=0.5)
        fall = fall * (raw == h2) / root
        nearer = self.toward.addcmul(k4 * self.time / cosh, y, value=-1)  # −∂h2/∂y
        d_y = (slope * d_g).addcmul(fall, nearer)
        d_beta = dot(d_y, self.space)
        d_w = d_y.addcmul(d_beta * self.bend, self.space).sum(-3, True)
        # From the hyperboloid's coordinates to the frame that is transported from the origin.
        outward = k4 * (dot(d_w, w) / (1 + time) - d_beta.sum(-3, True))
        return d_w.addcmul(outward, w).squeeze(-3)


def in_blocks(bind: Callable[[ClassNormals], Objective], classes: ClassNormals) -> Objective:
    """`bind(classes)`. Among very many classes, each meets only the weights of similar ones.

    The classes are cut into blocks of similar ones. A block meets its own weights, and the nearest
    outside it, up to `MOST_NEGATIVES` in all.
    """
    if classes.prototype.ndim > 2 or len(classes.prototype) <= MOST_NEGATIVES:
        return bind(classes)
    directions = torch.nn.functional.normalize(classes.prototype.detach(), dim=-1)
    blocks = _balanced_blocks(directions)
    pieces = blocks.split(at_once(blocks.device, blocks.shape[1] * len(directions)))
    cosines = torch.cat([(directions[piece] @ directions.mT).amax(1) for piece in pieces])
    outside = cosines.scatter(1, blocks, -2).topk(MOST_NEGATIVES - blocks.shape[1]).indices
    met = torch.cat([blocks, outside], 1)
    # Where each class stands among the blocks' losses. One that is in two blocks takes the later.
    places = torch.arange(blocks.numel(), device=blocks.device)
    order = blocks.new_zeros(len(directions)).scatter_reduce_(0, blocks.flatten(), places, "amax")
    most = at_once(blocks.device, 4 * blocks.shape[1] * MOST_NEGATIVES)
    losses = [bind(ClassNormals(*(t[piece] for t in classes))) for piece in blocks.split(most)]

    def objective(weights: Tensor) -> Tensor:
        pairs = zip(losses, torch.embedding(weights, met).split(most), strict=True)
        return torch.cat([loss(some) for loss, some in pairs]).flatten()[order]

    return objective


def _balanced_blocks(points: Tensor) -> Tensor:
    """Blocks (B, n) of rows, each halved across its direction of most variance until it is small.

    The middle row of an odd block goes to both halves, which keeps all blocks of one size.
    """
    rows = torch.arange(len(points), device=points.device)[None]
    while rows.shape[1] > MOST_NEGATIVES * 2 // 3:
        block, half = points[rows], (rows.shape[1] + 1) // 2
        block = block - block.mean(1, keepdim=True)
        # The power method starts at the farthest point, so that the classes' order plays no part.
        along = block @ take_rows(block, block.square().sum(-1).argmax(1, keepdim=True)).mT
        for _ in range(4):
            along = block @ torch.nn.functional.normalize(block.mT @ along, dim=1)
        rows = rows.gather(1, along.squeeze(-1).argsort())
        rows = torch.cat([rows[:, :half], rows[:, -half:]])
    return rows
