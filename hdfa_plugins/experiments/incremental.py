"""Class-incremental runs: every method on the same stream, from the same network."""

import copy
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin

from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.progress import progress
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.data import FeatureSet, ImageSet, train_test_mask
from hdfa_plugins.experiments.incremental_methods import METHODS, Setup
from hdfa_plugins.experiments.incremental_recipes import Recipe, base_network
from hdfa_plugins.experiments.results import Result, check_methods, comparing, mean_of, versions
from hdfa_plugins.experiments.resuming import Run
from hdfa_plugins.experiments.streams import Stream, experience_sizes, make_stream
from hdfa_plugins.experiments.training import (
    augment,
    code_digest,
    fingerprint,
    mixed_precision,
    to_float,
)
from hdfa_plugins.geometry._numerics import full_precision
from hdfa_plugins.service.scores import calibration_error, harmonic_mean


def open_stream(
    data: FeatureSet | ImageSet, base: int, steps: int, *, size: int = 32, validate: bool = False
) -> Stream:
    sizes = experience_sizes(len(data.class_names), base, steps)
    is_train = train_test_mask(data.labels, data.is_train, 0, data.class_names)
    inputs = data.features if isinstance(data, FeatureSet) else data.decode(size)
    return make_stream(inputs, data.labels, is_train, sizes, validate)


def run_incremental(
    stream: Stream,
    recipe: Recipe,
    methods: Sequence[str],
    *,
    seed: int = 0,
    seeds: int = 1,
    shots: int | None = None,
    device: str | torch.device = "cpu",
    changes: dict[str, Any] | None = None,
    cache: Path | None = None,
    experiences: int | None = None,
) -> list[Result]:
    """`changes` override HDFA's settings. Seconds include the shared base network's training.

    Classes after the base ones have at most `shots` samples, which each of the `seeds` draws anew.
    With a `cache`, a run from pixels goes on from its last finished epoch or experience.
    `experiences` stops it after so many, which is enough for choosing settings.
    """
    check_methods(methods, METHODS)
    target, images = torch.device(device), stream.inputs.dtype == torch.uint8
    non_negative = recipe.backbone != "none" or bool(stream.inputs.min() >= 0)
    starts = []
    for own_seed in range(seed, seed + seeds):
        own = {"seed": own_seed, **(changes or {})}
        network, seconds = base_network(stream, recipe, own_seed, target, cache)
        starts.append((Setup(network, recipe.step, own, target, images, non_negative), seconds))
    for method in methods:
        METHODS[method].check(starts[0][0])

    def run_once(method: str, setup: Setup, base_seconds: float) -> Result:
        own, checkpoint = stream.first(experiences).with_shots(shots, setup.settings.seed), None
        if cache and recipe.base:
            what = (method, recipe, setup.changes, target, versions(), *vars(own).values())
            checkpoint = cache / f"running-{fingerprint(*what, code_digest())}.pickle"
        with seeded(setup.settings.seed, target), without_avalanche_warnings():
            setup = replace(setup, network=copy.deepcopy(setup.network))
            result = _run(method, own, recipe, setup, checkpoint)
        return replace(result, seconds=result.seconds + base_seconds)

    with comparing(
        methods, lambda m: mean_of([run_once(m, *start) for start in starts])
    ) as results:
        return results


def _run(
    name: str, stream: Stream, recipe: Recipe, setup: Setup, checkpoint: Path | None
) -> Result:
    method, device, images = METHODS[name], setup.device, setup.images
    benchmark = (
        stream.benchmark(partial(augment, mirror=recipe.mirror), to_float)
        if images
        else stream.benchmark()
    )
    if checkpoint and checkpoint.exists():
        run = Run.load(checkpoint, stream.inputs)
    else:
        strategy = method.strategy(setup)
        strategy.plugins.append(_Answers())
        run = Run(strategy)
    strategy, start = run.strategy, time.perf_counter() - run.seconds
    # The base network is already trained, or the frozen methods have no network to train.
    base_done = recipe.base is not None or not method.trains
    for index in progress(range(len(run.answers), len(stream.sizes)), name):
        skip = base_done if index == 0 else not method.trains
        strategy.train_epochs = 0 if skip else recipe.step.epochs
        # iCaRL's binary cross-entropy refuses autocast.
        with (
            mixed_precision(device) if images and method.allows_autocast else full_precision(device)
        ):
            strategy.train(benchmark.train_stream[index])
        with full_precision(device):
            strategy.eval(benchmark.test_stream[: index + 1])
        run.answers.append(strategy.plugins[-1].take())
        run.seconds = time.perf_counter() - start
        if checkpoint:
            run.save(checkpoint, stream.inputs)
    if checkpoint:
        checkpoint.unlink()
    exemplar_bytes = method.replays * setup.settings.exemplars * stream.inputs[0].nbytes
    classes = np.cumsum(stream.sizes)
    scores = _scores(run.answers, classes)
    scores["bytes_per_class"] = method.bytes_per_class(setup, strategy) + exemplar_bytes
    for plugin in strategy.plugins:
        scores |= {"settings": vars(plugin.settings)} if isinstance(plugin, HDFAPlugin) else {}
    return Result(name, run.seconds, scores, {"classes": classes.tolist()})


class _Answers(SupervisedPlugin):
    """Notes each test sample's label, whether it was answered rightly, and how confidently."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[np.ndarray] = []

    def after_eval_iteration(self, strategy: Any, **kwargs: Any) -> None:
        logits, labels = strategy.mb_output.float().cpu(), strategy.mb_y.cpu()
        confidence = logits.softmax(1).amax(1).nan_to_num(0)
        self.parts.append(torch.stack([labels, logits.argmax(1) == labels, confidence]).numpy())

    def take(self) -> np.ndarray:
        parts, self.parts = self.parts, []
        return np.concatenate(parts, 1).astype(np.float64)


def _scores(answers: list[np.ndarray], ends: np.ndarray) -> dict[str, Any]:
    """`matrix[i][j]` is the accuracy on experience j's classes after experience i."""

    def accuracy(right: np.ndarray) -> float | None:
        return 100 * float(right.mean()) if len(right) else None

    matrix: list[list[Any]] = [
        [accuracy(right[ends.searchsorted(labels, "right") == j]) for j in range(len(ends))]
        for labels, right, _ in answers
    ]
    accuracies = [100 * float(right.mean()) for _, right, _ in answers]
    labels, right, confidence = answers[-1]
    base, new = matrix[-1][0], accuracy(right[labels >= ends[0]])
    drops = [
        max(row[j] for row in matrix[j:-1]) - last
        for j, last in enumerate(matrix[-1][:-1])
        if last is not None
    ]
    return {
        "final_accuracy": accuracies[-1],
        "average_accuracy": sum(accuracies) / len(accuracies),
        "accuracies": accuracies,
        "base_accuracy": base,
        "new_accuracy": new,
        "harmonic": None if new is None else harmonic_mean(base, new),
        "forgetting": sum(drops) / len(drops) if drops else 0.0,
        "matrix": [row[: i + 1] for i, row in enumerate(matrix)],
        "ece": calibration_error(confidence, right),
    }


@contextmanager
def without_avalanche_warnings() -> Iterator[None]:
    """Avalanche warns of its own deprecated calls, and resets the filters to do so."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for warning in caught:
        if "HDFA" in str(warning.message):
            warnings.warn(warning.message, stacklevel=3)
