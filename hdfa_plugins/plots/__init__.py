"""Pictures of what HDFA does, and of the features that it makes.

Each plot is a `matplotlib.figure.Figure` made without pyplot, so it needs no display and leaves
the back end alone. Save one with `figure.savefig(path)`.
"""

from hdfa_plugins.plots._augmentation import Augmentation, augment
from hdfa_plugins.plots._charts import accuracy, inner_loss, radii, roc, score_histogram
from hdfa_plugins.plots._disk import disk
from hdfa_plugins.plots._reverse import Reversal, image_grid, reverse_map

__all__ = [
    "Augmentation",
    "Reversal",
    "accuracy",
    "augment",
    "disk",
    "image_grid",
    "inner_loss",
    "radii",
    "reverse_map",
    "roc",
    "score_histogram",
]
