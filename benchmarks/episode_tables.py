"""What the episodic benchmarks share: their options, their data, and the page that they write."""

import argparse
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from hdfa_plugins.core.atomic import atomic_path
from hdfa_plugins.data import ClassSplit, FeatureSet, read_features, read_split
from hdfa_plugins.experiments.results import Result

SPLITS = {"CIFAR-FS": "cifar-fs.json", "FC100": "fc100.json"}
# `hfa` is in the ablation.
METHODS = ("hdfa", "no-aug", "protonet", "simpleshot", "whitened")
# Each column's score, and the score that holds its interval.
_COLUMNS = {
    "Accuracy": ("accuracy", "ci95"),
    "T1": ("t1", ""),
    "Δ": ("difference", "difference_ci95"),
    "AUROC": ("auroc", ""),
    "Δ AUROC": ("auroc_difference", "auroc_difference_ci95"),
    "Known rejected": ("false_rejection", ""),
    "Unknown rejected": ("detection", ""),
    "U": ("unseen", ""),
    "S": ("seen", ""),
    "H": ("harmonic", ""),
    "Δ H": ("harmonic_difference", "harmonic_difference_ci95"),
}


def options(description: str | None, episodes: int | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder of data files")
    parser.add_argument("--seed", type=int, default=0)
    if episodes:
        parser.add_argument("--episodes", type=int, default=episodes)
    return parser.parse_args()


def cifar(folder: Path, name: str) -> tuple[FeatureSet, ClassSplit]:
    data = read_features(folder / "cifar100-resnet18.npz")
    return data, read_split(folder / "splits" / SPLITS[name], data.class_names)


def section(title: str, results: Sequence[Result]) -> str:
    """A Markdown table, which is printed as well."""
    columns = {name: keys for name, keys in _COLUMNS.items() if keys[0] in results[0].scores}

    def cell(result: Result, key: str, interval: str) -> str:
        value, width = result.scores[key], result.scores.get(interval)
        text = "" if value is None else f"{value:+.2f}" if "difference" in key else f"{value:.2f}"
        return f"{text} ± {width:.2f}" if width else text

    rows = [["Method", *columns, "Seconds"], ["---", *["---:"] * (len(columns) + 1)]]
    for r in results:
        rows.append([r.method, *(cell(r, *keys) for keys in columns.values()), f"{r.seconds:.0f}"])
    text = f"## {title}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)
    print(text, end="\n\n", flush=True)
    return text


def write_page(name: str, title: str, summary: str, sections: Sequence[str]) -> None:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    source = (
        f"`python -m benchmarks.{name} {' '.join(sys.argv[1:])}` on "
        f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} thread(s), "
        f"torch {torch.__version__}. Scores are percent, and ± is a 95% interval."
    )
    with atomic_path(Path(__file__).parent / "results" / f"{name}.md") as path:
        text = "\n\n".join([f"# {title}", source, summary, *sections])
        path.write_text(text + "\n", encoding="utf-8")
