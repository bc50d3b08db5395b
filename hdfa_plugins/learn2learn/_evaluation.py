"""Scores, in percent, with 95% intervals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hdfa_plugins.core.meta_training import UNKNOWN
from hdfa_plugins.episodic.attributes import ZeroShotScores
from hdfa_plugins.episodic.learner import Batch, Method, measure
from hdfa_plugins.learn2learn._encoder import Encoder
from hdfa_plugins.learn2learn._tasks import FewShotTasks


class Interval(NamedTuple):
    mean: float
    ci95: float  # Half the width.

    @classmethod
    def of(cls, shares: Tensor) -> Self:
        """In percent, from one share for each episode or class."""
        error = float(shares.std()) / len(shares) ** 0.5 if len(shares) > 1 else math.nan
        return cls(100 * float(shares.mean()), 196 * error)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Means over episodes. The open-set fields are None where no query was unknown."""

    accuracy: float  # on the queries of known classes
    ci95: float
    auroc: float | None
    auroc_ci95: float | None
    false_rejection: float | None  # known queries above the threshold
    detection: float | None  # unknown queries above it
    per_episode: Tensor = field(repr=False)  # (episodes, 2): accuracy and AUROC, from 0 to 1
    unknown_scores: Tensor = field(repr=False)  # of every query
    is_unknown: Tensor = field(repr=False)
    _episodes: tuple = field(repr=False)  # tells these episodes from others

    def difference(self, other: "Evaluation", score: str = "accuracy") -> Interval:
        """The paired gain in "accuracy" or "auroc" over `other`, from the same episodes."""
        if self._episodes != other._episodes:
            raise ValueError("A paired difference needs two evaluations of the same episodes.")
        column = ("accuracy", "auroc").index(score)
        return Interval.of((self.per_episode - other.per_episode)[:, column])


@torch.no_grad()
def evaluate(
    method: Method, encoder: Encoder, tasks: FewShotTasks, thresholds: Callable[[Batch], Tensor]
) -> Evaluation:
    """`thresholds` gives that of each episode of a batch, which is infinite where there is none."""
    measures, scores, flags, limits = [], [], [], []
    for batch in encoder.batches(tasks, len(tasks), "Evaluating"):
        result = method(batch.support, batch.query, batch.mask)
        measures.append(measure(result, batch.labels))
        scores.append(result.unknown.flatten())
        flags.append(batch.labels.flatten() == UNKNOWN)
        if tasks.unknown:
            limits.append(thresholds(batch).repeat_interleave(batch.labels.shape[-1]))
    per_episode, score, unknown = (torch.cat(parts).cpu() for parts in (measures, scores, flags))
    accuracy, ci95 = Interval.of(per_episode[:, 0])
    auroc, auroc_ci95 = Interval.of(per_episode[:, 1]) if tasks.unknown else (None, None)
    threshold = torch.cat(limits) if limits else torch.full_like(score, math.inf)
    rejects, rejected = bool(threshold.isfinite().all()), 100.0 * (score > threshold)
    return Evaluation(
        accuracy,
        ci95,
        auroc,
        auroc_ci95,
        float(rejected[~unknown].mean()) if rejects else None,
        float(rejected[unknown].mean()) if rejects else None,
        per_episode,
        score,
        unknown,
        (tasks._identity(), len(tasks)),
    )


@dataclass(frozen=True, eq=False)
class ZeroShotEvaluation:
    """Means over classes. The generalised fields are None without samples of seen classes."""

    t1: float  # unseen classes, among the unseen
    ci95: float  # of t1, over classes
    unseen: float | None  # unseen classes, among all
    seen: float | None
    harmonic: float | None
    per_class: ZeroShotScores = field(repr=False)
    _tasks: tuple = field(default=(), repr=False)  # tells the unseen and the seen tasks from others

    @classmethod
    def of(cls, scores: ZeroShotScores, tasks: tuple = ()) -> Self:
        scores = ZeroShotScores(*(part.cpu() for part in scores))
        t1, ci95 = Interval.of(scores.t1)
        if scores.seen.isnan().all():
            return cls(t1, ci95, None, None, None, scores, tasks)
        unseen, seen, harmonic = (
            100 * float(part.nanmean()) for part in (scores.unseen, scores.seen, scores.harmonic())
        )
        return cls(t1, ci95, unseen, seen, harmonic, scores, tasks)

    def difference(self, other: "ZeroShotEvaluation", score: str = "t1") -> Interval:
        """The paired gain in "t1" or "harmonic" over `other`, with classes as the samples."""
        parts = 1 + ("t1", "harmonic").index(score)
        if self._tasks[:parts] != other._tasks[:parts]:
            raise ValueError("A paired difference needs two evaluations of the same tasks.")
        if parts == 1:
            return Interval.of(self.per_class.t1 - other.per_class.t1)
        draw = partial(torch.randint, generator=torch.Generator().manual_seed(0), device="cpu")
        draws = [draw(len(p), (2000, len(p))) for p in self.per_class]
        ours, theirs = (
            ZeroShotScores(*map(torch.take, e.per_class, draws)).harmonic() for e in (self, other)
        )
        gain = self.per_class.harmonic() - other.per_class.harmonic()
        return Interval(100 * float(gain), 196 * float((ours - theirs).std()))
