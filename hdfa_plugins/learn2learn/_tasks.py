"""Wrappers that turn a learn2learn Taskset into seeded, typed episodes."""

import math
import operator
from collections.abc import Hashable, Iterator, Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hdfa_plugins._support.messages import check_counts
from hdfa_plugins.classifier.inputs import label_array
from hdfa_plugins.core.meta_training import UNKNOWN
from hdfa_plugins.learn2learn._apart import QuerySet, digest, divide
from hdfa_plugins.learn2learn._episodes import Count, Episode, ZeroShotEpisode, checked, drawn, most
from hdfa_plugins.learn2learn._sampling import (
    Groups,
    Sampler,
    as_taskset,
    l2l_data,
    seeded_generators,
)

E = TypeVar("E")

_DEFAULT_EPISODES, _TELLING = 2000, 64


class Tasks(Dataset[E]):
    """Episode i depends on the seed and on i alone."""

    def __init__(
        self,
        taskset: Any,
        shots: int,
        ways: Count | None,
        queries: int | None,
        episodes: int | None,
        seed: int,
    ) -> None:
        ways = None if ways is None else checked(2, "ways", ways)
        check_counts(1, queries=queries, episodes=episodes)
        taskset = as_taskset(taskset, most(ways or 0), shots, queries)
        self._sampler, self.queries, self.seed = Sampler(taskset), queries, seed
        self._limit = episodes or max(0, taskset.num_tasks)
        self.classes = tuple(self._sampler.classes)
        self.ways = ways or self._sampler.ways
        self._keeps_ways = ways is None and isinstance(self.ways, tuple)  # those of each task

    def __len__(self) -> int:
        return self._limit or _DEFAULT_EPISODES

    def __iter__(self) -> Iterator[E]:
        return map(self._episode, range(len(self)))

    def __getitem__(self, index: int) -> E:
        return self._episode(range(len(self))[operator.index(index)])

    def _episode(self, index: int) -> E:
        """Training asks past the end: a set number of episodes repeats, and others are fresh."""
        with seeded_generators(self.seed, 0, index % self._limit if self._limit else index):
            return self._draw()

    def _draw(self) -> E:
        raise NotImplementedError

    def _draw_classes(self, unknown: Count | None = 0) -> tuple[Groups, int]:
        """The known classes, then the `unknown` ones or as many again, and the number of known."""
        task = self._sampler.draw(2, whole=True) if self._keeps_ways else {}
        ways = len(task) or drawn(self.ways)
        return self._sampler.draw(ways + (ways if unknown is None else drawn(unknown)), task), ways

    def _identity(self) -> tuple[Any, ...]:
        """The classes and a digest of some samples, which tell this data from other data."""
        return self.classes, digest(next(self._samples(0, None, _TELLING)))

    def _samples(self, row: int, limit: int | None, chunk: int) -> Iterator[Any]:
        """At most `limit` samples of `classes[row]`, loaded `chunk` at a time."""
        with seeded_generators(self.seed, 1, row):
            description = self._sampler.describe(self.classes[row], limit)
        for start in range(0, len(description), chunk):
            with seeded_generators(self.seed, 2, row, start):
                samples = self._sampler.load(description[start : start + chunk])
            yield samples

    def _check_sizes(self, shots: int, queries: int, unknown: int = 0) -> None:
        sampler, ways = self._sampler, most(self.ways)
        if len(self.classes) < (wanted := max(ways + unknown, most(sampler.ways), 2)):
            parts = f" ({ways} known and {unknown} unknown)" if unknown else ""
            raise ValueError(
                f"An episode needs {wanted} classes{parts}, but the Taskset has "
                f"{len(self.classes)}. Ask for fewer ways, or add classes."
            )
        if 0 < sampler.samples < shots + queries:
            raise ValueError(
                f"The Taskset draws {sampler.samples} samples a class, so {shots} shots leave "
                f"{max(0, sampler.samples - shots)} queries, and {queries} are needed. "
                f"learn2learn's k counts shots plus queries: make it at least {shots + queries}."
            )
        _check_classes(sampler, self.classes, sampler.samples or shots + queries, "The Taskset")
        if not self.ways:
            with seeded_generators(self.seed):
                self.ways = len(sampler.draw(1, whole=True))


