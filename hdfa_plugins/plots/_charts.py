"""Curves and histograms. Where there are several methods, they come as {name: values}."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import auc, roc_curve
from torch import Tensor

from hdfa_plugins.plots._style import chart, colour, legend, line

Values = ArrayLike | Tensor


def accuracy(curves: Mapping[str, Values], classes: Values | None = None) -> Figure:
    """Accuracy in percent after each experience, against the number of `classes` seen if given."""
    x = "experience" if classes is None else "classes seen"
    return _curves(curves, classes, 1, "Accuracy after each experience", x, "accuracy (%)")


def inner_loss(curves: Mapping[str, Values]) -> Figure:
    """The augmentation loss at the start of the inner loop, and after each step."""
    return _curves(curves, None, 0, "Loss in the inner loop", "steps taken", "augmentation loss")


def roc(scores: Mapping[str, Values], is_unknown: Values) -> Figure:
    """Each method's ROC curve, from the same queries. A higher score means more likely unknown."""
    figure, axes = chart(
        "ROC, all queries pooled", "known queries rejected (%)", "unknown queries rejected (%)"
    )
    labels = []
    for index, (name, values) in enumerate(_named(scores).items()):
        false, true, _ = roc_curve(_flags(is_unknown, values), values)
        axes.plot(100 * false, 100 * true, **line(index))
        labels.append(f"{name} (area {100 * auc(false, true):.1f})")
    legend(axes, list(axes.lines), labels)
    axes.plot([0, 100], [0, 100], color="0.7", linewidth=0.8, zorder=1)
    axes.set(xlim=(0, 100), ylim=(0, 100), aspect="equal")
    return figure


def score_histogram(scores: Values, is_unknown: Values, title: str = "Unknown scores") -> Figure:
    """How one method's unknown score separates known queries from unknown ones."""
    values = _vector(scores, "The scores")
    unknown = _flags(is_unknown, values)
    groups = {"known": values[~unknown], "unknown": values[unknown]}
    return _histograms(groups, title, "unknown score", "queries")


def radii(real: Values, synthetic: Values, title: str = "Radii of the classes") -> Figure:
    """The distances of real and of synthetic classes' prototypes from the origin."""
    groups = _named({"real": real, "synthetic": synthetic})
    return _histograms(groups, title, "geodesic distance from the origin", "classes")


def _curves(curves: Mapping[str, Values], x: Values | None, first: int, *words: str) -> Figure:
    figure, axes = chart(*words)
    for index, (name, y) in enumerate(_named(curves).items()):
        at = np.arange(first, first + len(y)) if x is None else _vector(x, "The classes")
        if len(at) != len(y):
            raise ValueError(
                f"{name!r} has {len(y)} values for {len(at)} experiences. Give one for each."
            )
        axes.plot(at, y, marker="o", markersize=4, **line(index))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    legend(axes, list(axes.lines), list(curves))
    return figure


def _histograms(groups: Mapping[str, NDArray], title: str, x: str, unit: str) -> Figure:
    figure, axes = chart(title, x, f"share of the group's {unit} (%)")
    pooled = np.concatenate(list(groups.values()))
    edges = np.histogram_bin_edges(pooled, int(np.clip(len(pooled) ** 0.5, 10, 50)))
    for index, values in enumerate(groups.values()):
        shares = 100 * np.histogram(values, edges)[0] / len(values)
        axes.stairs(shares, edges, fill=True, alpha=0.55, color=colour(index))
    legend(axes, list(axes.patches), [f"{name} ({len(v):,})" for name, v in groups.items()])
    return figure


def _named(series: Mapping[str, Values]) -> dict[str, NDArray]:
    if not isinstance(series, Mapping) or not series:
        raise ValueError("Give at least one series, in a dictionary such as {'hdfa': values}.")
    return {name: _vector(values, f"The values of {name!r}") for name, values in series.items()}


def _vector(values: Values, what: str) -> NDArray:
    plain = values.detach().cpu().double() if isinstance(values, Tensor) else values
    vector = np.asarray(plain, dtype=float).ravel()
    if not len(vector) or not np.isfinite(vector).all():
        raise ValueError(f"{what} are empty, or hold NaN or infinity. Give finite numbers.")
    return vector


def _flags(is_unknown: Values, scores: NDArray) -> NDArray:
    flags = _vector(is_unknown, "The values of is_unknown") != 0
    if len(flags) != len(scores) or flags.all() or not flags.any():
        raise ValueError(
            f"There are {len(scores)} scores, and is_unknown marks {flags.sum()} of {len(flags)} "
            "queries. Give one flag a score, with both known and unknown queries."
        )
    return flags
