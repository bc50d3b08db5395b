"""A comparison as a LaTeX table."""

from collections.abc import Sequence
from pathlib import Path

from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.experiments.results import Result, cells, legend

_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"±": r"$\pm$", "\n": " "}
)


def write_latex(path: Path, title: str, results: Sequence[Result]) -> None:
    """It needs the package booktabs."""
    heading, rows = cells(results)
    first, *body = (" & ".join(map(_text, row)) + r" \\" for row in (heading, *rows))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_text(f'{title}. {legend(results)}')}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(heading) - 1)}}}",
        *(r"\toprule", first, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    with atomic_path(path) as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _text(words: str) -> str:
    return words.translate(_ESCAPES)
