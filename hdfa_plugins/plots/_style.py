"""One look for all plots, in which the user's words are never read as mathtext."""

from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_COLOURS = [colormaps["tab10"](index) for index in range(10)]
_MAX_LABEL = 40


def colour(index: int) -> tuple[float, float, float, float]:
    return _COLOURS[index % len(_COLOURS)]


def line(index: int) -> dict[str, Any]:
    """Dashes tell lines apart once the colours repeat."""
    return {"color": colour(index), "linestyle": ("-", "--", ":")[index // len(_COLOURS) % 3]}


def chart(title: str, x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure((6.8, 4.0), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y, axisbelow=True)
    axes.set_title(title, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    return figure, axes


def legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[object]) -> None:
    """Beside the axes, where it hides nothing."""
    # Matplotlib drops labels that start with an underscore, so the words go in afterwards.
    blanks = ["x"] * len(handles)
    box = axes.legend(handles, blanks, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    for text, label in zip(box.get_texts(), map(str, labels), strict=True):
        half = _MAX_LABEL // 2
        short = label if len(label) <= _MAX_LABEL else f"{label[:half]}…{label[-half:]}"
        text.set(text=short, parse_math=False, fontsize=9)
