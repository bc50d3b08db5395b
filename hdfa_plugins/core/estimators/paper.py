"""The paper's estimator: six neural ODEs, which are meta-trained on the user's base classes.

| ODE | Its state                                             | Starts from           |
|-----|-------------------------------------------------------|-----------------------|
| F1  | the log of the curvature                              | the setting           |
| F2  | a class's mean μ                                      | its moments           |
| F3  | log-gains of Σ's shared part, its own part, its floor | its shrunken moments  |
| F4  | a synthetic class's prototype, from its first parent  | half of the way       |
| F5  | its mean, likewise                                    | half of the way       |
| F6  | the log-shares of its parents' covariances            | a half each           |
"""

from collections.abc import Mapping
from contextlib import nullcontext
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import StoredModule, seeded
from hdfa_plugins.core.distributions import (
    ClassDistributions,
    ClassNormals,
    InnerLoopParameters,
    wrap,
)
from hdfa_plugins.core.estimators.base import Estimator, Pairs
from hdfa_plugins.core.estimators.wrapped_density import WrappedDensity
from hdfa_plugins.core.losses import LOSSES
from hdfa_plugins.core.odes import FeatureODE, on_feature_axes
from hdfa_plugins.core.settings import Settings, TaskConstants
from hdfa_plugins.core.statistics import Moments

_FLOOR = 0.02  # of every covariance, in mean eigenvalues of the shared one, which keeps it regular


class Gaussians(NamedTuple):
    """The flat Gaussians from which the six ODEs start.

    Σ = gain² (diag(shared) + own · the class's covariance in `moments` + floor · I)
    """

    moments: Moments  # with their means already in the ball
    shared: Tensor  # (..., C, d)
    own: Tensor  # (..., C, 1)
    floor: Tensor | float = 0.0
    gain: Tensor | float = 1.0  # (..., C, 1): the factor that took each mean into the ball


class Hyperparameters(StoredModule):
    """A few named positive numbers, which meta-training may tune by up to e⁴ from their start."""

    def __init__(self, starts: Mapping[str, float], learned: bool) -> None:
        super().__init__()
        self.names, self.start, self.log_gain = list(starts), nn.Module(), nn.Module()
        for name, value in starts.items():
            self.start.register_buffer(name, torch.tensor(float(value)))
            setattr(self.log_gain, name, nn.Parameter(torch.zeros(()), learned))

    def forward(self) -> SimpleNamespace:
        start = torch.stack([getattr(self.start, name) for name in self.names])
        log_gain = torch.stack([getattr(self.log_gain, name) for name in self.names])
        return SimpleNamespace(**dict(zip(self.names, start * bounded_exp(log_gain), strict=True)))


