"""Few-shot and open-set comparisons on cached features."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hdfa_plugins.data import ClassSplit, FeatureSet
from hdfa_plugins.experiments.episode_baselines import BASELINES
from hdfa_plugins.experiments.results import Result, check_methods, comparing
from hdfa_plugins.experiments.tasksets import make_taskset
from hdfa_plugins.experiments.training import code_digest, fingerprint
from hdfa_plugins.experiments.variants import VARIANTS
from hdfa_plugins.learn2learn import Evaluation, FewShotLearner, FewShotTasks, OpenSetTasks
from hdfa_plugins.learn2learn._encoder import Encoder
from hdfa_plugins.learn2learn._evaluation import evaluate
from hdfa_plugins.learn2learn._few_shot import VALIDATION_EPISODES
from hdfa_plugins.learn2learn._learner import refuse_overlap
from hdfa_plugins.learn2learn._tasks import check_counts
from hdfa_plugins.tasks.episodic.learner import UNKNOWN, Fitted
from hdfa_plugins.tasks.episodic.rejection import check_rate

METHODS = (*VARIANTS, *BASELINES)
REFERENCE = "whitened"
_LONG = 1000  # steps of meta-training


class SplitTasks(NamedTuple):
    train: FewShotTasks
    val: FewShotTasks
    test: FewShotTasks


def run_episodes(
    data: FeatureSet,
    split: ClassSplit,
    *,
    open_set: bool = False,
    methods: Sequence[str] = METHODS,
    ways: int = 5,
    shots: int = 1,
    queries: int = 15,
    episodes: int = 2000,
    seed: int = 0,
    false_rejection: float = 0.05,
    device: torch.device | str = "cpu",
    changes: Mapping[str, Any] | None = None,
    cache: Path | None = None,
    brief: bool = True,
) -> list[Result]:
    """Run each method on the same episodes. Differences are to `whitened`, if it is among them.

    With a `cache`, long meta-training goes on from its last check. `Variant.settings` explains
    `brief`.
    """
    check_methods(methods, METHODS)
    check_rate(false_rejection)
    task = "openset" if open_set else "fewshot"
    settings = {name: own.settings(task, seed, changes, brief) for name, own in VARIANTS.items()}
    tasks = split_tasks(data, split, open_set, ways, shots, queries, episodes, seed)
    evaluations = {}

    def run(method: str) -> Result:
        start, extras = time.perf_counter(), {}
        if method in BASELINES:
            evaluation = run_baseline(method, tasks, false_rejection, device)
        else:
            learner = FewShotLearner(settings=settings[method], device=device)
            if cache and learner.settings.meta_steps >= _LONG:
                shape = (open_set, ways, shots, queries, seed)
                what = (data.features, data.labels, split, shape, learner.settings)
                name = fingerprint(*what, code_digest())
                learner._checkpoint = cache / f"running-{name}.safetensors"
            learner.fit(tasks.train, tasks.val, false_rejection=false_rejection)
            evaluation, extras = learner.evaluate(tasks.test), _inner_workings(learner, tasks.test)
        if open_set:
            extras["unknown_scores"] = evaluation.unknown_scores.numpy()
            extras["is_unknown"] = evaluation.is_unknown.numpy()
        evaluations[method] = evaluation
        return Result(method, time.perf_counter() - start, {}, extras)

    with comparing(methods, run) as results:
        for result in results:
            result.scores.update(scores_of(evaluations[result.method], evaluations.get(REFERENCE)))
    return results


def split_tasks(
    data: FeatureSet,
    split: ClassSplit,
    open_set: bool,
    ways: int = 5,
    shots: int = 1,
    queries: int = 15,
    episodes: int = 2000,
    seed: int = 0,
) -> SplitTasks:
    check_counts(2, ways=ways)
    check_counts(1, shots=shots, queries=queries, episodes=episodes)
    names = [[data.class_names[label] for label in part] for part in split]
    for first, second in ((0, 1), (0, 2), (1, 2)):
        parts = f"{split._fields[first]} and {split._fields[second]}"
        refuse_overlap(names[first], names[second], parts)
    wrapper, tasks = OpenSetTasks if open_set else FewShotTasks, []
    for index, (part, classes) in enumerate(split._asdict().items()):
        rows = torch.isin(data.labels, torch.tensor(classes)).nonzero()[:, 0]
        taskset = make_taskset(
            data.features, data.labels, data.class_names, rows, ways, shots + queries
        )
        options = {"ways": ways, "queries": queries, "seed": 3 * seed + index}
        try:
            tasks.append(
                wrapper(taskset, shots, episodes=episodes if part == "test" else None, **options)
            )
        except ValueError as error:
            raise ValueError(f"In the {part} classes: {error}") from error
    return SplitTasks(*tasks)


@torch.no_grad()
def run_baseline(
    name: str,
    tasks: SplitTasks,
    false_rejection: float = 0.05,
    device: torch.device | str | None = None,
    backbone: torch.nn.Module | None = None,
) -> Evaluation:
    """A baseline gets the base features and the validation episodes that HDFA gets."""
    encoder = Encoder(backbone, device)
    with encoder.autocast_backbone_only():
        validation = list(encoder.batches(tasks.val, min(len(tasks.val), VALIDATION_EPISODES)))
        method, threshold = BASELINES[name](*encoder.classes(tasks.train), validation), math.inf
        if tasks.val.unknown:
            known = [method(b.support, b.query).unknown[b.labels != UNKNOWN] for b in validation]
            threshold = float(torch.cat(known).cpu().quantile(1 - false_rejection))
        return evaluate(method, encoder, tasks.test, threshold)


def scores_of(evaluation: Evaluation, reference: Evaluation | None) -> dict[str, float]:
    scores = {"accuracy": evaluation.accuracy, "ci95": evaluation.ci95}
    if reference is not None:
        scores["difference"], scores["difference_ci95"] = evaluation.difference(reference)
    if evaluation.auroc is not None:
        scores["auroc"] = evaluation.auroc
        if reference is not None:
            gain = evaluation.difference(reference, "auroc")
            scores["auroc_difference"], scores["auroc_difference_ci95"] = gain
        scores |= {key: getattr(evaluation, key) for key in ("false_rejection", "detection")}
    # One episode has no interval, and JSON has no NaN.
    return {key: value if math.isfinite(value) else None for key, value in scores.items()}  # type: ignore[misc]


def plot_arrays(fits: Sequence[Fitted], traces: Sequence[list[Tensor]]) -> dict[str, Any]:
    """The mean loss at each inner step, and each class's distance from the origin."""
    none = torch.zeros(0, 1)
    real = [fit.estimate.real.prototype for fit in fits]
    synthetic = [none if (s := fit.estimate.synthetic) is None else s.prototype for fit in fits]
    losses = torch.tensor([[float(step.mean()) for step in trace] for trace in traces])
    return {"inner_losses": losses.mean(0).numpy()} | {
        name: torch.cat([2 * p.norm(dim=-1).flatten() for p in prototypes]).cpu().numpy()
        for name, prototypes in (("real_radii", real), ("synthetic_radii", synthetic))
    }


@torch.no_grad()
def _inner_workings(learner: FewShotLearner, tasks: FewShotTasks) -> dict[str, Any]:
    batches = list(learner._encoder.batches(tasks, min(len(tasks), 100)))
    traces: list[list[Tensor]] = [[] for _ in batches]
    fits = [learner._core.fit(b.support, trace=t) for b, t in zip(batches, traces, strict=True)]
    return plot_arrays(fits, traces)
