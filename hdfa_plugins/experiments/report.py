"""A comparison as plots, as one HTML page, and as a LaTeX table."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hdfa_plugins import plots
from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.data import FeatureSet
from hdfa_plugins.experiments.results import Result, cells, legend, number, versions
from hdfa_plugins.service.html import DPI, figure_html, write_html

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


_CAPTIONS = {
    "accuracy": "Accuracy on all classes seen so far, after each experience.",
    "inner-loss": "The loss that fits the classifier, before each step. Synthetic classes add "
    "negatives to it, so its level does not rank the methods.",
    "roc": "Rejection of unknown queries. The areas pool all episodes, whereas the table's AUROC "
    "is a mean over episodes.",
    "scores": "The unknown score of known and of unknown queries.",
    "radii": "How far real and synthetic classes lie from the origin of the ball.",
}


def write_report(
    path: str | os.PathLike[str], title: str, settings: Mapping[str, Any], results: Sequence[Result]
) -> None:
    plots = "\n".join(figure_html(plot, _CAPTIONS[name]) for name, plot in figures(results).items())
    plots = plots and f'<h2>Plots</h2>\n<div class="plots">\n{plots}\n</div>'
    body = f"""{_table(results)}
<p>{escape(legend(results))}</p>
{plots}
<h2>Settings</h2>
<dl>{"".join(_entries(settings))}</dl>
<h2>Versions</h2>
<dl>{"".join(_entries(versions()))}</dl>"""
    write_html(path, title, body, "td { white-space: nowrap; }")


def _table(results: Sequence[Result]) -> str:
    heading, rows = cells(results)
    head = "".join(f"<th>{escape(name)}</th>" for name in heading)
    body = "\n".join(
        f"<tr><th>{escape(method)}</th>{''.join(f'<td>{cell}</td>' for cell in numbers)}</tr>"
        for method, *numbers in rows
    )
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>'


def _entries(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _entries(value, f"{prefix}{key}.")
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            yield f"<dt>{escape(f'{prefix}{key}')}</dt><dd>{escape(text)}</dd>\n"


_SUMMARY = ("average_accuracy", "drop")
_STEPS = (
    "The accuracy on all classes so far after each step, of which 0 is the base one, their mean, "
    "and the drop from the first to the last."
)
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"±": r"$\pm$", "\n": " "}
)


def write_latex(path: Path, title: str, results: Sequence[Result]) -> None:
    """It needs the package booktabs. Class-incremental results get a column for each step."""
    by_step = all("accuracies" in result.scores for result in results)
    heading, rows = _steps(results) if by_step else cells(results)
    shown = [replace(r, scores={"sd": {}} if "sd" in r.scores else {}) for r in results]
    caption = f"{title}. {_STEPS} {legend(shown)}" if by_step else f"{title}. {legend(results)}"
    first, *body = (" & ".join(map(_text, row)) + r" \\" for row in (heading, *rows))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_text(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(heading) - 1)}}}",
        *(r"\toprule", first, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    with atomic_path(path) as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _steps(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """The heading and the rows of the table that papers on few-shot incremental learning print."""
    rows = [
        [r.method, *(f"{x:.2f}" for x in r.scores["accuracies"]), *(number(r, k) for k in _SUMMARY)]
        for r in results
    ]
    return ["method", *map(str, range(len(results[0].scores["accuracies"]))), "mean", "drop"], rows


def _text(words: str) -> str:
    return words.translate(_ESCAPES)
