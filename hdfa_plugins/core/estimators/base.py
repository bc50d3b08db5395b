"""What every estimator is."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from hdfa_plugins._support.messages import Table
from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.core.distributions import ClassDistributions
from hdfa_plugins.core.settings import CHOICES, Settings, TaskConstants
from hdfa_plugins.core.statistics import Moments

ESTIMATORS = Table[type["Estimator"]]("estimator", {})
Pairs = tuple[Tensor, Tensor]  # the rows (..., P) of each synthetic class's two parents


class Estimator(StoredModule, ABC):
    """`class Mine(Estimator, name="mine")` makes `Settings(estimator="mine")` choose it."""

    # Whether it reads the statistics of bounded tangent vectors, as the paper does, or those of the
    # features themselves, which also know their lengths.
    in_ball: ClassVar[bool] = True

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            ESTIMATORS[name], CHOICES["estimator"][name] = cls, None

    @abstractmethod
    def __init__(self, dim: int, settings: Settings, constants: TaskConstants) -> None:
        super().__init__()
        self.dim, self.settings, self.constants = dim, settings, constants

    @abstractmethod
    def forward(self, moments: Moments, pairs: Pairs | None = None) -> ClassDistributions:
        """Any synthetic classes go between the `pairs`, or else between similar classes."""
