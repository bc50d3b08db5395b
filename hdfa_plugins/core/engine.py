"""The one interface behind which the ways to estimate and read out classes stand."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from hdfa_plugins._support.messages import Table
from hdfa_plugins._support.modules import outside_inference
from hdfa_plugins.core.estimator import Estimate, Estimator
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.core.readout import Density, Readout
from hdfa_plugins.core.settings import CHOICES
from hdfa_plugins.core.spaces import Space

ENGINES = Table[type["Engine"]]("estimator", {})
UNLIKELY = 16.0  # A log-probability below minus this counts for nothing.
_LEAST_LOG_CHANCE = -500.0


class Engine(Estimator, ABC):
    """`class Mine(Engine, name="mine")` makes `Settings(estimator="mine")` choose it."""

    name: ClassVar[str]
    space: ClassVar[Space]  # in which it reads the classes' statistics
    density_type: ClassVar[Any]  # of what `density` gives
    derived: ClassVar[tuple[str, ...]] = ()  # its fields that a file leaves to `derive`
    scores_unknown: ClassVar[bool] = False  # Otherwise the default engine does that for it.
    # Meta-training validates its logits at the best of these factors.
    temperatures: ClassVar[Sequence[float]] = tuple(10 ** (k / 20) for k in range(-20, 41))
    # What the plugin knows of the statistics: that their network trains on the classes, and that
    # they have been carried from an earlier one.
    own_features = carried = False

    def __init_subclass__(cls, name: str) -> None:
        cls.name, ENGINES[name] = name, cls
        CHOICES["estimator"][name] = None

    @abstractmethod
    def density(self, moments: Moments, weights: Tensor, notes: Any) -> Density | None:
        """Of the real classes, whose weights are (..., C, d). `notes` are their estimate's."""

    def with_unknown(self, density: Any, weights: Tensor, notes: Any) -> Any:
        """The density with what only its unknown score needs, which logits need not wait for."""
        return density

    @classmethod
    def restore(cls, arrays: dict[str, Tensor]) -> Any:
        """The density whose `arrays_of` these are."""
        return cls.density_type(**arrays)

    def renew(self) -> None:
        """Take this release's weights, if it ships with any, in place of a file's."""

    def derive(self, stored: dict[str, Tensor], moments: Moments) -> dict[str, Tensor]:
        """The `derived` fields from the others, by linear algebra that no release may change."""
        return {}

    @outside_inference()
    def forward(
        self, moments: Moments, trace: list[Tensor] | None = None
    ) -> tuple[Readout, Estimate]:
        estimate, count, density = self.estimate(moments), moments.mean.shape[-2], None
        weights, scale = self.fit(estimate, trace), estimate.knobs["readout_scale"]
        if self.settings.readout == "likelihood":
            density = self.density(moments, weights[..., :count, :], estimate.notes)
        readout = Readout(weights, count, estimate.kappa, scale, density, None, self.space)
        return readout, estimate

    def impartial_counts(self, counts: Tensor) -> Tensor:
        """The counts to give it where the caller balances small classes against large ones."""
        return counts

    @staticmethod
    def shorten_tail(log_chances: Tensor) -> Tensor:
        """Keep log-probabilities within what any loss can take."""
        return log_chances.clamp_min(_LEAST_LOG_CHANCE)
