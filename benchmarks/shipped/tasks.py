"""Tasks of every shape, made by the code that users fit with.

Neither the statistics nor the weights in the ball depend on the shipped flows, so each task is
prepared once and trained on many times.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.shipped.generated import as_table, generate, log_uniform
from benchmarks.shipped.sources import SOURCES, Labelled
from hdfa_plugins import HyperbolicClassifier, Settings
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.method.ball.estimator import Estimator
from hdfa_plugins.method.meta_training import UNKNOWN
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.statistics.embedding import ROOT_SOFTNESS, root, suits_root
from hdfa_plugins.method.statistics.metric import BaseMetric
from hdfa_plugins.method.statistics.moments import Moments, by_label
from hdfa_plugins.tasks.episodic.learner import EpisodicLearner
from hdfa_plugins.tasks.episodic.support import SupportFrame

_QUERIES = 240  # of known classes, a task
_EPISODES = 6  # a batch
# How often each source is drawn, against 1 for the others.
_SHARES = {"cifar-resnet18": 5, "banking-minilm": 2, "clinc-minilm": 2, "cifar-dinov2": 1.5}


class Task(NamedTuple):
    data_set: str
    moments: Moments
    kappa: Tensor
    weights: tuple[Tensor, Tensor]  # without and with the augmentation loss
    queries: Tensor  # (..., N, d)
    labels: Tensor  # (N,)


class Tasks:
    """Task i depends on the sources and on i alone. A tenth of each class is never drawn."""

    def __init__(self, sources: Mapping[str, Labelled]) -> None:
        self.classes = {
            name: [x[rows[~is_validation(len(rows))]] for rows in by_label(labels).values()]
            for name, (x, labels) in sources.items()
        }

    @torch.no_grad()
    def __getitem__(self, index: int) -> Task:
        random = Random(index)
        with seeded(index):
            name = random.choices(list(self.classes), [_SHARES.get(n, 1) for n in self.classes])[0]
            classes = random.sample(self.classes[name], len(self.classes[name]))
            kind = random.random()
            if kind < 0.27:
                return _generated(random)
            if kind < 0.42:
                return _episodes(random, SOURCES[name].data_set, classes, with_base=kind < 0.36)
            return _real(random, SOURCES[name].data_set, classes)


def is_validation(count: int) -> Tensor:
    return torch.arange(count) % 10 == 9


def _counts(random: Random, classes: int, most: int) -> list[int]:
    few = random.choice([1, 1, 1, 2, 3, 5, 5, 5, 10, 20])
    many = most if random.random() < 0.5 else log_uniform(random, 15, max(15, most))
    base = max(1, round(classes * random.uniform(0.2, 0.9)))
    shapes: list[Sequence[float]] = [
        [few] * classes,
        [many] * base + [few] * (classes - base),
        [many ** (1 - k / (classes - 1)) for k in range(classes)],
        [many] * classes,
        [many * log_uniform(random, 0.25, 1) for _ in range(classes)],
    ]
    return [max(1, min(most, round(n))) for n in random.choices(shapes, [5, 7, 3, 3, 2])[0]]


def _real(random: Random, data_set: str, classes: list[Tensor]) -> Task:
    most = min(120, len(classes) * 4 // 5)
    count = round(
        log_uniform(random, 2, 40) if random.random() < 0.55 else random.uniform(30, most)
    )
    if len(classes) > 500 and random.random() < 0.12:
        count = round(log_uniform(random, 150, len(classes) - 30))
    count = min(count, len(classes) - 10)
    sizes = _counts(random, count, max(len(x) for x in classes) * 9 // 10)
    chosen = [x[torch.randperm(len(x))] for x in classes[: count + 30]]
    lengths = [len(x) for x in chosen]
    return _fitted(data_set, list(_altered(random, torch.cat(chosen)).split(lengths)), sizes)


def _altered(random: Random, x: Tensor) -> Tensor:
    """The same samples as another backbone, or a table, might give them."""
    choice, dim = random.random(), x.shape[1]
    if choice < 0.15 or (dim > 1000 and choice > 0.5):
        return x[:, torch.randperm(dim)[: round(log_uniform(random, min(16, dim), min(dim, 800)))]]
    if choice < 0.35:
        rank = min(dim, len(x), round(log_uniform(random, 2, 256)))
        leading = torch.pca_lowrank(x, rank)[2]
        mixed = x @ leading @ torch.linalg.qr(torch.randn(rank, rank)).Q
        return as_table(random, mixed) if rank < 64 and random.random() < 0.4 else mixed
    return x


def _generated(random: Random) -> Task:
    count = round(log_uniform(random, 2, 30 if random.random() < 0.93 else 1000))
    sizes = _counts(random, count, min(500, 20_000 // count))
    spare = max(2, _QUERIES // count)
    unknown = [20] * random.choice([1, 2, 4])
    return _fitted("generated", generate(random, [n + spare for n in sizes] + unknown), sizes)


def _fitted(data_set: str, classes: list[Tensor], sizes: list[int]) -> Task:
    """The first classes are learned, from `sizes` samples. The others give unknown queries."""
    known, each = classes[: len(sizes)], max(1, min(40, round(_QUERIES / len(sizes))))
    support = [x[: min(n, len(x) - 2)] for x, n in zip(known, sizes, strict=False)]
    queries = [x[len(own) :][:each] for x, own in zip(known, support, strict=True)]
    labels = [k for k, own in enumerate(queries) for _ in own]
    others = torch.cat(classes[len(sizes) :])
    queries.append(others[torch.randperm(len(others))[: _QUERIES // 3]])
    labels += [UNKNOWN] * len(queries[-1])

    model = Model(HyperbolicClassifier(known[0].shape[1]), Settings(probes=0))
    model.settle(torch.cat(support)[:: 1 + sum(sizes) // 2000])
    model.statistics.add(enumerate(map(model.embed, support)))
    model.reframe()
    moments = model.moments()
    assert moments.basis is not None
    placed = model.place(model.embed(torch.cat(queries))) @ moments.basis
    return _task(data_set, model.estimator, moments._replace(basis=None), placed, labels)


def _episodes(random: Random, data_set: str, classes: list[Tensor], with_base: bool) -> Task:
    dim, ways = min(640, classes[0].shape[1]), random.choice([2, 3, 5, 5, 5, 5, 10, 20, 30])
    shots, each = random.choice([1, 1, 1, 2, 3, 5, 5, 10]), max(1, min(6, 50 // ways))
    novel, base = classes[: ways + 15], classes[ways + 15 :][: random.choice([20, 60, 60, 300])]
    drawn = torch.stack(
        [
            x[torch.randperm(len(x))[: shots + each], :dim]
            for _ in range(_EPISODES)
            for x in random.sample(novel, ways + min(ways, 5))
        ]
    ).unflatten(0, (_EPISODES, -1))
    support, queries = drawn[:, :ways, :shots], drawn[:, :, shots:].flatten(1, 2)
    labels = [k if k < ways else UNKNOWN for k in range(drawn.shape[1]) for _ in range(each)]
    if with_base:
        metric, base = BaseMetric(dim), [x[:150, :dim] for x in base]
        metric.fit(torch.cat(base), torch.repeat_interleave(torch.tensor([len(x) for x in base])))
        metric.adjust(random.choice([0.5, 1, 2, 4, 8]), random.choice([0, 0, 0.5, 1, 1.5]))
        samples = metric(support.flatten(1, 2)).view(support.shape)
        moments, queries = Moments.from_samples(samples, metric.spectrum), metric(queries)
    else:
        if suits_root(support):
            softness = ROOT_SOFTNESS * support.mean((1, 2, 3))[:, None, None]
            support, queries = root(support, softness[..., None]), root(queries, softness)
        frame, moments = SupportFrame.of(support, None, may_normalise=False)
        queries = frame(queries)
    return _task(data_set, _episodic_estimator(dim), moments, queries, labels)


@cache
def _episodic_estimator(dim: int) -> Estimator:
    return EpisodicLearner(dim, Settings.episodic(meta_steps=0)).estimator


def _task(
    data_set: str, estimator: Estimator, moments: Moments, queries: Tensor, labels: list[int]
) -> Task:
    estimate, count = estimator.estimate(moments), moments.mean.shape[-2]
    plain = estimator.starting_weights(moments, estimate, estimate.real)
    weights = plain, estimator.fit(moments, estimate)[..., :count, :]
    return Task(data_set, moments, estimate.kappa, weights, queries, torch.tensor(labels))