class PaperEstimator(Estimator, name="local"):
    """F1 to F3 refine each class's shrunken moments, and F4 to F6 place classes between them.

    Untrained, the ODEs give the plain statistical estimates.
    """

    def __init__(self, dim: int, settings: Settings, constants: TaskConstants) -> None:
        super().__init__(dim, settings, constants)
        self.hyperparameters = Hyperparameters(self.starting_values(), settings.calibrate)
        size, has_odes = (settings.flow_width, settings.flow_steps), self.has_feature_odes()
        with seeded(settings.seed) if has_odes else nullcontext():
            learns_curvature = has_odes and settings.learn_curvature
            self.curvature_ode = FeatureODE(1, dim + 1, *size) if learns_curvature else None
            self.mean_ode = FeatureODE(dim, dim + 1, *size) if has_odes else None
            self.covariance_ode = FeatureODE(3, dim + 1, *size) if has_odes else None
            synthesises = settings.augment and settings.pairs
            self.synthesiser = Synthesiser(dim, settings, has_odes) if synthesises else None

    def has_feature_odes(self) -> bool:
        return self.settings.flows

    def starting_values(self) -> dict[str, float]:
        """Of the hyperparameters. The plain numbers were chosen on held-out CIFAR-100 features."""
        settings, constants = self.settings, self.constants
        return {
            "curvature": -settings.curvature,
            "own_odds": 9.0,  # of a large class's own covariance against the shared one
            "prior_count": 40.0,  # the samples at which a class earns half of that share
            "strength": 1.0,  # the multiple of the covariance that is augmented: ISDA's λ
            "scale": settings.scale * LOSSES[settings.loss].steepness,
            "step_size": settings.step_size,
            "damping": constants.damping,
            "start_gain": min(1.0, constants.first_scale / settings.scale),
            "readout_scale": settings.scale,
            # `WrappedDensity.of` explains the others.
            "evidence": constants.evidence,
            "readout_odds": 0.4,
            "ridge": constants.ridge,
            "log_det_weight": constants.log_det_weight,
        }

    def forward(self, moments: Moments, pairs: Pairs | None = None) -> ClassDistributions:
        values = self.hyperparameters()
        distributions = self.refine(shrunken(moments, values), values, pairs)
        if self.settings.readout == "distance":
            return distributions
        density = WrappedDensity.of(distributions.real, moments, values, self.constants.allowance)
        return distributions._replace(density=density)

    def refine(
        self, start: Gaussians, values: SimpleNamespace, pairs: Pairs | None
    ) -> ClassDistributions:
        """Wrap the Gaussians onto the ball, and solve whichever of the six ODEs there are."""
        moments, context = start.moments, None
        zero, basis = torch.zeros_like(moments.count), moments.basis
        if self.mean_ode:
            context = torch.cat([on_feature_axes(moments.mean, basis), moments.count.rsqrt()], -1)
        kappa = self._curvature(values.curvature, zero[..., :1, :], context).sqrt()

        gains = (values.strength * start.gain**2).expand(*zero.shape[:-1], 3)
        if self.covariance_ode:
            gains = gains * bounded_exp(self.covariance_ode(zero.expand_as(gains), context))
        shared_gain, own_gain, floor_gain = gains.chunk(3, -1)
        own = own_gain * start.own + 1e-12
        diagonal = shared_gain * start.shared + own * moments.residual + floor_gain * start.floor
        mean = moments.mean.clone()  # It may be an inference tensor, which the inner loop refuses.
        real = wrap(mean, diagonal, moments.factor * own.sqrt()[..., None], kappa)
        if self.mean_ode and context is not None:
            real = real._replace(mean=self.mean_ode.move(real.mean, context, basis))

        synthetic, penalty = None, zero[..., 0, 0]
        if self.synthesiser is not None and moments.mean.shape[-2] > 1:
            synthetic, penalty = self.synthesiser(real, basis, pairs)
        inner_loop = InnerLoopParameters(*(vars(values)[n] for n in InnerLoopParameters._fields))
        found = real, synthetic, kappa, penalty, moments.spectrum, start.gain, inner_loop
        return ClassDistributions(*found, in_ball=self.in_ball)

    def _curvature(self, start: Tensor, zero: Tensor, context: Tensor | None) -> Tensor:
        """|c|, which F1 keeps within e² of its hyperparameter, and at most 10."""
        if not self.settings.learn_curvature:
            return zero - self.settings.curvature
        if self.curvature_ode:
            start = start * bounded_exp(self.curvature_ode(zero, context), 2.0)
        return start.clamp_max(10).expand_as(zero)


def shrunken(moments: Moments, values: SimpleNamespace) -> Gaussians:
    """Each class's covariance, shrunk toward the shared one the more, the fewer samples it has.

    Friedman, "Regularized Discriminant Analysis", 1989.
    """
    dof = moments.count - 1
    own = values.own_odds / (1 + values.own_odds) * dof / (dof + values.prior_count)
    floor = _FLOOR * moments.spectrum.mean(-1, keepdim=True)
    return Gaussians(moments, (1 - own) * moments.spectrum, own, floor)