class FewShotTasks(Tasks[Episode]):
    """Episodes of `shots` support samples a class; the rest of each task's samples are queries.

    Args:
        taskset: A learn2learn Taskset, which is left as it is. A data set of (sample, label) pairs
            may stand for one, of 5 ways and up to 15 queries a class.
        shots: Support samples a class. From a range such as (1, 10), each class of each episode
            draws its own number, as in Meta-Dataset (Triantafillou et al., 2020).
        ways: Classes an episode, or a range such as (5, 15) from which each episode draws. If left
            out, an episode has the classes of one of the Taskset's tasks.
        queries: Queries a class; if left out, all that the most shots leave.
        episodes: The length: by default the Taskset's `num_tasks`, or 2,000 if that is endless.
        query_set: Any data set of (x, class id) to draw the queries from instead. It may be another
            view of the same samples, in the same order: no support sample is then a query.
        skew: Share the queries out unevenly among the classes, by a Dirichlet distribution of this
            concentration. 2 is usual, and less is more uneven.
        seed: Episode i depends on this and on i alone.

    Example:

        episode = FewShotTasks(taskset, shots=5, queries=15)[0]
        logits = HDFAHead(episode.support, episode.support_labels)(episode.query)
    """

    unknown: Count = 0
    _unknown_asked: Count | None = 0  # None for as many as the episode has ways

    def __init__(
        self,
        taskset: Any,
        shots: Count = 1,
        *,
        ways: Count | None = None,
        queries: int | None = None,
        episodes: int | None = None,
        query_set: Any = None,
        skew: float | None = None,
        seed: int = 0,
    ) -> None:
        self.shots = checked(1, "shots", shots)
        shots = most(self.shots)
        if skew is not None and not (isinstance(skew, Real) and 0 < skew < math.inf):
            raise ValueError(f"skew must be a number above zero, such as 2, but it is {skew!r}.")
        super().__init__(taskset, shots, ways, queries, episodes, seed)
        self.skew, self._query_set = skew, None
        if query_set is not None:
            self._query_set = QuerySet(query_set, self._sampler, self.classes, shots, queries or 1)
            need = (queries or 1) + shots * self._query_set.is_view
            _check_classes(self._query_set.sampler, self.classes, need, "The query set")
        self._check_sizes(shots, (queries or 1) if query_set is None else 0)

    def _draw(self) -> Episode:
        groups, ways = self._draw_classes(self._unknown_asked)
        ids, source = label_array(list(groups)), self._sampler
        divided = [divide(source, group, drawn(self.shots)) for group in groups.values()]
        # A class of fewer shots gets no more queries than the others.
        queries = [rest[most(self.shots) - len(own) :][: self.queries] for own, rest in divided]
        if self._query_set is not None:
            source, pairs = self._query_set.sampler, zip(groups, divided, strict=True)
            queries = [self._query_set.draw(label, own, self.queries) for label, (own, _) in pairs]
        if not all(queries):
            raise ValueError(
                "A class has no sample left for a query, as none may be both support and query. "
                "Let the Taskset draw more different samples, or ask for fewer shots."
            )
        if self.skew:
            sizes = _shared_out(list(map(len, queries)), ways, self.skew)
            pairs = zip(groups, divided, strict=True)
            queries = [
                self._queries(label, own, n)
                for (label, (own, _)), n in zip(pairs, sizes, strict=True)
            ]
        query, rows = _load(source, queries)
        support, support_labels = _load(self._sampler, [own for own, _ in divided[:ways]])
        return Episode(
            support=support,
            support_labels=support_labels,
            query=query,
            query_labels=rows.masked_fill(rows >= ways, UNKNOWN),
            classes=ids[:ways],
            query_classes=ids[rows.numpy()],
        )

    def _queries(self, label: Hashable, support: list[Any], count: int) -> list[Any]:
        """At most `count` from the whole class, which may be more than the Taskset draws."""
        if self._query_set is not None:
            return self._query_set.draw(label, support, count)
        more = self._sampler.describe(label, count + len(support))
        return divide(self._sampler, support + more, len(support))[1][:count]

    def _identity(self) -> tuple[Any, ...]:
        """Equal seeds over equal data give equal episodes, so the first stands for them all."""
        return self.seed, self.classes, digest(self._episode(0))


class OpenSetTasks(FewShotTasks):
    """Few-shot episodes with queries of `unknown` further classes, by default as many as are known.

    The unknown classes come from further tasks of the same Taskset, so a 5-way Taskset gives 5
    known and 5 unknown classes.

    Args:
        unknown: Classes an episode that give queries and no support, or a range of them.
        **options: As for `FewShotTasks`.

    Example:

        episode = OpenSetTasks(taskset, shots=1, unknown=2)[0]
        strangers = episode.query[episode.is_unknown]
    """

    def __init__(
        self, taskset: Any, shots: Count = 1, *, unknown: Count | None = None, **options: Any
    ) -> None:
        self._unknown_asked = None if unknown is None else checked(1, "unknown", unknown)
        super().__init__(taskset, shots, **options)
        self.unknown = self._unknown_asked or self.ways
        self._check_sizes(most(self.shots), 0, most(self.unknown))


