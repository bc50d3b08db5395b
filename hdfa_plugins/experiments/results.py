"""One method's outcome, and the table and JSON that report a run.

The JSON holds `settings`, `versions` and `results`, with one object a method. With several seeds,
scores are means and `sd` holds their standard deviations.
"""

import json
import platform
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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
    "timm",
}


@dataclass(frozen=True)
class Result:
    """`scores` go to the table and the JSON; `extras` are raw arrays for plots."""

    method: str
    seconds: float
    scores: dict[str, Any]
    extras: dict[str, Any] = field(default_factory=dict)


class Unfinished(ValueError):
    """Some methods of a comparison failed. `results` are those of the others."""

    def __init__(self, results: list[Result], failures: dict[str, str]) -> None:
        causes = "; ".join(f"{method} failed ({cause})" for method, cause in failures.items())
        super().__init__(f"{causes}. The results of the other methods are kept.")
        self.results, self.failures = results, failures


@contextmanager
def comparing(methods: Sequence[str], run: Callable[[str], Result]) -> Iterator[list[Result]]:
    """Yield the results of the methods that finish. After the block, raise if any did not."""
    results, errors = [], dict[str, BaseException]()
    for method in dict.fromkeys(methods):
        try:
            results.append(run(method))
        except (Exception, KeyboardInterrupt) as error:
            errors[method] = error
            if isinstance(error, KeyboardInterrupt):
                break
    first = next(iter(errors.values()), None)
    if first is not None and not results:
        raise first
    yield results
    if errors:
        causes = {method: f"{type(error).__name__}: {error}" for method, error in errors.items()}
        raise Unfinished(results, causes) from first


def mean_of(runs: Sequence[Result]) -> Result:
    """The mean over seeds. With several, "sd" holds each number's standard deviation."""
    if len(runs) == 1:
        return runs[0]

    def mean(values: Sequence[Any]) -> Any:
        if isinstance(values[0], list):
            return [mean(column) for column in zip(*values, strict=True)]
        return statistics.mean(values) if isinstance(values[0], float) else values[0]

    columns = {key: [run.scores[key] for run in runs] for key in runs[0].scores}
    scores = {key: mean(values) for key, values in columns.items()}
    scores["sd"] = {k: statistics.stdev(v) for k, v in columns.items() if isinstance(v[0], float)}
    return replace(runs[0], seconds=mean([run.seconds for run in runs]), scores=scores)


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
    rows = [[r.method, *(number(r, k) for k in keys), f"{r.seconds:.1f}"] for r in results]
    return ["method", *(key.replace("_", " ") for key in keys), "seconds"], rows


def legend(results: Sequence[Result]) -> str:
    """What the figures of `cells` mean."""
    keys = {key for result in results for key in result.scores}
    parts = {
        "ci95": "A ci95 is half the width of a 95% interval.",
        "sd": "A ± is the standard deviation over the seeds.",
        "ece": "The ece is the calibration error, for the methods that give probabilities.",
        "base_seconds": "The base seconds made the network that all methods start from.",
    }
    said = (text for part, text in parts.items() if any(key.endswith(part) for key in keys))
    together = any(result.method.endswith("-transductive") for result in results)
    apart = ["Transductive methods see all queries at once, so compare them only with each other."]
    return " ".join(["Scores are percent.", *said, *apart * together])


def number(result: Result, key: str) -> str:
    value, deviation = result.scores.get(key), result.scores.get("sd", {}).get(key)
    if deviation is not None:
        return f"{value:.2f} ± {deviation:.2f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


def table(title: str, results: Sequence[Result]) -> Table:
    heading, rows = cells(results)
    drawn = Table(title=Text(title), box=box.SIMPLE_HEAD, collapse_padding=True)
    for index, name in enumerate(heading):
        drawn.add_column(
            name.replace(" ", "\n"), justify="right" if index else "left", no_wrap=True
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
