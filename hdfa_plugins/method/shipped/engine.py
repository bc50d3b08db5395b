"""The default engine."""

import torch
from torch import Tensor

from hdfa_plugins.method.ball.estimator import Estimate
from hdfa_plugins.method.engine import UNLIKELY, Engine
from hdfa_plugins.method.presets import Constants
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.method.shipped.density import derive, student
from hdfa_plugins.method.shipped.flows import shipped_flows
from hdfa_plugins.method.shipped.layout import Spread
from hdfa_plugins.method.shipped.student import StudentT
from hdfa_plugins.method.statistics.embedding import bound_gain
from hdfa_plugins.method.statistics.moments import Moments
from hdfa_plugins.method.statistics.spaces import Raw


class ShippedEngine(Engine, name="shipped"):
    """It reads the moments of raw features, and its flows make a Student-t of each class.

    It needs no meta-training. Given `meta_steps` all the same, it tunes the shipped flows, and
    trains the paper's six beside them.
    """

    space, density_type = Raw(), StudentT
    derived = ("downdate", "pull", "from_zero", "mean_norm2", "offset")
    scores_unknown, temperatures = True, (1.0,)

    def __init__(self, dim: int, settings: Settings, constants: Constants) -> None:
        super().__init__(dim, settings, constants)
        self.shared = shipped_flows().requires_grad_(settings.flows)

    def _has_axis_flows(self) -> bool:
        return self.settings.flows and self.settings.meta_steps > 0

    def _in_ball(self, moments: Moments) -> tuple[Moments, Tensor]:
        """Bounding scales a class's samples about as it does one of their typical norm."""
        within = Spread.of(moments).within
        gain = bound_gain(moments.mean.square().sum(-1, True) + within.sum(-1, True), 1.0)
        return moments._replace(mean=moments.mean * gain, spectrum=within), gain**2

    def density(
        self, moments: Moments, weights: Tensor, estimate: Estimate | None = None
    ) -> StudentT:
        settings = self.settings
        return student(self.shared, moments, weights, on=settings.flows, augmented=settings.augment)

    def derive(self, stored: dict[str, Tensor], moments: Moments) -> dict[str, Tensor]:
        return derive(stored, moments.factor)[0]

    def impartial_counts(self, counts: Tensor) -> Tensor:
        return torch.ones_like(counts)

    @staticmethod
    def shorten_tail(log_chances: Tensor) -> Tensor:
        """Below −UNLIKELY they fall only slowly, and keep their order."""
        return log_chances.clamp_min(-UNLIKELY) - (-UNLIKELY - log_chances).relu().log1p()
