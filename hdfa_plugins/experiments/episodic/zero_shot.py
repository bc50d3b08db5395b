"""Zero-shot and generalised zero-shot comparisons on cached features."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.messages import Table
from hdfa_plugins.data import ZeroShotSet
from hdfa_plugins.episodic.attributes import AttributeRegression
from hdfa_plugins.experiments.episodic.comparison import REFERENCE, plot_arrays
from hdfa_plugins.experiments.episodic.features import make_taskset
from hdfa_plugins.experiments.results import Result, check_methods, comparing
from hdfa_plugins.experiments.variants import VARIANTS
from hdfa_plugins.learn2learn import ZeroShotEvaluation, ZeroShotLearner, ZeroShotTasks
from hdfa_plugins.learn2learn._encoder import Encoder
from hdfa_plugins.learn2learn._zero_shot import evaluate, samples_of

# Each is made from the features' width.
BASELINES = Table(
    "baseline",
    {
        "ridge": partial(AttributeRegression, whiten=False),
        "whitened": partial(AttributeRegression, whiten=True),
    },
)
METHODS = (*VARIANTS, *BASELINES)
_HELD_OUT_WAYS, _QUERIES = 10, 10


class _Parts(NamedTuple):
    train: ZeroShotTasks
    val: ZeroShotTasks
    test_unseen: ZeroShotTasks
    test_seen: ZeroShotTasks


def run_zero_shot(
    data: ZeroShotSet,
    *,
    methods: Sequence[str] = METHODS,
    seed: int = 0,
    device: torch.device | str = "cpu",
    changes: Mapping[str, Any] | None = None,
) -> list[Result]:
    """Run each method on the same split. Differences are to `whitened`, if it is among them."""
    check_methods(methods, METHODS)
    settings = {name: own.settings("zeroshot", seed, changes) for name, own in VARIANTS.items()}
    parts = _Parts(*(_tasks(data, part, seed) for part in _Parts._fields))
    evaluations = {}

    def run(method: str) -> Result:
        start, extras = time.perf_counter(), {}
        if method in settings:
            learner = ZeroShotLearner(settings=settings[method], device=device)
            evaluations[method] = learner.fit(*parts[:2]).evaluate(*parts[2:])
            trace: list[Tensor] = []
            with torch.no_grad(), full_precision(torch.device(device)):
                fitted = learner._core.estimate(parts.test_unseen.attributes.to(device), trace)
            extras = plot_arrays([fitted], [trace])
        else:
            with full_precision(torch.device(device)):
                evaluations[method] = _baseline(parts, method, Encoder(device=device))
        return Result(method, time.perf_counter() - start, {}, extras)

    with comparing(methods, run) as results:
        for result in results:
            ours, scores = evaluations[result.method], result.scores
            scores |= {key: getattr(ours, key) for key in ("t1", "unseen", "seen", "harmonic")}
            if reference := evaluations.get(REFERENCE):
                scores["difference"], scores["difference_ci95"] = ours.difference(reference)
                gain = ours.difference(reference, "harmonic")
                scores["harmonic_difference"], scores["harmonic_difference_ci95"] = gain
    return results


def _tasks(data: ZeroShotSet, part: str, seed: int) -> ZeroShotTasks:
    rows = getattr(data, part)
    ways = max(2, min(_HELD_OUT_WAYS, len(data.labels[rows].unique()) // 4))
    taskset = make_taskset(data.features, data.labels, data.class_names, rows, ways, None)
    attributes = dict(zip(data.class_names, data.attributes, strict=True))
    queries = min(_QUERIES, int(data.labels[rows].unique(return_counts=True)[1].min()))
    try:
        return ZeroShotTasks(taskset, attributes, queries=queries, seed=seed)
    except ValueError as error:
        raise ValueError(f"In the {part} classes: {error}") from error


def _baseline(parts: _Parts, name: str, encoder: Encoder) -> ZeroShotEvaluation:
    """Cosine to the regressed means, with every choice made as HDFA makes its own."""
    seen, novel = samples_of(encoder, parts.train), samples_of(encoder, parts.val)
    model = BASELINES[name](seen.features.shape[1]).to(encoder.device)
    held_out = model.fit_most(seen)
    model.choose(held_out, novel)
    model.validate(held_out, novel)
    model.fit(seen.join(novel))
    return evaluate(model, encoder, [*parts.train.classes, *parts.val.classes], *parts[2:])