class ZeroShotTasks(Tasks[ZeroShotEpisode]):
    """Episodes whose classes come with `attributes`, or any class embedding, and no support.

    Args:
        attributes: Maps each class id to a vector. A matrix does too, if the data set's labels are
            its row numbers. The other arguments are those of `FewShotTasks`.

    Example:

        episode = ZeroShotTasks(taskset, {"cat": [1, 0], "dog": [0, 1], "eel": [1, 1]})[0]
        print(episode.classes, episode.attributes)
    """

    def __init__(
        self,
        taskset: Any,
        attributes: Mapping[Any, Any] | Tensor | np.ndarray,
        *,
        ways: Count | None = None,
        queries: int | None = None,
        episodes: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(taskset, 0, ways, queries, episodes, seed)
        self._check_sizes(0, queries or 1)
        if not isinstance(attributes, Mapping):
            attributes = _by_row(attributes, self._sampler.dataset)
        self.attributes = attribute_matrix(attributes, self.classes)
        self._rows = {label: row for row, label in enumerate(self.classes)}

    def _draw(self) -> ZeroShotEpisode:
        groups, _ = self._draw_classes()
        query, labels = _load(self._sampler, [g[: self.queries] for g in groups.values()])
        attributes = self.attributes[[self._rows[label] for label in groups]]
        return ZeroShotEpisode(attributes, query, labels, label_array(list(groups)))


def attribute_matrix(attributes: Mapping[Any, Any], classes: tuple[Hashable, ...]) -> Tensor:
    """The vectors of `classes`, (C, a)."""
    if missing := [label for label in classes if label not in attributes]:
        raise ValueError(
            f"{len(missing)} of the {len(classes)} classes have no attributes, such as class "
            f"{missing[0]!r}. Give a vector for each class id."
        )
    rows = [torch.as_tensor(attributes[c], dtype=torch.float32).detach().cpu() for c in classes]
    for label, row in zip(classes, rows, strict=True):
        if row.ndim != 1 or row.shape != rows[0].shape or not row.isfinite().all():
            raise ValueError(
                f"Class {label!r} has attributes of shape {tuple(row.shape)}, with "
                f"{int((~row.isfinite()).sum())} NaN or infinite. Give each class a vector of "
                f"{rows[0].numel()} finite numbers."
            )
    return torch.stack(rows)


def root_dataset(dataset: Any) -> Any:
    """The MetaDataset under any filters."""
    while isinstance(dataset, l2l_data().FilteredMetaDataset):
        dataset = dataset.dataset
    return dataset


def _by_row(matrix: Any, dataset: Any) -> dict[int, Any]:
    root = root_dataset(dataset)
    # learn2learn numbers CUB's classes in an order of its own.
    renumbered = type(getattr(root, "dataset", None)).__name__ == "CUBirds200"
    if renumbered or not set(root.labels) <= set(range(len(matrix))):
        raise ValueError(
            f"The attributes have {len(matrix)} rows, and the data set's {len(root.labels)} labels "
            f"(such as {root.labels[-1]!r}) are not their row numbers. Give a dict from class id "
            "to vector."
        )
    return dict(enumerate(matrix))


def _shared_out(sizes: list[int], ways: int, skew: float) -> list[int]:
    """The known classes' queries among those, and the unknown ones' among those."""
    parts = (part for part in (sizes[:ways], sizes[ways:]) if part)
    shares = (np.random.multinomial(sum(p), np.random.dirichlet([skew] * len(p))) for p in parts)
    return [int(count) for part in shares for count in part]


def _load(sampler: Sampler, groups: list[list[Any]]) -> tuple[Any, Tensor]:
    """The samples of all groups, and the group of each."""
    rows = torch.tensor([row for row, group in enumerate(groups) for _ in group])
    return sampler.load([sample for group in groups for sample in group]), rows


def _check_classes(sampler: Sampler, classes: tuple[Hashable, ...], need: int, what: str) -> None:
    if short := [label for label in classes if sampler.size(label) < need]:
        raise ValueError(
            f"{what} has {sampler.size(short[0])} samples of class {short[0]!r}, and an episode "
            f"needs {need}. {len(short)} of the {len(classes)} classes have too few. Ask for fewer "
            "shots or queries, or leave those classes out."
        )
