"""The one path of the method: statistics in, distributions out, and a classifier fitted to them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins.core.distributions import Classes, wrap
from hdfa_plugins.core.fitting import fit_weights
from hdfa_plugins.core.flows import Flow, bounded_exp, flow_vector, to_fixed_axes
from hdfa_plugins.core.losses import Objective, augmentation_loss
from hdfa_plugins.core.modules import seeded
from hdfa_plugins.core.readout import Density, Readout
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.core.synthesis import Synthesiser


class Estimate(NamedTuple):
    kappa: Tensor  # (..., 1, 1)
    real: Classes
    synthetic: Classes | None
    penalty: Tensor  # (...): the hierarchy regulariser

    def all_classes(self) -> Classes:
        return self.real if self.synthetic is None else self.real.join(self.synthetic)


class Knobs(NamedTuple):
    """The positive numbers that meta-training tunes, as multiples of their starting values."""

    curvature: Tensor  # |c|
    own_odds: Tensor  # of a class's own covariance against the shared one, with many samples
    prior_count: Tensor  # the samples at which a class's own covariance earns half of that share
    strength: Tensor  # of the covariance that is augmented
    scale: Tensor  # of the logits in the inner loop
    step_size: Tensor
    damping: Tensor  # of the preconditioner, in mean eigenvalues
    start_gain: Tensor  # the length of the starting weights, against the class means'
    readout_scale: Tensor
    evidence: Tensor  # the weight of the log-likelihood in the logit
    readout_odds: Tensor  # of the augmented covariance against the shared one, in the density
    ridge: Tensor  # of the density, in mean eigenvalues
    log_det_weight: Tensor


def _starting_knobs(settings: Settings) -> dict[str, float]:
    return {
        "curvature": -settings.curvature,
        "own_odds": 9.0,
        "prior_count": 40.0,
        "strength": 1.0,
        "scale": settings.scale,
        "step_size": settings.step_size,
        "damping": 1.0 if settings.whiten else 0.3,
        "start_gain": 1.0 if settings.whiten else min(1.0, 10 / settings.scale),
        "readout_scale": settings.scale,
        "evidence": 0.04 if settings.whiten else 0.15,
        "readout_odds": 0.4,
        "ridge": 4.0 if settings.whiten else 0.2,
        "log_det_weight": 0.5,
    }


class Estimator(nn.Module):
    """The six flows and the inner loop. Untrained, it gives the plain statistical estimates."""

    starting_knobs: Tensor

    def __init__(self, dim: int, settings: Settings, **knobs: float) -> None:
        """`knobs` replace starting values."""
        super().__init__()
        self.settings = settings
        start = _starting_knobs(settings) | knobs
        self.register_buffer(
            "starting_knobs", torch.tensor([start[name] for name in Knobs._fields])
        )
        self.log_knobs = nn.Parameter(torch.zeros(len(start)), requires_grad=settings.calibrate)
        size, flows = (settings.flow_width, settings.flow_steps), settings.flows
        with seeded(settings.seed):
            bend = flows and settings.learn_curvature
            self.curvature_flow = Flow(1, dim + 1, *size) if bend else None
            self.mean_flow = Flow(dim, dim + 1, *size) if flows else None
            self.covariance_flow = Flow(3, dim + 1, *size) if flows else None
            synthesise = settings.augment and settings.pairs
            self.synthesiser = Synthesiser(dim, settings) if synthesise else None

    def knobs(self) -> Knobs:
        return Knobs(*(self.starting_knobs * bounded_exp(self.log_knobs)).unbind())

    def forward(
        self, moments: Moments, trace: list[Tensor] | None = None
    ) -> tuple[Readout, Estimate]:
        estimate = self.estimate(moments)
        return self.readout(moments, estimate, self.fit(moments, estimate, trace)), estimate

    def estimate(self, moments: Moments) -> Estimate:
        """F1 to F3 refine each class's shrunken moments; F4 to F6 place classes between them."""
        knobs, basis = self.knobs(), moments.basis
        context = torch.cat([to_fixed_axes(moments.mean, basis), moments.count.rsqrt()], -1)
        zero = torch.zeros_like(moments.count)
        kappa = self._curvature(knobs, zero[..., :1, :], context).sqrt()

        # F3's state is L through three log-gains: of its shared part, its own part and its floor.
        log_gains = zero.expand(*zero.shape[:-1], 3)
        if self.covariance_flow:
            log_gains = self.covariance_flow(log_gains, context)
        gains = knobs.strength * bounded_exp(log_gains)
        freedom = moments.count - 1
        share = knobs.own_odds / (1 + knobs.own_odds) * freedom / (freedom + knobs.prior_count)
        shared_gain, own_gain, floor_gain = gains.chunk(3, -1)
        own_gain = own_gain * share + 1e-12
        diagonal = shared_gain * (1 - share) * moments.spectrum + own_gain * moments.residual
        diagonal = diagonal + floor_gain * (0.02 * moments.spectrum.mean())
        real = wrap(moments.mean, diagonal, moments.factor * own_gain.sqrt()[..., None], kappa)
        if self.mean_flow:
            real = real._replace(mean=flow_vector(self.mean_flow, real.mean, context, basis))

        if self.synthesiser is None or moments.mean.shape[-2] < 2:
            return Estimate(kappa, real, None, zero[..., 0, 0])
        return Estimate(kappa, real, *self.synthesiser(real, basis))

    def _curvature(self, knobs: Knobs, log_gain: Tensor, context: Tensor) -> Tensor:
        """|c|, which stays within e^±4 of the setting and at most 10."""
        if not self.settings.learn_curvature:
            return log_gain - self.settings.curvature
        if self.curvature_flow:
            log_gain = self.curvature_flow(log_gain, context)
        return (knobs.curvature * bounded_exp(log_gain, 2.0)).clamp_max(10)

    def objective(self, classes: Classes, kappa: Tensor, scale: Tensor | float) -> Objective:
        s = self.settings
        return augmentation_loss(s.loss, classes, kappa, scale, rivals=s.rivals, draws=s.draws)

    def fit(
        self, moments: Moments, estimate: Estimate, trace: list[Tensor] | None = None
    ) -> Tensor:
        """Weights (..., C + P, d) that start at the class means and descend the loss."""
        knobs, classes = self.knobs(), estimate.all_classes()
        weights = self.starting_weights(moments, estimate, classes)
        if not self.settings.augment:
            return weights
        relative = moments.spectrum / moments.spectrum.mean()
        return fit_weights(
            self.objective(classes, estimate.kappa, knobs.scale),
            weights,
            estimate.kappa,
            self.settings.inner_steps,
            knobs.step_size / knobs.scale,
            1 / (relative + knobs.damping),
            trace,
        )

    def starting_weights(self, moments: Moments, estimate: Estimate, classes: Classes) -> Tensor:
        means = classes.prototype + classes.mean
        norms = means.norm(dim=-1, keepdim=True).clamp_min(1e-6)
        typical = norms[..., : moments.mean.shape[-2], :].mean(-2, keepdim=True)
        return means * (self.knobs().start_gain * typical / norms)

    def readout(self, moments: Moments, estimate: Estimate, weights: Tensor) -> Readout:
        knobs, real, density = self.knobs(), estimate.real, None
        if self.settings.readout == "likelihood":
            share = knobs.readout_odds / (1 + knobs.readout_odds)
            shared = (1 - share) * moments.spectrum + knobs.ridge * moments.spectrum.mean()
            share = share / knobs.strength
            smooth = real._replace(
                diagonal=share * real.diagonal + shared, factor=share.sqrt() * real.factor
            )
            density = Density.of(smooth)
            density = density._replace(log_det=knobs.log_det_weight * density.log_det)
        count = real.mean.shape[-2]
        return Readout(weights, count, estimate.kappa, knobs.readout_scale, knobs.evidence, density)
