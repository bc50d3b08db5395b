"""The few named numbers that meta-training on a user's data tunes beside the flows."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins.method.ball.flows import bounded_exp
from hdfa_plugins.method.presets import Constants
from hdfa_plugins.method.settings import Settings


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


class TunedKnobs(nn.Module):
    """Calling it gives each knob's `start` times a bounded function of its `log_gain`."""

    def __init__(self, settings: Settings, constants: Constants) -> None:
        super().__init__()
        values = constants._asdict() | {
            "curvature": -settings.curvature,
            # The derivation of the paper's loss drops a factor 2 from the logits' slope.
            "scale": settings.scale * (2 if settings.loss == "paper" else 1),
            "step_size": settings.step_size,
            "start_gain": min(1.0, constants.first_scale / settings.scale),
            "readout_scale": settings.scale,
        }
        self.start, self.log_gain = nn.Module(), nn.Module()
        for name in Knobs._fields:
            self.start.register_buffer(name, torch.tensor(float(values[name])))
            setattr(self.log_gain, name, nn.Parameter(torch.zeros(()), settings.calibrate))

    def forward(self) -> Knobs:
        start, log_gain = (
            torch.stack([getattr(part, name) for name in Knobs._fields])
            for part in (self.start, self.log_gain)
        )
        return Knobs(*(start * bounded_exp(log_gain)).unbind())
