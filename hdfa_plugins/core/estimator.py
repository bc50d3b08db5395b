"""Statistics in, distributions out, and weights fitted to them."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._migrations.tensors import name_knobs_hook
from hdfa_plugins._support.cuda_graphs import replayed
from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.core.blocks import in_blocks
from hdfa_plugins.core.distributions import Classes, wrap
from hdfa_plugins.core.flows import Flow, bounded_exp, flow_vector, to_fixed_axes
from hdfa_plugins.core.inner_loop import by_autograd, descend_plainly, fit_weights, on_sphere
from hdfa_plugins.core.knobs import TunedKnobs
from hdfa_plugins.core.losses import LOSSES, Objective, augmentation_loss
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.core.settings import Constants, Settings
from hdfa_plugins.core.synthesis import Pairs, Synthesiser
from hdfa_plugins.geometry.numerics import square_sum

_FLOOR = 0.02  # of every covariance, in mean eigenvalues of the shared one
_CLOSE_RIVALS = 8  # However many classes there are, about this many pull at one weight.


class Estimate(NamedTuple):
    kappa: Tensor  # (..., 1, 1)
    real: Classes
    synthetic: Classes | None
    penalty: Tensor  # (...): the hierarchy regulariser
    spectrum: Tensor  # the shared covariance's variances, in the ball
    gain: Tensor | float  # (..., C, 1): a class's features in the ball, against its moments'
    notes: Any  # for the engine's density
    knobs: dict[str, Tensor]

    def all_classes(self) -> Classes:
        return self.real if self.synthetic is None else self.real.join(self.synthetic)


class Start(NamedTuple):
    """Where an engine starts the classes' distributions."""

    moments: Moments  # with their means in the ball
    gain: Tensor | float = 1.0  # that took each there, and is yet to scale its covariance
    shares: tuple[Tensor | float, ...] = (1.0, 1.0, 1.0)  # on its shared part, own part and floor
    notes: Any = None


