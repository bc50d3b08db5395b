"""Hyperbolic Dual Feature Augmentation.

The adapters are `hdfa_plugins.avalanche`, `hdfa_plugins.learn2learn` and `hdfa_plugins.sklearn`,
which import their frameworks. This module imports even torch only when a name is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hdfa_plugins.method.ball.distributions import WrappedNormal
    from hdfa_plugins.method.classifier import HyperbolicClassifier
    from hdfa_plugins.method.settings import Settings
    from hdfa_plugins.tasks.classification import HDFALoss
    from hdfa_plugins.tasks.incremental.hdfa import HDFA
    from hdfa_plugins.tasks.incremental.predictor import Predictor

__all__ = ["HDFA", "HDFALoss", "HyperbolicClassifier", "Predictor", "Settings", "WrappedNormal"]

_HOMES = {
    "HDFA": "tasks.incremental.hdfa",
    "HDFALoss": "tasks.classification",
    "HyperbolicClassifier": "method.classifier",
    "Predictor": "tasks.incremental.predictor",
    "Settings": "method.settings",
    "WrappedNormal": "method.ball.distributions",
}


def __getattr__(name: str) -> Any:
    if name == "geometry":
        return importlib.import_module(f"{__name__}.geometry")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
