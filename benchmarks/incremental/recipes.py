"""The runs on which the class-incremental recipes were chosen."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.inputs import arguments, cifar_images, network_weights
from benchmarks.pages import markdown, write_section
from benchmarks.record import Record, Scores
from hdfa_plugins import HDFA
from hdfa_plugins.data import read_images
from hdfa_plugins.experiments import training
from hdfa_plugins.experiments.incremental.recipes import RECIPES, base_network, run_incremental
from hdfa_plugins.experiments.incremental.streams import Stream, open_stream

BASE, STEPS, VALIDATED_STEPS = 50, 5, 2
SMALL, RATES, PRECISIONS = RECIPES["small"], (3e-4, 5e-3, 2e-2), ("float32", "bfloat16")
_CPU, _CACHE = torch.device("cpu"), Path(".cache/runs")
_ACCURACIES = ("final_accuracy", "base_accuracy", "new_accuracy")


@dataclass
class _NoSamples:
    """Virtual classes without any, so that all else is as with rotations."""

    def __call__(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return x[:0], y[:0]


_UPRIGHT = training.Schedule(40, 0.1)  # as many passes as `SMALL` takes with its rotations
BASE_TRAINING = {
    "Shifts and mirrors": replace(SMALL, base=_UPRIGHT, virtual_classes=None),
    "Also colour jitter and Cutout": replace(SMALL, base=_UPRIGHT, virtual_classes=_NoSamples()),
    "Also rotations as virtual classes": SMALL,
}


_LONGER = SMALL.for_classes(100, 10)
LATER_STEPS = {
    "4 epochs at 0.02": replace(SMALL, virtual_steps=False),
    "4 epochs at 0.02, with rotations": replace(SMALL, virtual_steps=True),
    "12 epochs at 0.05": replace(_LONGER, virtual_steps=False),
    "12 epochs at 0.05, with rotations": _LONGER,
}
# The base classes, the exemplars, and the steps of 10 classes that are run.
STARTS = {"B10-E0": (10, 0, 4), "B10-E20": (10, 20, 4), "B50-E20": (50, 20, 3)}


def _stream(data: Path, validate: bool, base: int | None = None) -> Stream:
    images, base = read_images(cifar_images(data)), base or BASE
    return open_stream(
        images, base, STEPS + (BASE - base) // 10, size=SMALL.size, validate=validate
    )


def frozen(data: Path, name: str) -> Scores:
    """`HDFA()` on the features of all classes, by a network that has learned the base ones."""
    stream = _stream(data, validate=True)
    backbone: Any = base_network(stream, BASE_TRAINING[name], 0, _CPU, _CACHE)[0].backbone
    x, asked = (
        training.run_network(backbone, stream.inputs[m]) for m in (stream.train, stream.test)
    )
    labels = stream.labels[stream.test].numpy()
    right = 100.0 * (HDFA().fit(x, stream.labels[stream.train]).predict(asked) == labels)
    parts = right, right[labels < BASE], right[labels >= BASE]
    return {key: own.mean() for key, own in zip(_ACCURACIES, parts, strict=True)}


def later_steps(data: Path, name: str, start: str) -> Scores:
    base, exemplars, steps = STARTS[start]
    options: Any = {"cache": _CACHE, "experiences": 1 + steps, "changes": {"exemplars": exemplars}}
    (result,) = run_incremental(_stream(data, True, base), LATER_STEPS[name], ["hdfa"], **options)
    return {key: result.scores[key] for key in _ACCURACIES}


def with_rate(data: Path, rate: float) -> Scores:
    recipe, weights = RECIPES["paper"], network_weights(data, "cifar100-b50-adam")
    recipe = replace(recipe, step=replace(recipe.step, lr=rate))
    options: Any = {"cache": _CACHE, "experiences": 1 + VALIDATED_STEPS, "weights": weights}
    (result,) = run_incremental(_stream(data, validate=True), recipe, ["paper"], **options)
    return {key: result.scores[key] for key in _ACCURACIES}


def _in_precision(precision: str) -> AbstractContextManager[object]:
    if precision == "bfloat16" and not training.has_bfloat16(_CPU):
        raise SystemExit("This CPU has no bfloat16. Choose other runs with --only.")
    return patch.object(training, "_CPU_BFLOAT16", ()) if precision == "float32" else nullcontext()


def epoch_seconds(data: Path) -> Scores:
    assert SMALL.base is not None
    stream, recipe, found = (
        _stream(data, False),
        replace(SMALL, base=replace(SMALL.base, epochs=1)),
        {},
    )
    for precision in PRECISIONS:
        with _in_precision(precision):
            found[precision] = base_network(stream, recipe, 0, _CPU, None)[1]
    return found


def whole_run(data: Path, precision: str) -> Scores:
    with _in_precision(precision):
        (result,) = run_incremental(_stream(data, validate=False), SMALL, ["hdfa"], cache=_CACHE)
    return {key: result.scores[key] for key in ("final_accuracy", "average_accuracy")}


def runs(data: Path) -> dict[str, Callable[[], Scores]]:
    return {
        "epoch": partial(epoch_seconds, data),
        **{precision: partial(whole_run, data, precision) for precision in PRECISIONS},
        **{name: partial(frozen, data, name) for name in BASE_TRAINING},
        **{f"{s} {n}": partial(later_steps, data, n, s) for s in STARTS for n in LATER_STEPS},
        **{f"rate {rate:g}": partial(with_rate, data, rate) for rate in RATES},
    }


def main() -> None:
    args, record = arguments(__doc__, only="", again=False), Record("recipes")
    record.measure(runs(args.data), args.only, args.again)
    found, classes = record.scores(), ["All classes", "Base classes", "Later classes"]

    def cells(name: str, *keys: str) -> list[str]:
        return [f"{found[name][key]:.1f}" if name in found else "not run" for key in keys]

    write_section(
        "recipes",
        "How the recipes were chosen",
        f"Every run is of CIFAR-100 and of one seed, with {BASE} base classes where it does not "
        "say otherwise. The first three tables score a held-out tenth of the training images, on "
        "which a 95% interval is about ± 1.5 for 100 classes, and ± 2 for 50.",
        "### Virtual classes",
        "The `small` recipe's network learns the base classes in three ways, with equally many "
        "images through it. The last is the recipe's. It is then frozen, and `HDFA()` learns all "
        "classes from its features. The `strong` recipe trains its ResNet18 by the same code.",
        markdown(["Training", *classes], [[n, *cells(n, *_ACCURACIES)] for n in BASE_TRAINING]),
        "### The later steps",
        "This is our default's accuracy with the `small` recipe, after a few steps of 10 classes.",
        markdown(
            [
                "Each step",
                *(f"{b} + {n} × 10 classes, {e or 'no'} exemplars" for b, e, n in STARTS.values()),
            ],
            [
                [name, *(cells(f"{start} {name}", "final_accuracy")[0] for start in STARTS)]
                for name in LATER_STEPS
            ],
        ),
        "### The learning rate of the paper's steps",
        f"This is the paper's method after the first {VALIDATED_STEPS} steps, from a given "
        "ResNet18. The paper prints 0.0003. The network has trained on the base classes' held-out "
        "images, so their column favours a low rate, which leaves the network as it was.",
        markdown(
            ["Rate", *classes], [[f"{r:g}", *cells(f"rate {r:g}", *_ACCURACIES)] for r in RATES]
        ),
        "### bfloat16 on a CPU",
        f"This is the `small` recipe with our default, through all {STEPS} steps. On the 10,000 "
        "test images a 95% interval is about ± 1. The epoch is one on the base classes, timed by "
        "itself.",
        markdown(
            ["Precision", "Seconds an epoch", "Final accuracy", "Average accuracy"],
            [
                [own, *cells("epoch", own), *cells(own, "final_accuracy", "average_accuracy")]
                for own in PRECISIONS
            ],
        ),
        origin=record.origin(),
    )


if __name__ == "__main__":
    main()
