"""Stage 3: estimators, which turn the classes' moments into distributions."""

from hdfa_plugins.core.estimators.base import ESTIMATORS, Estimator
from hdfa_plugins.core.estimators.paper import PaperEstimator
from hdfa_plugins.core.estimators.pretrained import PretrainedEstimator

__all__ = ["ESTIMATORS", "Estimator", "PaperEstimator", "PretrainedEstimator"]
