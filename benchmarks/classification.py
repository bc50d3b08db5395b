"""HDFALoss against cross-entropy and ISDA, from pixels, on a small part of CIFAR-100.

python -m benchmarks.classification --data FOLDER
"""

import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from scipy import stats

from benchmarks.published.finished import once
from hdfa_plugins.core.atomic import atomic_path
from hdfa_plugins.data import ImageSet, open_data
from hdfa_plugins.experiments.classification import Recipe, run_classification
from hdfa_plugins.experiments.results import check_methods
from hdfa_plugins.experiments.training import Schedule, fingerprint

SIZE, EPOCHS, BATCH = 16, 15, 50
EVERY = 10  # Every tenth class is used.
TRAIN, VALIDATION = 100, 200  # images of each class; its other images test
SEEDS, TUNING_SEED = (0, 1, 2), 100
RATES = (0.01, 0.04)
GEOMETRIES = ({"curvature": -0.1, "scale": 10.0}, {"curvature": -1.0, "scale": 3.0})
STRENGTHS = {"isda": (0.5, 5.0), "hfa": (0.5, 2.0)}
FLAT = -1e-8
METHODS = ("hdfa", "hfa", "cross-entropy", "no-aug", "isda", "flat")
COMPARISONS = (
    ("The hyperbolic head", "no-aug", "cross-entropy"),
    ("Augmentation", "hfa", "no-aug"),
    ("Synthetic classes", "hdfa", "hfa"),
    ("Curvature", "hdfa", "flat"),
    ("All of it", "hdfa", "cross-entropy"),
    ("All of it", "hdfa", "isda"),
    ("ISDA", "isda", "cross-entropy"),
)


@dataclass(frozen=True)
class Choice:
    method: str
    lr: float
    options: dict[str, Any]

    def but(self, method: str, **options: Any) -> "Choice":
        return replace(self, method=method, options=self.options | options)

    def __str__(self) -> str:
        return ", ".join(f"{k} {v:g}" for k, v in ({"lr": self.lr} | self.options).items())


class Study:
    def __init__(self, images: ImageSet, cache: Path) -> None:
        if images.is_train is None:
            raise ValueError("The data has no test images. Give CIFAR-100 with train/ and test/.")
        rows = (images.labels % EVERY == 0).nonzero()[:, 0]
        self.pixels, self.labels = images.decode(SIZE, rows), images.labels[rows] // EVERY
        self.train, self.validation = torch.zeros(2, len(rows), dtype=torch.bool)
        generator = torch.Generator().manual_seed(0)
        for label in self.labels.unique():
            own = (images.is_train[rows] & (self.labels == label)).nonzero()[:, 0]
            own = own[torch.randperm(len(own), generator=generator)]
            self.train[own[:TRAIN]] = self.validation[own[TRAIN : TRAIN + VALIDATION]] = True
        self.test, self.cache = ~self.train & ~self.validation, cache
        self.tried: dict[tuple[str, str], float] = {}

    def run(self, choice: Choice, seed: int, scored: torch.Tensor) -> dict[str, float]:
        data = (self.pixels, self.labels, self.train, scored)
        recipe = Recipe("small", Schedule(EPOCHS, choice.lr, BATCH))
        scores = once(
            self.cache,
            (fingerprint(*data), recipe, choice, seed),
            lambda: run_classification(
                *data, recipe, [choice.method], seed=seed, options=choice.options
            )[0],
        )
        print(f"{choice.method} ({choice}), seed {seed}: {scores['accuracy']:.2f}", flush=True)
        return scores

    def best(self, choices: list[Choice]) -> Choice:
        scores = [self.run(c, TUNING_SEED, self.validation)["accuracy"] for c in choices]
        self.tried |= {(c.method, str(c)): s for c, s in zip(choices, scores, strict=True)}
        return choices[int(np.argmax(scores))]

    def tune(self) -> dict[str, Choice]:
        """One setting at a time. Each method inherits the choices of the one it builds on."""
        plain = self.best([Choice("cross-entropy", lr, {}) for lr in RATES])
        isda = self.best([plain.but("isda", strength=s) for s in STRENGTHS["isda"]])
        head = self.best([Choice("no-aug", lr, GEOMETRIES[0]) for lr in RATES])
        head = self.best([head.but("no-aug", **geometry) for geometry in GEOMETRIES])
        hfa = self.best([head.but("hfa", strength=s) for s in STRENGTHS["hfa"]])
        hdfa = self.best([hfa.but("hdfa")])
        chosen = {choice.method: choice for choice in (plain, isda, head, hfa, hdfa)}
        return chosen | {"flat": hdfa.but("hdfa", curvature=FLAT)}


def report(study: Study, methods: list[str]) -> str:
    chosen = study.tune()
    runs = {name: [study.run(chosen[name], seed, study.test) for seed in SEEDS] for name in methods}
    accuracy = {name: np.array([run["accuracy"] for run in own]) for name, own in runs.items()}
    protocol = (
        "Written by `python -m benchmarks.classification`. **The protocol differs from the "
        f"paper's** (CIFAR-10, WRN-28-10): {len(study.labels.unique())} classes of CIFAR-100 at "
        f"{SIZE} px, {int(study.train.sum()):,} training images, the `small` backbone, {EPOCHS} "
        f"epochs. Settings are chosen on {int(study.validation.sum()):,} held-out training images, "
        f"and the other {int(study.test.sum()):,} images of those classes test. Within a seed, all "
        "methods share the backbone's first weights and the batches."
    )
    lines = [
        "# General classification",
        "",
        textwrap.fill(protocol, 100),
        "",
        "| Method | Settings | Accuracy | Deviation | Each seed |",
        "|---|---|--:|--:|---|",
    ]
    for name, scores in accuracy.items():
        each = ", ".join(f"{score:.1f}" for score in scores)
        lines += [
            f"| {name} | {chosen[name]} | {scores.mean():.2f} | {scores.std(ddof=1):.2f} | {each} |"
        ]
    lines += [f"| {name} | {chosen[name]} | not run | | |" for name in METHODS if name not in runs]
    lines += ["", "| Part | Comparison | Paired difference | 95% interval |", "|---|---|--:|--:|"]
    for part, first, second in COMPARISONS:
        if first not in runs or second not in runs:
            continue
        gain = accuracy[first] - accuracy[second]
        half = stats.t.ppf(0.975, len(gain) - 1) * stats.sem(gain)
        lines += [f"| {part} | {first} − {second} | {gain.mean():+.2f} | ±{half:.2f} |"]
    lines += ["", "## Every setting tried", "", "| Method | Settings | Validation, one seed |"]
    lines += ["|---|---|--:|"]
    lines += [f"| {name} | {how} | {score:.2f} |" for (name, how), score in study.tried.items()]
    return "\n".join(lines) + "\n"


def main(
    data: str = "cifar100",
    methods: str = ",".join(METHODS),
    root: Path = Path(".cache/data"),
    cache: Path = Path(".cache/classification"),
    out: Path = Path(__file__).parent / "results" / "classification.md",
) -> None:
    """DATA is CIFAR-100: its name, or a folder with train/ and test/."""
    check_methods(methods.split(","), METHODS)
    images = open_data(data, root)
    if not isinstance(images, ImageSet):
        raise typer.BadParameter(f"{data} holds features, and this benchmark needs images.")
    text = report(Study(images, cache), methods.split(","))
    with atomic_path(out) as scratch:
        scratch.write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    typer.run(main)
