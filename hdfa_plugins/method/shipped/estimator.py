"""The default estimator, and the table of both."""

from torch import Tensor

from hdfa_plugins._support.table import Table
from hdfa_plugins.method.embedding import bound_gain
from hdfa_plugins.method.estimator import Estimate, Estimator
from hdfa_plugins.method.moments import Moments
from hdfa_plugins.method.presets import Constants
from hdfa_plugins.method.readout import READOUTS, Readout
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.method.shipped.cues import Task
from hdfa_plugins.method.shipped.estimation import estimate_classes
from hdfa_plugins.method.shipped.flows import shipped_flows
from hdfa_plugins.method.shipped.student import StudentT


class ShippedEstimator(Estimator):
    """The same inner loop, on the moments of raw features, and read out by the shipped flows.

    It needs no meta-training. Given `meta_steps` all the same, it tunes the shipped flows, and
    trains the paper's six beside them.
    """

    bounded = False

    def __init__(self, dim: int, settings: Settings, constants: Constants) -> None:
        super().__init__(dim, settings, constants)
        self.shared = shipped_flows().requires_grad_(settings.flows)

    def _has_axis_flows(self) -> bool:
        return self.settings.flows and self.settings.meta_steps > 0

    def _in_ball(self, moments: Moments) -> tuple[Moments, Tensor]:
        """Bounding scales a class's samples about as it does one of their typical norm."""
        within = Task.of(moments).within
        gain = bound_gain(moments.mean.square().sum(-1, True) + within.sum(-1, True), 1.0)
        return moments._replace(mean=moments.mean * gain, spectrum=within), gain**2

    def readout(self, moments: Moments, estimate: Estimate, weights: Tensor) -> Readout:
        knobs, count = self.knobs(), moments.mean.shape[-2]
        by_density = READOUTS[self.settings.readout].reads_density
        student = self.classes(moments, weights[..., :count, :]) if by_density else None
        scale, evidence = knobs.readout_scale, knobs.evidence
        return Readout(weights, count, estimate.kappa, scale, evidence, None, student, None, False)

    def classes(self, moments: Moments, weights: Tensor) -> StudentT:
        settings = self.settings
        return estimate_classes(
            self.shared, moments, weights, on=settings.flows, augmented=settings.augment
        )


ESTIMATORS = Table[type[Estimator]]("estimator", {"shipped": ShippedEstimator, "local": Estimator})


def make_estimator(dim: int, settings: Settings, constants: Constants) -> Estimator:
    return ESTIMATORS[settings.estimator](dim, settings, constants)
