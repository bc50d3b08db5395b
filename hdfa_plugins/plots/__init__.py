"""Pictures of what HDFA does.

Each plot is a `matplotlib.figure.Figure` made without pyplot, so it needs no display and leaves
the back end alone. Save one with `figure.savefig(path)`.
"""

from hdfa_plugins.plots._augmentation import Augmentation, augment
from hdfa_plugins.plots._charts import accuracy, inner_loss, radii, roc, score_histogram
from hdfa_plugins.plots._disk import disk

__all__ = [
    "Augmentation",
    "accuracy",
    "augment",
    "disk",
    "inner_loss",
    "radii",
    "roc",
    "score_histogram",
]
