"""One method's outcome, and the table and JSON that report a run."""

import json
import platform
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from hdfa_plugins._support.atomic import atomic_path

_PACKAGES = {
    "hdfa-plugins",
    "torch",
    "numpy",
    "avalanche-lib",
    "learn2learn",
    "torchdiffeq",
    "timm",
}


@dataclass(frozen=True)
class Result:
    """`scores` go to the table and the JSON; `extras` are raw arrays for plots."""

    method: str
    seconds: float
    scores: dict[str, Any]
    extras: dict[str, Any] = field(default_factory=dict)


def check_methods(methods: Sequence[str], known: Collection[str]) -> None:
    unknown = [method for method in methods if method not in known]
    if unknown or not methods:
        named = f"Unknown method {', '.join(unknown)}" if unknown else "No method was named"
        raise ValueError(f"{named}. Choose from {', '.join(known)}.")


def cells(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """The heading and the rows of the results table: every score that is a single number."""
    keys = list(
        dict.fromkeys(k for r in results for k, v in r.scores.items() if isinstance(v, int | float))
    )
    rows = [
        [r.method, *(_number(r.scores.get(k)) for k in keys), f"{r.seconds:.1f}"] for r in results
    ]
    return ["method", *(key.replace("_", " ") for key in keys), "seconds"], rows


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


def table(title: str, results: Sequence[Result]) -> Table:
    heading, rows = cells(results)
    drawn = Table(title=Text(title), box=box.SIMPLE_HEAD, collapse_padding=True)
    for index, name in enumerate(heading):
        drawn.add_column(
            name.replace(" ", "\n"), justify="right" if index else "left", overflow="fold"
        )
    for row in rows:
        drawn.add_row(*map(Text, row))
    return drawn


def versions() -> dict[str, str]:
    installed = {d.name.lower().replace("_", "-"): d.version for d in distributions()}
    return {"python": platform.python_version()} | {
        n: installed[n] for n in sorted(_PACKAGES & set(installed))
    }


def write_json(path: Path, settings: Mapping[str, Any], results: Sequence[Result]) -> None:
    document = {
        "format_version": 1,
        "settings": settings,
        "versions": versions(),
        "results": [{"method": r.method, "seconds": r.seconds, **r.scores} for r in results],
    }
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(document, indent=2, default=str) + "\n", encoding="utf-8")
