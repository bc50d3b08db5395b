"""A run as one HTML page that needs no other file, script or network."""

import base64
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

from matplotlib.figure import Figure

from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.experiments.pictures import DPI, figures
from hdfa_plugins.experiments.results import Result, cells, versions

_CAPTIONS = {
    "accuracy": "Accuracy on all classes seen so far, after each experience.",
    "inner-loss": "The loss that fits the classifier, before each step. Synthetic classes add "
    "rivals to it, so its level does not rank the methods.",
    "roc": "Rejection of unknown queries. The areas pool all episodes, whereas the table's AUROC "
    "is a mean over episodes.",
    "scores": "The unknown score of known and of unknown queries.",
    "radii": "How far real and synthetic classes lie from the origin of the ball.",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1, dt, dd { overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; }
h2 { font-size: 1.15rem; margin-top: 2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #ddd; text-align: right; }
thead th { border-bottom: 2px solid #222; vertical-align: bottom; }
th:first-child { text-align: left; white-space: nowrap; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr));
         gap: 1.5rem; }
figure { margin: 0; }
img { width: 100%; }
figcaption, dt, p { color: #555; }
dl { display: grid; grid-template-columns: fit-content(40%) 1fr; gap: .1rem 1.5rem; }
dd { margin: 0; }
"""


def write_report(
    path: str | os.PathLike[str], title: str, settings: Mapping[str, Any], results: Sequence[Result]
) -> None:
    plots = "\n".join(figure_html(plot, _CAPTIONS[name]) for name, plot in figures(results).items())
    plots = plots and f'<h2>Plots</h2>\n<div class="plots">\n{plots}\n</div>'
    body = f"""{_table(results)}
<p>Scores are percent. A ci95 is half the width of a 95% interval.</p>
{plots}
<h2>Settings</h2>
<dl>{"".join(_entries(settings))}</dl>
<h2>Versions</h2>
<dl>{"".join(_entries(versions()))}</dl>"""
    write_html(path, title, body)


def write_html(path: str | os.PathLike[str], title: str, body: str, style: str = "") -> None:
    page = f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}{style}</style>
</head>
<body>
<h1>{escape(title)}</h1>
{body}
</body>
</html>
"""
    with atomic_path(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _table(results: Sequence[Result]) -> str:
    heading, rows = cells(results)
    head = "".join(f"<th>{escape(name)}</th>" for name in heading)
    body = "\n".join(
        f"<tr><th>{escape(method)}</th>{''.join(f'<td>{cell}</td>' for cell in numbers)}</tr>"
        for method, *numbers in rows
    )
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>'


def figure_html(figure: Figure, caption: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI)
    source, text = base64.b64encode(png.getvalue()).decode(), escape(caption)
    image = f'<img alt="{text}" src="data:image/png;base64,{source}">'
    return f"<figure>{image}<figcaption>{text}</figcaption></figure>"


def _entries(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _entries(value, f"{prefix}{key}.")
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            yield f"<dt>{escape(f'{prefix}{key}')}</dt><dd>{escape(text)}</dd>\n"
