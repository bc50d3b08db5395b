"""The paper's engine: distances to the weights, and if asked the wrapped normals' densities."""

from typing import Any

from torch import Tensor

from hdfa_plugins.core.engine import Engine
from hdfa_plugins.core.estimators.gaussians import Gaussians
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.core.spaces import InBall

# On held-out data, an allowance in 1 / n was too much for one sample and too little for 20.
_EXTRA_COUNT = 3


class PaperEngine(Engine, name="local"):
    space, density_type = InBall(), Gaussians

    def _starting_knobs(self) -> dict[str, float]:
        return super()._starting_knobs() | {
            "evidence": self.constants.evidence,
            "readout_odds": 0.4,  # of the augmented covariance against the shared one
            "ridge": self.constants.ridge,
            "log_det_weight": self.constants.log_det_weight,
        }

    def density(self, moments: Moments, weights: Tensor, notes: Any) -> Gaussians | None:
        """Each class's covariance is shrunk further toward the shared one.

        A mean of n samples is off by enough to add about dimensions / n to each squared
        Mahalanobis distance. Without an allowance for that, few samples would lose to many.
        """
        if self.settings.readout == "distance":
            return None
        knobs, spectrum = self.knobs(), moments.spectrum
        share = knobs.readout_odds / (1 + knobs.readout_odds)
        ridge = knobs.ridge * spectrum.mean(-1, keepdim=True)
        shared, share = (1 - share) * spectrum + ridge, share / knobs.strength
        smooth = notes._replace(
            diagonal=share * notes.diagonal + shared, factor=share.sqrt() * notes.factor
        )
        density = Gaussians.of(smooth, knobs.evidence)
        dimensions = (spectrum / (spectrum + ridge)).sum(-1, keepdim=True)
        allowance = self.constants.allowance * dimensions / (moments.count + _EXTRA_COUNT)
        return density._replace(log_det=knobs.log_det_weight * density.log_det - allowance)
