"""A comparison as a LaTeX table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.experiments.results import Result, cells, legend, number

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
