"""Real, augmented and synthetic-class features in two dimensions."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Patch
from numpy.typing import ArrayLike
from torch import Tensor

from hdfa_plugins._support.devices import shuffled
from hdfa_plugins.classifier.hdfa import HDFA, snapshot_of
from hdfa_plugins.classifier.inputs import Rows, index_labels
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.plots._augmentation import Augmentation, augment, chosen
from hdfa_plugins.plots._projection import PROJECTIONS
from hdfa_plugins.plots._style import colour, legend

_DEFAULT_CLASSES, _MAX_CLASSES = 5, 10
_POINTS = 30  # of each kind, a class
_MAX_PAIRS, _PAIR_POINTS = 3, 15
_FIT_CLASSES, _FIT_SAMPLES = 20, 200
_TITLES = {
    "co-sne": "Poincaré disk by CO-SNE",
    "mds": "MDS of geodesic distances",
    "t-sne": "t-SNE of geodesic distances",
}


@torch.no_grad()
def disk(
    features: ArrayLike | Tensor,
    labels: ArrayLike | Tensor,
    classes: Sequence[Any] | None = None,
    *,
    projection: str = "co-sne",
    model: HDFA | None = None,
    seed: int = 0,
) -> Figure:
    """Show (N, d) features of up to 10 `classes`, by default the first 5, beside what HDFA adds.

    `projection` is "co-sne", "mds" or "t-sne". Without a fitted `model`, one is fitted to at most
    200 samples each of 20 classes, the shown ones among them.

    Dots are real features, crosses are augmented ones, and diamonds belong to synthetic classes.
    "co-sne" keeps neighbourhoods and draws in the disk, which is magnified, so compare radii within
    one picture only. "mds" keeps all geodesic distances as well as a plane can.
    """
    if projection not in PROJECTIONS:
        raise ValueError(
            f"Unknown projection {projection!r}. Choose from {', '.join(PROJECTIONS)}."
        )
    x = (
        Rows(features, snapshot_of(model).columns if model else None)
        .take(slice(None), torch.device("cpu"))
        .float()
    )
    (known, places), generator = index_labels(labels, len(x)), torch.Generator().manual_seed(seed)
    groups = by_label(torch.from_numpy(places)).values()
    names = known[:_DEFAULT_CLASSES] if classes is None else chosen(classes, known)
    if not 2 <= len(names) <= _MAX_CLASSES:
        raise ValueError(
            f"The picture shows 2 to {_MAX_CLASSES} classes, not {len(names)}. Name that many."
        )
    rows = {name: shuffled(group, generator) for name, group in zip(known, groups, strict=True)}
    drawn = augment(model or _fit(x, rows, names, seed), names, draws=_POINTS, seed=seed)
    real = [drawn.embed(x[rows[name][:_POINTS]].to(drawn.augmented)) for name in names]
    parts = [*real, *drawn.augmented, *drawn.synthetic[:_MAX_PAIRS, :_PAIR_POINTS]]
    points = PROJECTIONS[projection](torch.cat(parts).cpu(), drawn.curvature, seed)

    figure = Figure((7.4, 5.0), layout="constrained")
    axes = figure.add_subplot(aspect="equal")
    axes.set_axis_off()
    axes.set_title(_TITLES[projection])
    if projection == "co-sne":
        axes.add_patch(Circle((0, 0), 1, facecolor="0.975", edgecolor="0.3", zorder=0))
        axes.plot(0, 0, "+", color="0.5")
        axes.set(xlim=(-1.02, 1.02), ylim=(-1.02, 1.02))
    _scatter(axes, points.split([len(part) for part in parts]), drawn)
    return figure


def _fit(x: Tensor, rows: dict[Any, Tensor], shown: Sequence[Any], seed: int) -> HDFA:
    names = list(dict.fromkeys([*shown, *rows]))[:_FIT_CLASSES]
    picks = [rows[name][:_FIT_SAMPLES] for name in names]
    labels = [name for name, pick in zip(names, picks, strict=True) for _ in pick]
    return HDFA(seed=seed).fit(x[torch.cat(picks)], labels)


def _scatter(axes: Axes, parts: Sequence[Tensor], drawn: Augmentation) -> None:
    """Colour is the class and the marker is the kind. A synthetic class has both its parents'."""
    count = len(drawn.classes)
    colours = {name: colour(index) for index, name in enumerate(drawn.classes)}
    handles: list[Any] = [Patch(color=shade) for shade in colours.values()]
    for index, shade in enumerate(colours.values()):
        axes.add_line(_marks(parts[index], "o", shade, markersize=4.5, markeredgewidth=0, zorder=3))
        axes.add_line(_marks(parts[count + index], "x", shade, markersize=4, alpha=0.7))
    nowhere = torch.zeros(0, 2)
    handles += [_marks(nowhere, "o", "0.3", markersize=5), _marks(nowhere, "x", "0.3")]
    labels = [*drawn.classes, "real", "augmented"]
    for (first, second), points in zip(drawn.pairs, parts[2 * count :], strict=False):
        halves = {"fillstyle": "left", "markerfacecoloralt": colours[second]}
        edge = {"markeredgecolor": "black", "markeredgewidth": 0.5}
        marks = _marks(points, "D", colours[first], markersize=5, **halves, **edge)
        handles.append(axes.add_line(marks))
        labels.append(f"synthetic: {first} + {second}")
    axes.autoscale_view()
    legend(axes, handles, labels)


def _marks(points: Tensor, marker: str, shade: Any, **style: Any) -> Line2D:
    x, y = points.numpy().T
    return Line2D(x, y, linestyle="none", marker=marker, color=shade, **style)
