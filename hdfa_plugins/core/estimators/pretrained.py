"""The default engine."""

from typing import Any

import torch
from torch import Tensor

from hdfa_plugins._support.messages import some
from hdfa_plugins._support.storage import under
from hdfa_plugins.core.engine import UNLIKELY, Engine
from hdfa_plugins.core.estimator import Start
from hdfa_plugins.core.estimators.density import derive, student, with_unknown
from hdfa_plugins.core.estimators.flows import shipped_flows, shipped_weights
from hdfa_plugins.core.estimators.mixture import DERIVED, Mixture, derive_mixture
from hdfa_plugins.core.estimators.shapes import start
from hdfa_plugins.core.estimators.student import StudentT
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.core.settings import Constants, Settings
from hdfa_plugins.core.spaces import Raw

_MIXTURE = "mixture_"
# Offsets to the flows' states, for the plugin. A training network's wide features reward a class's
# own shape more than the flows expect. In narrow ones, a carried shape holds the map's errors too.
_WIDE = {"own_shape": 1.0, "cosine": -2.0, "task_sharpness": 0.3}
_CARRIED, _NARROW = -2.5, 128


class ShippedEngine(Engine, name="shipped"):
    """Its flows estimate the distributions from raw features' moments, and weigh the readout.

    It needs no meta-training. Given `meta_steps` all the same, it tunes the shipped flows, and
    trains the paper's six beside them.
    """

    space, density_type = Raw(), StudentT
    derived = (
        "downdate",
        "pull",
        "from_zero",
        "mean_norm2",
        "offset",
        *(_MIXTURE + name for name in DERIVED),
    )
    scores_unknown, temperatures = True, (1.0,)

    def __init__(self, dim: int, settings: Settings, constants: Constants) -> None:
        super().__init__(dim, settings, constants)
        self.shared = shipped_flows().requires_grad_(settings.flows)

    def _has_axis_flows(self) -> bool:
        return self.settings.flows and self.settings.meta_steps > 0

    def _start(self, moments: Moments) -> Start:
        return start(self.shared, moments, **self._switches)

    def density(self, moments: Moments, weights: Tensor, notes: Any) -> StudentT:
        narrow = min(1, _NARROW / moments.mean.shape[-1])
        offsets = {name: (1 - narrow) * value for name, value in _WIDE.items() if self.own_features}
        if self.carried:
            offsets["own_shape"] = offsets.get("own_shape", 0) + narrow * _CARRIED
        return student(self.shared, moments, notes, weights, offsets, **self._switches)

    def with_unknown(self, density: Any, weights: Tensor, notes: Any) -> StudentT:
        return with_unknown(self.shared, density, notes, weights, **self._switches)

    @property
    def _switches(self) -> dict[str, bool]:
        return {"on": self.settings.flows, "augmented": self.settings.augment}

    @classmethod
    def restore(cls, arrays: dict[str, Tensor]) -> StudentT:
        whole = {name: t for name, t in arrays.items() if not name.startswith(_MIXTURE)}
        if lacking := set(StudentT._fields) - {*whole, "mixture"}:
            raise TypeError(f"its density lacks {some(sorted(lacking))}")
        parts = under(_MIXTURE, arrays)
        return StudentT(**whole, mixture=Mixture(**parts) if parts else None)

    def derive(self, stored: dict[str, Tensor], moments: Moments) -> dict[str, Tensor]:
        found = derive(stored, moments.factor)[0]
        if (parts := under(_MIXTURE, stored)) and moments.parts:
            more = derive_mixture(parts, moments.parts, stored["mean"] / stored["whiten"])[0]
            found |= {_MIXTURE + name: t for name, t in more.items()}
        return found

    def renew(self) -> None:
        self.shared.load_state_dict(shipped_weights())

    def impartial_counts(self, counts: Tensor) -> Tensor:
        return torch.ones_like(counts)

    @staticmethod
    def shorten_tail(log_chances: Tensor) -> Tensor:
        """Below −UNLIKELY they fall only slowly, and keep their order."""
        return log_chances.clamp_min(-UNLIKELY) - (-UNLIKELY - log_chances).relu().log1p()