class Synthesiser(StoredModule):
    """F4, F5 and F6: a class that is its first parent plus a learned offset toward its second."""

    def __init__(self, dim: int, settings: Settings, has_odes: bool) -> None:
        super().__init__()
        self.settings, size = settings, (settings.flow_width, settings.flow_steps)
        self.prototype_ode = FeatureODE(dim, dim, *size) if has_odes else None
        self.mean_ode = FeatureODE(dim, dim, *size) if has_odes else None
        self.covariance_ode = FeatureODE(2, dim, *size) if has_odes else None

    def forward(
        self, real: ClassNormals, basis: Tensor | None, pairs: Pairs | None = None
    ) -> tuple[ClassNormals, Tensor]:
        """The synthetic classes, and their hierarchy penalty (...)."""
        # Each parent gives half the rank, so that synthetic classes cost what real ones do.
        halved = real.with_rank(real.factor.shape[-2] // 2)
        pairs = pairs or nearest_pairs(real.prototype, self.settings.pairs)
        first, second = (_in_each_episode(halved, rows) for rows in pairs)
        prototype_offset = (second.prototype - first.prototype) / 2
        mean_offset = (second.mean - first.mean) / 2
        log_shares = torch.zeros_like(mean_offset[..., :1]).expand(*mean_offset.shape[:-1], 2)
        if self.prototype_ode and self.mean_ode and self.covariance_ode:
            context = on_feature_axes(first.prototype + prototype_offset, basis)
            prototype_offset = self.prototype_ode.move(prototype_offset, context, basis)
            mean_offset = self.mean_ode.move(mean_offset, context, basis)
            log_shares = self.covariance_ode(log_shares, context)
        # Σ = (Σ_i + Σ_j)/2 at the start. Averaging the factors instead would halve the variance.
        first_share, second_share = (bounded_exp(log_shares) / 2).chunk(2, -1)
        first_factor = first.factor * first_share.sqrt()[..., None]
        second_factor = second.factor * second_share.sqrt()[..., None]
        synthetic = ClassNormals(
            first.prototype + prototype_offset,
            first.mean + mean_offset,
            first_share * first.diagonal + second_share * second.diagonal,
            torch.cat([first_factor, second_factor], -2),
        )
        prototypes = synthetic.prototype, first.prototype, second.prototype
        return synthetic, hierarchy_penalty(*prototypes, self.settings)


def nearest_pairs(prototype: Tensor, most: int) -> Pairs:
    """Rows i < j, each (..., P), of the pairs whose prototypes have the greatest cosines."""
    count = prototype.shape[-2]
    first, second = torch.triu_indices(count, count, 1, device=prototype.device)
    direction = nn.functional.normalize(prototype.detach(), dim=-1)
    chosen = (direction @ direction.mT)[..., first, second].topk(min(most, len(first))).indices
    return first[chosen], second[chosen]


def hierarchy_penalty(
    synthetic: Tensor, first: Tensor, second: Tensor, settings: Settings
) -> Tensor:
    """R = 2 r_k − r_i − r_j + h max(0, γ(r_i + r_j) − r_k), from tangent prototypes (..., P, d).

    r is the distance from the origin. R draws a synthetic class there; only h > 2 stops it short.
    """
    r_k, r_i, r_j = (2 * p.norm(dim=-1) for p in (synthetic, first, second))
    hinge = (settings.hierarchy_margin * (r_i + r_j) - r_k).relu()
    return (2 * r_k - r_i - r_j + settings.hierarchy_hinge * hinge).mean(-1)


def bounded_exp(log_gain: Tensor, limit: float = 4.0) -> Tensor:
    """A gain that is exp near 1, and that no training can push beyond e^±limit."""
    return (limit * torch.tanh(log_gain / limit)).exp()


def _in_each_episode(classes: ClassNormals, rows: Tensor) -> ClassNormals:
    """Each episode's classes at its `rows` (..., P)."""
    batch, count = rows.shape[:-1], classes.prototype.shape[-2]
    offset = torch.arange(batch.numel(), device=rows.device).view(*batch, 1) * count
    flat = ClassNormals(*(field.flatten(0, len(batch)) for field in classes))
    chosen = flat.select((rows + offset).flatten())
    return ClassNormals(*(field.unflatten(0, rows.shape) for field in chosen))
