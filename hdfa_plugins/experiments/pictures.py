"""The plots of a run's results, and of a feature file."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hdfa_plugins import plots
from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.data import FeatureSet
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.service.html import DPI

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def figures(results: Sequence[Result]) -> dict[str, Figure]:
    """Every plot that the results allow. A histogram shows `hdfa`, or the first that has one."""
    drawn = {}
    if incremental := [r for r in results if "accuracies" in r.scores]:
        curves = {r.method: r.scores["accuracies"] for r in incremental}
        drawn["accuracy"] = plots.accuracy(curves, incremental[0].extras.get("classes"))
    if losses := _extra(results, "inner_losses"):
        drawn["inner-loss"] = plots.inner_loss(losses)
    if scores := _extra(results, "unknown_scores"):
        method = _featured(scores)
        is_unknown = _extra(results, "is_unknown")[method]
        drawn["roc"] = plots.roc(scores, is_unknown)
        title = f"Unknown scores of {method}"
        drawn["scores"] = plots.score_histogram(scores[method], is_unknown, title)
    if synthetic := _extra(results, "synthetic_radii"):
        method = _featured(synthetic)
        real = _extra(results, "real_radii")[method]
        drawn["radii"] = plots.radii(real, synthetic[method], f"Radii of the classes in {method}")
    return drawn


def disk_figure(
    data: FeatureSet, classes: Sequence[str] | None, projection: str, seed: int
) -> Figure:
    labels = np.array(data.class_names)[data.labels.numpy()]
    return plots.disk(data.features, labels, classes, projection=projection, seed=seed)


def check_figure_path(path: str | os.PathLike[str]) -> None:
    """Lets a command refuse a name before the work rather than after it."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise ValueError(
            f"The name {path} does not say which kind of picture to write. "
            f"End it in {', '.join(_FORMATS)}."
        )


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    check_figure_path(path)
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=DPI, bbox_inches="tight")


def _extra(results: Sequence[Result], key: str) -> dict[str, np.ndarray]:
    return {r.method: r.extras[key] for r in results if len(r.extras.get(key, ()))}


def _featured(methods: dict[str, np.ndarray]) -> str:
    return "hdfa" if "hdfa" in methods else next(iter(methods))
