"""Hyperbolic Dual Feature Augmentation.

The adapters are `hdfa_plugins.avalanche`, `hdfa_plugins.learn2learn` and `hdfa_plugins.sklearn`,
which import their frameworks. This module imports even torch only when a name is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hdfa_plugins.classifier.hdfa import HDFA
    from hdfa_plugins.classifier.loss import HDFALoss
    from hdfa_plugins.continual.predictor import Predictor
    from hdfa_plugins.core.distributions import WrappedNormal
    from hdfa_plugins.core.head import HyperbolicClassifier
    from hdfa_plugins.core.settings import Settings

__all__ = ["HDFA", "HDFALoss", "HyperbolicClassifier", "Predictor", "Settings", "WrappedNormal"]

_HOMES = {
    "HDFA": "classifier.hdfa",
    "HDFALoss": "classifier.loss",
    "HyperbolicClassifier": "core.head",
    "Predictor": "continual.predictor",
    "Settings": "core.settings",
    "WrappedNormal": "core.distributions",
}


def __getattr__(name: str) -> Any:
    if name == "geometry":
        return importlib.import_module(f"{__name__}.geometry")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
