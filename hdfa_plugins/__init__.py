"""Hyperbolic Dual Feature Augmentation.

The adapters are `hdfa_plugins.avalanche` and `hdfa_plugins.learn2learn`, which import their
frameworks; this module imports neither.
"""

from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.distributions import WrappedNormal
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.tasks.classification import HDFALoss
from hdfa_plugins.tasks.incremental.hdfa import HDFA

__all__ = ["HDFA", "HDFALoss", "HyperbolicClassifier", "Settings", "WrappedNormal"]
