"""Hyperbolic Dual Feature Augmentation.

The adapters are `hdfa_plugins.avalanche`, `hdfa_plugins.learn2learn` and `hdfa_plugins.sklearn`,
which import their frameworks. This module imports even torch only when a name is first used.

Imports run one way, from the top of this list to its end:

    cli           the `hdfa` command
    compare       the comparisons, on a user's own model and data
    experiments   the comparisons' recipes, baselines and backbones
    service       a stored classifier at work: features from images, evaluation, export
    avalanche, learn2learn, sklearn   adapters, which turn a framework's objects into tensors
    data, plots   readers of files; figures
    classifier    `HDFA` and `HDFALoss`
    continual     the plugin's procedure, and its predictor
    episodic      few-shot, open-set and zero-shot learning, on features
    layers        finding a network's earlier layers, and pooling them
    core          the method, free of any task or framework
    geometry      maps and distances in the ball, with their Triton kernels
    _support      stored formats, limits, several processes, CUDA graphs
    _migrations   all the code that reads what earlier releases stored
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
