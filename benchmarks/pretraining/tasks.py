"""Tasks of every shape, made by the code that users fit with.

The statistics do not depend on the ODEs, so each task is prepared once and trained on many times.
"""

import warnings
from collections.abc import Mapping, Sequence
from itertools import pairwise
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.pretraining.generated import as_table, generate, log_uniform
from benchmarks.pretraining.networks import Labelled, fitted_count
from benchmarks.pretraining.sources import Source
from hdfa_plugins import Settings
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.classifier.inputs import Arrival, Rows
from hdfa_plugins.core.meta_training import UNKNOWN
from hdfa_plugins.core.preprocessing import bound
from hdfa_plugins.core.statistics import Moments, by_label
from hdfa_plugins.episodic.attributes import Samples
from hdfa_plugins.episodic.base_classes import BaseMetric
from hdfa_plugins.episodic.support import SupportFrame
from hdfa_plugins.episodic.zero_shot import AttributeLearner, zero_shot_settings

_QUERIES = 240  # of known classes, a task
# One task in six has large classes, from sources with so many samples.
_EVERY_LARGE = 6
_LARGE = 30
_EPISODES = 6  # a batch


class Task(NamedTuple):
    moments: Moments
    queries: Tensor  # (..., N, d)
    labels: Tensor  # (N,)
    kind: str  # "incremental", "episodic" or "zero-shot"


