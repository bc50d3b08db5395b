"""What the episodic benchmarks share: their data, and the page that they write."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import pages
from benchmarks.inputs import CIFAR_FEATURES, SPLITS
from hdfa_plugins.data import ClassSplit, FeatureSet, read_features, read_split
from hdfa_plugins.experiments.results import Result

METHODS = ("hdfa", "protonet", "simpleshot", "whitened", "logistic")
# Each column's score, and the score that holds its interval.
_COLUMNS = {
    "Accuracy": ("accuracy", "ci95"),
    "T1": ("t1", ""),
    "Δ": ("difference", "difference_ci95"),
    "AUROC": ("auroc", "auroc_ci95"),
    "Δ AUROC": ("auroc_difference", "auroc_difference_ci95"),
    "Known rejected": ("false_rejection", ""),
    "Unknown rejected": ("detection", ""),
    "U": ("unseen", ""),
    "S": ("seen", ""),
    "H": ("harmonic", ""),
    "Δ H": ("harmonic_difference", "harmonic_difference_ci95"),
}


def cifar(folder: Path, name: str) -> tuple[FeatureSet, ClassSplit]:
    data = read_features(folder / CIFAR_FEATURES)
    return data, read_split(folder / "splits" / SPLITS[name], data.class_names)


def section(title: str, results: Sequence[Result]) -> str:
    """A heading and its Markdown table."""
    columns = {name: keys for name, keys in _COLUMNS.items() if keys[0] in results[0].scores}

    def cell(result: Result, key: str, interval: str) -> str:
        value, width = result.scores[key], result.scores.get(interval)
        text = "" if value is None else f"{value:+.2f}" if "difference" in key else f"{value:.2f}"
        return f"{text} ± {width:.2f}" if width else text

    rows = [
        [r.method, *(cell(r, *keys) for keys in columns.values()), f"{r.seconds:.0f}"]
        for r in results
    ]
    return f"### {title}\n\n" + pages.markdown(["Method", *columns, "Seconds"], rows)


def write_section(name: str, title: str, summary: str, sections: Sequence[str]) -> None:
    summary += " Scores are percent, and ± is a 95% interval."
    pages.write_section(name, title, summary, *sections)
