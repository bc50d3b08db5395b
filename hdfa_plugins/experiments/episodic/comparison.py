"""Few-shot and open-set comparisons: every method on the same episodes of the same features."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.messages import check_counts, check_rate
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.core.meta_training import UNKNOWN
from hdfa_plugins.data import ClassSplit, FeatureSet
from hdfa_plugins.episodic.learner import Fitted
from hdfa_plugins.experiments.episodic.baselines import BASELINES, Baseline, Own, WhitenedTogether
from hdfa_plugins.experiments.episodic.features import Remembering, SharedFeatures, make_taskset
from hdfa_plugins.experiments.fingerprints import code_digest, fingerprint
from hdfa_plugins.experiments.results import Result, check_methods, comparing
from hdfa_plugins.experiments.variants import VARIANTS
from hdfa_plugins.layers.search import Wanted
from hdfa_plugins.learn2learn import Evaluation, FewShotLearner, FewShotTasks, OpenSetTasks
from hdfa_plugins.learn2learn._encoder import Encoder
from hdfa_plugins.learn2learn._episodes import Count
from hdfa_plugins.learn2learn._evaluation import evaluate
from hdfa_plugins.learn2learn._few_shot import validation_batches
from hdfa_plugins.learn2learn._layers import best_layers, few_shot_merit
from hdfa_plugins.learn2learn._learner import refuse_overlap

METHODS = (*VARIANTS, *BASELINES)
REFERENCE = "whitened"
_LONG = 1000  # steps of meta-training


class SplitTasks(NamedTuple):
    train: FewShotTasks
    val: FewShotTasks
    test: FewShotTasks


@dataclass(frozen=True)
class Comparison:
    tasks: SplitTasks
    backbone: nn.Module | None = None
    seed: int = 0
    false_rejection: float = 0.05
    device: torch.device | str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)  # to HDFA's settings
    transductive: bool = False  # whether HDFA and `whitened` each get a second row, so answered
    brief: bool = True  # as in `Variant.settings`
    layers: Wanted = "auto"  # of the backbone, which every method reads
    checkpoints: Path | None = None  # Long meta-training goes on from its last check, given a name.

    def results(self, methods: Mapping[str, str | Own]) -> list[Result]:
        """Differences are to `whitened`, if it is among the methods."""
        check_rate(self.false_rejection)
        rows = {name: (method, False) for name, method in methods.items()}
        if self.transductive or self.changes.get("transductive"):
            able = {n: m for n, m in methods.items() if m == REFERENCE or m in list(VARIANTS)}
            if not able:
                raise ValueError(
                    f"Only HDFA and {REFERENCE} can be transductive. Name one of them."
                )
            rows |= {f"{name}-transductive": (method, True) for name, method in able.items()}
        if self.backbone is None:
            if self.layers and self.layers != "auto":
                raise ValueError("layers names submodules, but there is no backbone. Leave it out.")
            return self._scored(rows, Encoder(None, self.device), time.perf_counter)
        shared = SharedFeatures(self.backbone, self.device)
        on_features = replace(self, tasks=SplitTasks(*map(shared.of, self.tasks)))
        encoder, (train, val, test) = Remembering(shared.encoder.device), on_features.tasks
        found = shared.encoder.find_layers(self.tasks.train, self.layers)
        if found and self.layers == "auto":
            read: Any = *encoder.classes(train), validation_batches(encoder, val)
            with encoder.autocast_backbone_only():
                shared.keep_layers(best_layers(found, partial(few_shot_merit, *read)))
            encoder = Remembering(encoder.device)
        # No method is charged for what all of them share.
        encoder.classes(train)
        validation_batches(encoder, val)
        encoder.batches(test, len(test))
        return on_features._scored(rows, encoder, lambda: time.perf_counter() - shared.seconds)

    def _scored(
        self,
        rows: Mapping[str, tuple[str | Own, bool]],
        encoder: Encoder,
        clock: Callable[[], float],
    ) -> list[Result]:
        """Each of the `rows` is a method, and whether its queries inform each other."""
        evaluations: dict[str, Evaluation] = {}
        fitted = cache(partial(self._learner, encoder))

        def run(name: str) -> Result:
            (method, together), start, extras = rows[name], clock(), {}
            if isinstance(method, Own):
                evaluation = run_baseline(
                    lambda *_: method, self.tasks, encoder, self.false_rejection
                )
            elif method in BASELINES:
                make = WhitenedTogether if together else BASELINES[method]
                evaluation = run_baseline(make, self.tasks, encoder, self.false_rejection)
            else:
                learner = fitted(method)
                learner._core.settings = replace(learner.settings, transductive=together)
                evaluation = learner.evaluate(self.tasks.test)
                extras = {} if together else _inner_workings(learner, self.tasks.test)
            if self.tasks.test.unknown:
                extras["unknown_scores"] = evaluation.unknown_scores.numpy()
                extras["is_unknown"] = evaluation.is_unknown.numpy()
            evaluations[name] = evaluation
            return Result(name, clock() - start, {}, extras)

        with comparing(list(rows), run) as results:
            references = (own for n, own in evaluations.items() if rows[n] == (REFERENCE, False))
            reference = next(references, None)
            for result in results:
                result.scores.update(scores_of(evaluations[result.method], reference))
        return results

    def _learner(self, encoder: Encoder, method: str) -> FewShotLearner:
        task = "openset" if self.tasks.test.unknown else "fewshot"
        settings = VARIANTS[method].settings(task, self.seed, self.changes, self.brief)
        learner = FewShotLearner(settings=settings, transductive=False)
        learner._encoder = encoder
        if self.checkpoints and settings.meta_steps >= _LONG:
            name = f"{self.checkpoints.name}-{fingerprint(settings)}.safetensors"
            learner._checkpoint = self.checkpoints.with_name(name)
        rate = self.false_rejection if self.tasks.val.unknown else None
        return learner.fit(self.tasks.train, self.tasks.val, false_rejection=rate)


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
    skew: float | None = None,
    seed: int = 0,
    cache: Path | None = None,
    **options: Any,
) -> list[Result]:
    """A `Comparison` on cached features, which takes the other `options`."""
    check_methods(methods, METHODS)
    shape = open_set, ways, shots, queries
    tasks, checkpoints = split_tasks(data, split, *shape, episodes, seed, skew), None
    if cache:
        name = fingerprint(data.features, data.labels, split, shape, code_digest())
        checkpoints = cache / f"running-{name}"
    comparison = Comparison(tasks, seed=seed, checkpoints=checkpoints, **options)
    return comparison.results({name: name for name in methods})


def split_tasks(
    data: FeatureSet,
    split: ClassSplit,
    open_set: bool,
    ways: int = 5,
    shots: int = 1,
    queries: int = 15,
    episodes: int = 2000,
    seed: int = 0,
    skew: float | None = None,
) -> SplitTasks:
    check_counts(2, ways=ways)
    check_counts(1, shots=shots, queries=queries, episodes=episodes)
    names = [[data.class_names[label] for label in part] for part in split]
    for first, second in ((0, 1), (0, 2), (1, 2)):
        parts = f"{split._fields[first]} and {split._fields[second]}"
        refuse_overlap(names[first], names[second], parts)
    rows = (torch.isin(data.labels, torch.tensor(part)).nonzero()[:, 0] for part in split)
    samples = data.features, data.labels, data.class_names
    sources = [make_taskset(*samples, own, ways, shots + queries) for own in rows]
    return wrap(sources, open_set, shots, seed, episodes, skew, ways=ways, queries=queries)


def wrap(
    sources: Sequence[Any],
    open_set: bool,
    shots: Count,
    seed: int,
    episodes: int | None,
    skew: float | None,
    **options: Any,
) -> SplitTasks:
    """From three Tasksets or data sets. `episodes` and `skew` are of the test classes alone."""
    wrapper, tasks = OpenSetTasks if open_set else FewShotTasks, []
    for index, (part, source) in enumerate(zip(SplitTasks._fields, sources, strict=True)):
        own: Any = {"episodes": episodes, "skew": skew} if part == "test" else {}
        try:
            tasks.append(wrapper(source, shots, seed=3 * seed + index, **options, **own))
        except ValueError as error:
            raise ValueError(f"In the {part} classes: {error}") from error
    return SplitTasks(*tasks)


@torch.no_grad()
def run_baseline(
    make: Baseline, tasks: SplitTasks, encoder: Encoder, false_rejection: float = 0.05
) -> Evaluation:
    """A baseline gets the base features and the validation episodes that HDFA gets."""
    with encoder.autocast_backbone_only(), seeded(tasks.test.seed, encoder.device):
        validation = validation_batches(encoder, tasks.val)
        method, threshold = make(*encoder.classes(tasks.train), validation), math.inf
        if tasks.val.unknown:
            known = [
                method(b.support, b.query, b.mask).unknown[b.labels != UNKNOWN] for b in validation
            ]
            threshold = float(torch.cat(known).cpu().quantile(1 - false_rejection))
        return evaluate(
            method,
            encoder,
            tasks.test,
            lambda b: torch.full((len(b.query),), threshold, device="cpu"),
        )


def scores_of(evaluation: Evaluation, reference: Evaluation | None) -> dict[str, float]:
    scores = {"accuracy": evaluation.accuracy, "ci95": evaluation.ci95}
    if reference is not None:
        scores["difference"], scores["difference_ci95"] = evaluation.difference(reference)
    if evaluation.auroc is not None:
        scores |= {key: getattr(evaluation, key) for key in ("auroc", "auroc_ci95")}
        if reference is not None:
            gain = evaluation.difference(reference, "auroc")
            scores["auroc_difference"], scores["auroc_difference_ci95"] = gain
        scores |= {key: getattr(evaluation, key) for key in ("false_rejection", "detection")}
    # One episode has no interval, and JSON has no NaN.
    return {key: value if math.isfinite(value) else None for key, value in scores.items()}  # type: ignore[misc]


def plot_arrays(fits: Sequence[Fitted], traces: Sequence[list[Tensor]]) -> dict[str, Any]:
    """The mean loss at each inner step, and each class's distance from the origin."""
    none = torch.zeros(0, 1)
    real = [fit.distributions.real.prototype for fit in fits]
    synthetic = [
        none if (s := fit.distributions.synthetic) is None else s.prototype for fit in fits
    ]
    losses = torch.tensor([[float(step.mean()) for step in trace] for trace in traces])
    return {"inner_losses": losses.mean(0).numpy()} | {
        name: torch.cat([2 * p.norm(dim=-1).flatten() for p in prototypes]).cpu().numpy()
        for name, prototypes in (("real_radii", real), ("synthetic_radii", synthetic))
    }


@torch.no_grad()
def _inner_workings(learner: FewShotLearner, tasks: FewShotTasks) -> dict[str, Any]:
    batches = list(learner._encoder.batches(tasks, min(len(tasks), 100)))
    traces: list[list[Tensor]] = [[] for _ in batches]
    fits = [
        learner._core.fit(b.support, b.mask, trace=t) for b, t in zip(batches, traces, strict=True)
    ]
    return plot_arrays(fits, traces)