class Tasks:
    """Task i depends on the sources and on i alone. A tenth of each class is never drawn."""

    def __init__(self, sources: Mapping[Source, Labelled]) -> None:
        self.classes: dict[Source, list[Tensor]] = {}
        for source, (features, labels) in sources.items():
            x, groups = source.view(features), by_label(labels).values()
            self.classes[source] = [x[rows[~is_validation(len(rows))]] for rows in groups]

    @torch.no_grad()
    def __getitem__(self, index: int) -> Task:
        random = Random(index)
        with seeded(index):
            if index % _EVERY_LARGE == _EVERY_LARGE - 1:
                return self._large(random)
            source, kind = _some_source(random, list(self.classes)), random.random()
            classes = random.sample(self.classes[source], len(self.classes[source]))
            if kind < 0.26:
                return _generated(random)
            if kind < 0.44:
                return _episodes(random, classes, with_base=kind < 0.38)
            if kind < 0.47 and classes[0].shape[1] > 100:
                return _zero_shot(random, classes)
            return _real(random, classes, source.half_trained)

    def _large(self, random: Random) -> Task:
        """Many large classes. Little is to be gained on those, so they take many queries."""
        large = [source for source, classes in self.classes.items() if len(classes[0]) >= _LARGE]
        source = _some_source(random, large or list(self.classes))
        half_trained, classes = source.half_trained, self.classes[source]
        chosen = [
            _shuffled(x, half_trained) for x in random.sample(classes, min(110, len(classes)))
        ]
        count, most = random.randint(len(chosen) // 4, len(chosen) - 4), max(map(len, chosen))
        sizes = [fitted_count(most) if half_trained else most * 9 // 10] * count
        if random.random() < 0.35:
            scarce = round(count * random.uniform(0.2, 0.6))
            sizes[:scarce] = [random.choice([1, 5, 5, 20])] * scarce
        if random.random() < 0.3:
            chosen = list(_altered(random, torch.cat(chosen)).split(list(map(len, chosen))))
        return _fitted(chosen, sizes, 3 * _QUERIES)


def _some_source(random: Random, sources: list[Source]) -> Source:
    return random.choices(sources, [source.weight for source in sources])[0]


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


def _real(random: Random, classes: list[Tensor], half_trained: bool) -> Task:
    most = min(120, len(classes) * 4 // 5)
    count = round(
        log_uniform(random, 2, 40) if random.random() < 0.55 else random.uniform(30, most)
    )
    if len(classes) > 500 and random.random() < 0.12:
        count = round(log_uniform(random, 150, len(classes) - 30))
    count = min(count, len(classes) - 10)
    chosen = [_shuffled(x, half_trained) for x in classes[: count + 30]]
    if not half_trained and count >= 4 and random.random() < 0.15:
        # Classes that are really several.
        groups = random.randint(2, count // 2)
        ends = [0, *sorted(random.sample(range(1, count), groups - 1)), count]
        merged = [_shuffled(torch.cat(chosen[a:b]), False)[:1000] for a, b in pairwise(ends)]
        chosen, count = merged + chosen[count:], groups
    most = max(map(len, chosen[:count]))
    sizes, lengths = (
        _counts(random, count, fitted_count(most) if half_trained else most * 9 // 10),
        list(map(len, chosen)),
    )
    altered = list(_altered(random, torch.cat(chosen)).split(lengths))
    return _fitted(altered, sizes)


def _shuffled(x: Tensor, half_trained: bool) -> Tensor:
    """If the network is `half_trained`, the samples that it may have fitted stay first."""
    parts = x.tensor_split([fitted_count(len(x)) * half_trained])
    return torch.cat([part[torch.randperm(len(part))] for part in parts])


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
    count = round(log_uniform(random, *((2, 30) if random.random() < 0.85 else (30, 1500))))
    sizes = _counts(random, count, min(500, 20_000 // count))
    spare = max(2, _QUERIES // count)
    unknown = [20] * random.choice([1, 2, 4])
    return _fitted(generate(random, [n + spare for n in sizes] + unknown), sizes)


def _fitted(classes: list[Tensor], sizes: list[int], asked: int = _QUERIES) -> Task:
    """The first classes are learned, from `sizes` samples. The others give unknown queries."""
    known, each = classes[: len(sizes)], max(1, min(40, round(asked / len(sizes))))
    support = [
        x[: min(n, len(x) - max(2, len(x) // 12))] for x, n in zip(known, sizes, strict=False)
    ]
    queries = [x[len(taught) :][-each:] for x, taught in zip(known, support, strict=True)]
    labels = [k for k, asked in enumerate(queries) for _ in asked]
    others = torch.cat(classes[len(sizes) :])
    queries.append(others[torch.randperm(len(others))[: _QUERIES // 3]])
    labels += [UNKNOWN] * len(queries[-1])

    sizes = list(map(len, support))
    owners = torch.repeat_interleave(torch.tensor(sizes))
    arrival = Arrival(Rows(torch.cat(support)), owners, None, None)
    model = arrival.new_model(Settings(probes=0))
    with warnings.catch_warnings(action="ignore"):
        arrival.enter(model, (), afresh=False)
    model.restandardise(model.statistics)
    moments = model.moments()
    assert moments.basis is not None
    placed = model.standardise(model.embed(torch.cat(queries))) @ moments.basis
    return Task(moments._replace(basis=None), placed, torch.tensor(labels), "incremental")


def _episodes(random: Random, classes: list[Tensor], with_base: bool) -> Task:
    dim, ways = min(640, classes[0].shape[1]), random.choice([2, 3, 5, 5, 5, 5, 10, 20, 30])
    ways = min(ways, len(classes) // (4 if with_base else 2))
    shots, each = random.choice([1, 1, 1, 2, 3, 5, 5, 10]), max(1, min(6, 50 // ways))
    spare = min(15, len(classes) // 6)
    novel, others = classes[: ways + spare], classes[ways + spare :]
    base = others[: random.choice([20, 60, 60, 300])]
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
        frame, moments = SupportFrame.of(support, None, may_normalise=random.random() < 0.7)
        queries = frame(queries)
    return Task(moments, queries, torch.tensor(labels), "episodic")


def _zero_shot(random: Random, classes: list[Tensor]) -> Task:
    """The attributes are the class means, seen through few dimensions, a bend and some noise."""
    classes = [_shuffled(x, False)[:60, :800] for x in classes[: random.choice([40, 60, 100])]]
    means, seen = torch.stack([x.mean(0) for x in classes]), len(classes) * 3 // 4
    means = (means - means.mean(0)) @ torch.randn(means.shape[1], random.choice([30, 80, 300]))
    attributes = (means / means.std()).tanh() + log_uniform(random, 0.2, 1) * torch.randn_like(
        means
    )
    each = max(2, _QUERIES // len(classes))
    support = [x[each:] for x in classes[:seen]]
    rows = torch.repeat_interleave(torch.tensor([len(x) for x in support]))
    learner = AttributeLearner(classes[0].shape[1], zero_shot_settings())
    learner.fit(Samples(torch.cat(support), rows, attributes[:seen]))
    learner.metric.adjust(random.choice([0.5, 1, 2, 4]), 0.0)
    moments, project = learner._span(attributes[seen:])
    queries = bound(learner.metric.rotate(torch.cat([x[:each] for x in classes])) @ project)
    labels = torch.arange(len(classes)).repeat_interleave(each)
    return Task(moments._replace(basis=None), queries, labels, "zero-shot")
