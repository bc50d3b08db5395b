"""Hyperbolic Dual Feature Augmentation.

The adapters are `hdfa_plugins.avalanche` and `hdfa_plugins.learn2learn`, which import their
frameworks; this module imports neither.
"""

from hdfa_plugins.core.classifier import HyperbolicClassifier
from hdfa_plugins.core.distributions import WrappedNormal
from hdfa_plugins.core.plain import HDFA
from hdfa_plugins.core.running import HDFALoss
from hdfa_plugins.core.settings import Settings

__all__ = ["HDFA", "HDFALoss", "HyperbolicClassifier", "Settings", "WrappedNormal"]
