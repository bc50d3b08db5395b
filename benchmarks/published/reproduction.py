"""The paper's method with the paper's networks, which are given as trained weights."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.inputs import SPLITS, arguments, cifar_images, network_weights
from benchmarks.pages import markdown, write_page
from benchmarks.published.tables import NAMES, Cell, figures
from benchmarks.record import Record, Scores
from hdfa_plugins import cli
from hdfa_plugins.cli.options import parse_device
from hdfa_plugins.data import FeatureSet, read_images, read_split
from hdfa_plugins.experiments.episodic.comparison import run_episodes
from hdfa_plugins.experiments.episodic.recipes import pretrained_features
from hdfa_plugins.experiments.incremental.recipes import RECIPES, run_incremental
from hdfa_plugins.experiments.incremental.streams import open_stream

BASE, STEPS, VALIDATED_STEPS, EPISODES = 50, 5, 2, 2000
RATES = (3e-4, 5e-3, 2e-2)
INCREMENTAL, EPISODIC, SHOTS = ("paper", "hdfa"), ("paper", "hdfa", "whitened"), (1, 5)
RESNET18, RESNET12 = "cifar100-b50-adam", "cifar-fs-strong"
_KEPT = ("final_accuracy", "average_accuracy", "accuracies", "base_accuracy", "new_accuracy", "ece")


def validate_rate(data: Path, rate: float) -> Scores:
    stream = open_stream(read_images(cifar_images(data)), BASE, STEPS, validate=True)
    recipe = RECIPES["paper"]
    (result,) = run_incremental(
        stream,
        replace(recipe, step=replace(recipe.step, lr=rate)),
        ["paper"],
        device=parse_device(None),
        cache=Path(".cache/runs"),
        experiences=1 + VALIDATED_STEPS,
        weights=network_weights(data, RESNET18),
    )
    return {key: result.scores[key] for key in _KEPT}


def incremental(data: Path, method: str) -> Scores:
    """By the very command that a user would type."""
    words = f"--base {BASE} --steps {STEPS} --recipe paper --methods {method}".split()
    words += ["--weights", str(network_weights(data, RESNET18))]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "results.json"
        cli.app(["cil", str(cifar_images(data)), *words, "--json", str(out)], standalone_mode=False)
        (result,) = json.loads(out.read_text())["results"]
    return {key: result[key] for key in _KEPT}


@cache
def cifar_fs(data: Path) -> FeatureSet:
    images = read_images(cifar_images(data))
    split = read_split(data / "splits" / SPLITS["CIFAR-FS"], images.class_names)
    return pretrained_features(
        replace(images, split=split),
        torch.isin(images.labels, torch.tensor(split.train)),
        "paper",
        "fewshot",
        device=parse_device(None),
        weights=network_weights(data, RESNET12),
    )


def episodes(data: Path, shots: int, method: str) -> Scores:
    features, device = cifar_fs(data), parse_device(None)
    assert features.split is not None
    (result,) = run_episodes(
        features, features.split, methods=[method], shots=shots, episodes=EPISODES, device=device
    )
    return {key: result.scores[key] for key in ("accuracy", "ci95")}


def runs(data: Path) -> dict[str, Callable[[], Scores]]:
    return {
        **{f"rate {rate:g}": partial(validate_rate, data, rate) for rate in RATES},
        **{f"cifar100: {method}": partial(incremental, data, method) for method in INCREMENTAL},
        **{
            f"cifar-fs {shots}-shot: {method}": partial(episodes, data, shots, method)
            for shots in SHOTS
            for method in EPISODIC
        },
    }


def tables(found: dict[str, Scores]) -> tuple[str, str, str]:
    """Of CIFAR-100, of the rates, and of CIFAR-FS."""

    def cells(name: str, *keys: str) -> list[str]:
        if name not in found:
            return ["not run"] * len(keys)
        interval = f" ± {found[name]['ci95']:.1f}" if "ci95" in found[name] else ""
        return [f"{found[name][key]:.1f}{interval}" for key in keys]

    def published(cell: Cell, metric: str) -> str:
        return f"{figures()[cell, 'paper', metric]:.1f}"

    cell, metrics = Cell("incremental", "cifar100", "B50-S5", "resnet18"), _KEPT[:2]
    cifar = [["The paper's figures", *(published(cell, metric) for metric in metrics)]]
    cifar += [[NAMES[m], *cells(f"cifar100: {m}", *metrics)] for m in INCREMENTAL]
    columns = "final_accuracy", "base_accuracy", "new_accuracy"
    rates = [[f"{rate:g}", *cells(f"rate {rate:g}", *columns)] for rate in RATES]
    few_shot = [Cell("fewshot", "cifar-fs", f"{shots}-shot", "resnet12") for shots in SHOTS]
    few = [["The paper's figures", *(published(cell, "accuracy") for cell in few_shot)]]
    for method in EPISODIC:
        own = (cells(f"cifar-fs {shots}-shot: {method}", "accuracy")[0] for shots in SHOTS)
        few.append([NAMES.get(method, f"`{method}`"), *own])
    return (
        markdown(["Method", "Final accuracy", "Average accuracy"], cifar),
        markdown(["Rate", "All classes", "Base classes", "Later classes"], rates),
        markdown(["Method", *(f"{shots}-shot" for shots in SHOTS)], few),
    )


def main() -> None:
    args, record = arguments(__doc__, only="", again=False), Record("reproduction")
    record.measure(runs(args.data), args.only, args.again)
    cifar, rates, few = tables(record.scores())
    write_page(
        "reproduction",
        "The paper's method at the paper's scale",
        "These runs use `--recipe paper` with `--weights`. The two networks were trained on a GPU "
        "by a separate script, with that recipe's schedules, and were stored in 8 bits. Each "
        "figure is of one seed. The recipe [departs from the paper]"
        "(../../docs/benchmarks.md#where-the-protocols-differ) in several ways.",
        f"## CIFAR-100: {BASE} base classes and {STEPS} steps, ResNet18",
        "With 10,000 test images, a 95% interval is about ± 1.",
        cifar,
        "## The learning rate of the steps",
        f"This is the paper's method after the first {VALIDATED_STEPS} steps, scored on a held-out "
        "tenth of the training images. The paper prints 0.0003. The given network has trained on "
        "the base classes' held-out images, so their column favours a low rate, which leaves the "
        "network as it was. The later classes' images are new to it. A 95% interval is about "
        "± 1.5 on all classes, and ± 3 on the later ones.",
        rates,
        "## CIFAR-FS: five-way episodes, ResNet12",
        f"± is a 95% interval over {EPISODES:,} episodes, which all methods share.",
        few,
        origin=record.origin(),
    )


if __name__ == "__main__":
    main()
