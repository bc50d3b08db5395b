"""Class-incremental runs: every method on the same stream, from the same network."""

import copy
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from avalanche.evaluation.metrics import StreamAccuracy

from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.progress import progress
from hdfa_plugins.data import FeatureSet, ImageSet, train_test_mask
from hdfa_plugins.experiments.incremental_methods import METHODS, Setup
from hdfa_plugins.experiments.incremental_recipes import Recipe, base_network
from hdfa_plugins.experiments.results import Result, check_methods, versions
from hdfa_plugins.experiments.resuming import Run
from hdfa_plugins.experiments.streams import Stream, experience_sizes, make_stream
from hdfa_plugins.experiments.training import augment, fingerprint, mixed_precision, to_float
from hdfa_plugins.method.settings import Settings


def open_stream(
    data: FeatureSet | ImageSet, base: int, steps: int, *, size: int = 32, validate: bool = False
) -> Stream:
    sizes = experience_sizes(len(data.class_names), base, steps)
    is_train = train_test_mask(data.labels, data.is_train, 0, data.class_names)
    inputs = data.features if isinstance(data, FeatureSet) else data.decode(size)
    return make_stream(inputs, data.labels, is_train, sizes, validate)


def hdfa_settings(recipe: Recipe, seed: int, changes: dict[str, Any]) -> Settings:
    preset = Settings.paper(seed=seed) if recipe.paper_settings else Settings(seed=seed)
    return replace(preset, **changes)


def run_incremental(
    stream: Stream,
    recipe: Recipe,
    methods: Sequence[str],
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    changes: dict[str, Any] | None = None,
    cache: Path | None = None,
    experiences: int | None = None,
) -> list[Result]:
    """`changes` override HDFA's settings. Seconds include the shared base network's training.

    With a `cache`, a run from pixels goes on from its last finished epoch or experience.
    `experiences` stops it after so many, which is enough for choosing settings.
    """
    check_methods(methods, METHODS)
    settings, device = hdfa_settings(recipe, seed, changes or {}), torch.device(device)
    network, base_seconds = base_network(stream, recipe, seed, device, cache)
    stream = stream.first(experiences)
    images = stream.inputs.dtype == torch.uint8
    non_negative = recipe.backbone != "none" or bool(stream.inputs.min() >= 0)
    setup = Setup(network, recipe.step, settings, device, images, non_negative)
    for method in methods:
        METHODS[method].check(setup)
    results = []
    for method in methods:
        checkpoint = None
        if cache and recipe.base:
            what = (method, recipe, settings, device, versions(), *vars(stream).values())
            checkpoint = cache / f"running-{fingerprint(*what)}.pickle"
        with seeded(seed, device), without_avalanche_warnings():
            own = replace(setup, network=copy.deepcopy(network))
            result = _run(method, stream, recipe, own, checkpoint)
        results.append(replace(result, seconds=result.seconds + base_seconds))
    return results


def _run(
    name: str, stream: Stream, recipe: Recipe, setup: Setup, checkpoint: Path | None
) -> Result:
    method, device, images = METHODS[name], setup.device, setup.images
    benchmark = stream.benchmark(augment, to_float) if images else stream.benchmark()
    if checkpoint and checkpoint.exists():
        run = Run.load(checkpoint, stream.inputs)
    else:
        strategy = method.strategy(setup)
        strategy.evaluator.metrics.append(StreamAccuracy())
        run = Run(strategy)
    strategy, start = run.strategy, time.perf_counter() - run.seconds
    # The base network is already trained, or the frozen methods have no network to train.
    base_done = recipe.base is not None or (not method.trains and recipe.backbone == "none")
    for index in progress(range(len(run.accuracies), len(stream.sizes)), name):
        skip = base_done if index == 0 else not method.trains
        strategy.train_epochs = 0 if skip else recipe.step.epochs
        # iCaRL's binary cross-entropy refuses autocast.
        with mixed_precision(device if method.allows_autocast else torch.device("cpu")):
            strategy.train(benchmark.train_stream[index])
        strategy.eval(benchmark.test_stream[: index + 1])
        run.accuracies.append(100 * float(strategy.evaluator.metrics[-1].result()))
        run.seconds = time.perf_counter() - start
        if checkpoint:
            run.save(checkpoint, stream.inputs)
    if checkpoint:
        checkpoint.unlink()
    exemplar_bytes = method.replays * setup.settings.exemplars * stream.inputs[0].nbytes
    scores = {
        "final_accuracy": run.accuracies[-1],
        "average_accuracy": sum(run.accuracies) / len(run.accuracies),
        "accuracies": run.accuracies,
        "bytes_per_class": method.bytes_per_class(setup, strategy) + exemplar_bytes,
    }
    classes = torch.tensor(stream.sizes).cumsum(0).tolist()
    return Result(name, run.seconds, scores, {"classes": classes})


@contextmanager
def without_avalanche_warnings() -> Iterator[None]:
    """Avalanche warns of its own deprecated calls, and resets the filters to do so."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for warning in caught:
        if "HDFA" in str(warning.message):
            warnings.warn(warning.message, stacklevel=3)
