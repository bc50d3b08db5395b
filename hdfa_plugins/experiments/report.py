"""A comparison as one HTML page."""

import os
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

from hdfa_plugins.experiments.pictures import figures
from hdfa_plugins.experiments.results import Result, cells, legend, versions
from hdfa_plugins.service.html import figure_html, write_html

_CAPTIONS = {
    "accuracy": "Accuracy on all classes seen so far, after each experience.",
    "inner-loss": "The loss that fits the classifier, before each step. Synthetic classes add "
    "rivals to it, so its level does not rank the methods.",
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