class Estimator(nn.Module):
    """The six flows and the inner loop: from moments to distributions, and from those to weights.

    The flows work on the feature axes, so they must be meta-trained on each data set. Untrained,
    they give the plain statistical estimates.
    """

    def __init__(self, dim: int, settings: Settings, constants: Constants) -> None:
        super().__init__()
        self.settings, self.constants = settings, constants
        self.knobs = TunedKnobs(self._starting_knobs(), settings.calibrate)
        self.register_load_state_dict_pre_hook(name_knobs_hook)
        size, flows = (settings.flow_width, settings.flow_steps), self._has_axis_flows()
        with seeded(settings.seed) if flows else nullcontext():
            bend = flows and settings.learn_curvature
            self.curvature_flow = Flow(1, dim + 1, *size) if bend else None
            self.mean_flow = Flow(dim, dim + 1, *size) if flows else None
            self.covariance_flow = Flow(3, dim + 1, *size) if flows else None
            synthesise = settings.augment and settings.pairs
            self.synthesiser = Synthesiser(dim, settings, flows) if synthesise else None

    def repeatable(self, device: torch.device) -> AbstractContextManager[object]:
        """Seeds the sampled loss. Nothing else here draws, so no generator is touched for it."""
        draws = self.settings.augment and self.settings.loss == "sampled"
        return seeded(self.settings.seed, device) if draws else nullcontext()

    def _starting_knobs(self) -> dict[str, float]:
        settings, constants = self.settings, self.constants
        return {
            "curvature": -settings.curvature,
            "own_odds": 9.0,  # of a large class's own covariance against the shared one
            "prior_count": 40.0,  # the samples at which a class earns half of that share
            "strength": 1.0,  # of the covariance that is augmented
            "scale": settings.scale * LOSSES[settings.loss].steepness,  # in the inner loop
            "step_size": settings.step_size,
            "damping": constants.damping,
            "start_gain": min(1.0, constants.first_scale / settings.scale),
            "readout_scale": settings.scale,
        }

    def _has_axis_flows(self) -> bool:
        return self.settings.flows

    def estimate(self, moments: Moments, pairs: Pairs | None = None) -> Estimate:
        """F1 to F3 refine each class's shrunken moments; F4 to F6 place classes between them.

        Those go between the `pairs`, or else between the most alike classes.
        """
        knobs, basis = self.knobs(), moments.basis
        moments, gain, shares, notes = self._start(moments)
        zero, context = torch.zeros_like(moments.count), None
        if self.mean_flow:
            context = torch.cat([to_fixed_axes(moments.mean, basis), moments.count.rsqrt()], -1)
        kappa = self._curvature(knobs.curvature, zero[..., :1, :], context).sqrt()

        # F3's state is L through three log-gains: of its shared part, its own part and its floor.
        gains = (knobs.strength * gain**2).expand(*zero.shape[:-1], 3)
        if self.covariance_flow:
            gains = gains * bounded_exp(self.covariance_flow(zero.expand_as(gains), context))
        freedom = moments.count - 1
        share = knobs.own_odds / (1 + knobs.own_odds) * freedom / (freedom + knobs.prior_count)
        shared_gain, own_gain, floor_gain = map(torch.mul, gains.chunk(3, -1), shares)
        own_gain = own_gain * share + 1e-12
        diagonal = shared_gain * (1 - share) * moments.spectrum + own_gain * moments.residual
        diagonal = diagonal + floor_gain * (_FLOOR * moments.spectrum.mean(-1, keepdim=True))
        mean = moments.mean.clone()  # It may be an inference tensor, which the inner loop refuses.
        real = wrap(mean, diagonal, moments.factor * own_gain.sqrt()[..., None], kappa)
        if self.mean_flow and context is not None:
            real = real._replace(mean=flow_vector(self.mean_flow, real.mean, context, basis))

        synthetic, penalty = None, zero[..., 0, 0]
        if self.synthesiser is not None and moments.mean.shape[-2] > 1:
            synthetic, penalty = self.synthesiser(real, basis, pairs)
        found = kappa, real, synthetic, penalty, moments.spectrum, gain, notes or real
        return Estimate(*found, vars(knobs))

    def _start(self, moments: Moments) -> Start:
        return Start(moments)

    def _curvature(self, start: Tensor, zero: Tensor, context: Tensor | None) -> Tensor:
        """|c|, which stays within e^±4 of the setting and at most 10."""
        if not self.settings.learn_curvature:
            return zero - self.settings.curvature
        if self.curvature_flow:
            start = start * bounded_exp(self.curvature_flow(zero, context), 2.0)
        return start.clamp_max(10).expand_as(zero)

    def objective(self, classes: Classes, kappa: Tensor, scale: Tensor | float) -> Objective:
        s = self.settings
        options = {"kappa": kappa, "scale": scale, "rivals": s.rivals, "draws": s.draws}
        return in_blocks(partial(augmentation_loss, s.loss, **options), classes)  # type: ignore[arg-type]

    def fit(self, estimate: Estimate, trace: list[Tensor] | None = None) -> Tensor:
        """Weights (..., C + P, d) that start at the class means and descend the loss.

        `trace` receives the mean loss at the start and after each step.
        """
        weights = self.starting_weights(estimate)
        if not self.settings.augment:
            return weights
        descend, inputs = partial(self._descend, trace=trace), estimate._replace(notes=None)
        with full_precision(weights.device):
            if self.replays and trace is None:
                return replayed((type(self), self.settings), descend, inputs, weights)
            return descend(inputs, weights)

    @property
    def replays(self) -> bool:
        """Whether to use CUDA graphs. Their backward pass computes again, so nothing may draw."""
        return self.settings.cuda_graph and self.settings.loss != "sampled"

    def _descend(self, estimate: Estimate, weights: Tensor, trace: list[Tensor] | None) -> Tensor:
        """It reads nothing but its arguments and the settings, so that a graph can replay it."""
        s, classes, kappa = self.settings, estimate.all_classes(), estimate.kappa
        scale, step_size, damping = (estimate.knobs[k] for k in ("scale", "step_size", "damping"))
        # The written-out gradient has no value to trace, and leaves out no rival.
        plain = trace is None and weights.shape[-2] <= 3 * s.rivals
        gradient = LOSSES[s.loss].written_out(classes, kappa, scale) if plain else None
        gradient = gradient or by_autograd(self.objective(classes, kappa, scale), kappa, trace)
        spectrum, steps = estimate.spectrum, s.inner_steps
        if s.descent == "plain":
            rate = step_size / _stiffness(spectrum, estimate.real, scale)
            weights = descend_plainly(gradient, weights, kappa, steps, rate)
        else:
            preconditioner = (spectrum / spectrum.mean(-1, keepdim=True) + damping).reciprocal()
            weights = fit_weights(
                gradient, weights, kappa, steps, step_size / scale, preconditioner
            )
        if trace is not None:
            gradient(weights)  # for the loss after the last step
        return weights

    def starting_weights(self, estimate: Estimate) -> Tensor:
        kinds = [own for own in (estimate.real, estimate.synthetic) if own is not None]
        means = torch.cat([own.prototype + own.mean for own in kinds], -2)
        if self.settings.descent == "plain":
            return on_sphere(means)
        norms = means.norm(dim=-1, keepdim=True).clamp_min(1e-6)
        typical = norms[..., : estimate.real.mean.shape[-2], :].mean(-2, keepdim=True)
        return means * (estimate.knobs["start_gain"] * typical / norms)


def _stiffness(spectrum: Tensor, real: Classes, scale: Tensor) -> Tensor:
    """About the loss's greatest second derivative, so that one step size serves any features."""
    between = square_sum(real.prototype).mean(-2, keepdim=True)
    between = between / min(real.prototype.shape[-2], _CLOSE_RIVALS)
    return (scale * (1 + scale * (spectrum.amax(-1, keepdim=True) + between))).detach()
