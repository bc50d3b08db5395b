"""Reading a learn2learn Taskset: which classes it draws, and samples under their original ids.

The wrappers sample from a copy of the Taskset, with the user's transforms, and differ from it so:

- `RemapLabels` and `ConsecutiveLabels` are left out, since the wrappers number the classes.
- `NWays` may follow a filter, which learn2learn itself fails on with Python 3.11.
- Only classes of the Taskset's own data set are drawn. The test tasks of `get_tasksets("omniglot")`
  otherwise hold training classes.
- If a user's transform chooses classes or samples, up to 2,000 tasks are drawn to see which. Only
  those are then used, so `fit` cannot read any that the Taskset holds back.
"""

import random
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from hdfa_plugins._support.messages import import_learn2learn
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.learn2learn._episodes import Count

_MOST_TASKS = 2000  # as many as an evaluation draws
_PATIENCE = 200  # tasks in a row that show nothing new, after which the survey ends


class Survey(NamedTuple):
    choosing: list[Any]  # the user's transforms that were seen to choose samples
    tasks: list[set[int]]  # the indices of each task's samples


def survey(transforms: Sequence[Any], users: Sequence[Any]) -> Survey:
    """Draw tasks through `transforms`. If none of the `users` ones chooses, few tasks show that."""
    found, seen, quiet = Survey([], []), set[int](), 0
    while users and quiet < _PATIENCE and len(found.tasks) < _MOST_TASKS:
        description: Any = None
        for step in transforms:
            watched = step in users and step not in found.choosing
            before = _indices(description) if watched and description is not None else None
            description = step(description)
            if watched and _indices(description) != before:
                found.choosing.append(step)
        found.tasks.append(task := _indices(description))
        quiet = 0 if found.choosing and not task <= seen else quiet + 1
        seen |= task
    return found


def _indices(description: Any) -> set[int]:
    return {sample.index for sample in description}


# A class's original id, and the descriptions of some of its samples.
Groups = dict[Hashable, list[Any]]

_DRAWS = 200
_WAYS, _QUERIES = 5, 15  # where a data set stands for a Taskset


def l2l_data() -> ModuleType:
    """`learn2learn.data`. Saved learners and the head work without it, so it is imported late."""
    return import_learn2learn("data", "Sampling episodes")


@contextmanager
def seeded_generators(*keys: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, then put all three back.

    learn2learn samples from the first, and users' transforms draw on the others.
    """
    seed = int(np.random.SeedSequence([key % 2**64 for key in keys]).generate_state(1)[0])
    with seeded(seed):
        python, numpy = random.getstate(), np.random.get_state()
        try:
            random.seed(seed)
            np.random.seed(seed)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def as_taskset(source: Any, ways: int | None, shots: int, queries: int | None) -> Any:
    """A Taskset as it is, or one that draws from a data set of (sample, label) pairs."""
    data = l2l_data()
    if isinstance(source, data.task_dataset.CythonTaskDataset):
        return source
    pairs = hasattr(source, "__len__") and hasattr(source, "__getitem__") and len(source)
    if not (pairs and isinstance(item := source[0], Sequence) and len(item) > 1):
        raise ValueError(
            "Expected a learn2learn Taskset, or a data set of (sample, label) pairs, but got a "
            f"{type(source).__name__} that is neither."
        )
    dataset = source if isinstance(source, data.MetaDataset) else _indexed(source)
    smallest = min(map(len, dataset.labels_to_indices.values()))
    samples = shots + (queries or max(1, min(_QUERIES, smallest - shots)))
    steps = data.transforms
    draw = steps.FusedNWaysKShots(dataset, ways or _WAYS, samples)
    return data.Taskset(dataset, [draw, steps.LoadData(dataset)])


def _indexed(dataset: Any) -> Any:
    """A MetaDataset. Where torchvision's `targets` give the labels, it loads few images."""
    targets: Any = getattr(dataset, "targets", None)
    with seeded_generators(0):
        # A subclass or a transform may give other labels, which a few samples show.
        some = range(0, len(dataset), 1 + len(dataset) // 8)
        unsure = targets is None or getattr(dataset, "target_transform", None)
        if unsure or len(targets) != len(dataset) or any(dataset[k][1] != targets[k] for k in some):
            targets = [dataset[row][1] for row in range(len(dataset))]
    labels = [label.item() if hasattr(label, "item") else label for label in targets]
    rows: Groups = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return l2l_data().MetaDataset(dataset, rows, dict(enumerate(labels)))


class Sampler:
    """A private copy of a Taskset, which caches nothing and leaves labels as they are."""

    def __init__(self, taskset: Any) -> None:
        data = l2l_data()
        t = data.transforms
        listed = isinstance(taskset.task_transforms, Sequence)
        steps = list(taskset.task_transforms) if listed else []
        steps = [s for s in steps if not isinstance(s, t.RemapLabels | t.ConsecutiveLabels)]
        loader = next((s for s in steps if isinstance(s, t.LoadData)), None)
        if loader is None:
            raise ValueError("The Taskset's transforms must be a list that holds LoadData.")
        # Indices belong to the data set that loads them, which need not be the Taskset's own.
        indexed = isinstance(loader.dataset, data.MetaDataset)
        self.dataset = loader.dataset if indexed else taskset.dataset
        self.taskset = data.Taskset(self.dataset, [], task_collate=list)
        self._collate = taskset.task_collate

        self.ways: Count
        allowed, self.ways, self.samples = set(taskset.dataset.labels), 0, 0
        for step in steps:
            fused = isinstance(step, t.CythonFusedNWaysKShots)
            if fused or isinstance(step, t.CythonFilterLabels):
                allowed &= set(step.filter_labels if fused else step.labels)
            if fused or isinstance(step, t.CythonNWays):
                self.ways = step.n
            if fused or isinstance(step, t.CythonKShots):
                self.samples = step.k
                if step.replacement:
                    raise ValueError(
                        "The Taskset samples with replacement, which lets one sample be both "
                        "support and query. Set replacement=False."
                    )
        self.classes = [label for label in self.dataset.labels if label in allowed]
        self._indices = {label: self.dataset.labels_to_indices[label] for label in self.classes}
        self._check_bookkeeping()

        known = (t.CythonFusedNWaysKShots, t.CythonNWays, t.CythonKShots, t.CythonFilterLabels)
        self.loading = [s for s in steps[steps.index(loader) :] if not isinstance(s, known)]
        choosing = steps[: steps.index(loader)]
        plain = all(isinstance(s, known) for s in choosing) and not (
            self.loading[1:] and any(isinstance(s, known) for s in steps[len(choosing) :])
        )
        if self.ways and self.samples and plain:
            fused = t.FusedNWaysKShots(self.dataset, self.ways, self.samples, False, self.classes)
            self.taskset.task_transforms = [fused, *self.loading]
        else:
            # Every step keeps its place. Only those that fail on Python 3.11+ are replaced.
            self.taskset.task_transforms = [new for s in steps for new in self._working(s)]
        users = [s for s in steps if s is not loader and not isinstance(s, known)]
        with seeded_generators(0):
            found = survey(self.taskset.task_transforms, users)
        if found.choosing:
            self._keep_to(found)

    def _keep_to(self, found: Survey) -> None:
        """Take the classes, samples and ways from the tasks that were drawn, and no others."""
        label_of, yielded = self.dataset.indices_to_labels, dict[Hashable, list[int]]()
        for index in sorted(set().union(*found.tasks)):
            yielded.setdefault(label_of[index], []).append(index)
        self.classes = [label for label in self.classes if label in yielded]
        self._indices = {label: yielded[label] for label in self.classes}
        self.loading = [step for step in self.loading if step not in found.choosing]
        tasks = [
            Counter(label_of[i] for i in task if label_of[i] in self._indices)
            for task in found.tasks
        ]
        ways = [max(2, len(task)) for task in tasks]
        self.ways = min(ways) if min(ways) == max(ways) else (min(ways), max(ways))
        self.samples = min((size for task in tasks for size in task.values()), default=0)

    def _working(self, step: Any) -> list[Any]:
        t = l2l_data().transforms
        fused = isinstance(step, t.CythonFusedNWaysKShots)
        if fused or isinstance(step, t.CythonNWays):
            ways = _Ways(self.dataset, step.n, self.classes)
            return [ways, t.KShots(self.dataset, step.k)] if fused else [ways]
        if isinstance(step, t.CythonFilterLabels):
            return [_Ways(self.dataset, 0, self.classes)]
        return [step]

    def origin(self, index: int) -> int:
        """A sample's number in the data set under any subsets and filters."""
        dataset = self.dataset
        while isinstance(dataset, l2l_data().MetaDataset | Subset):
            if isinstance(dataset, Subset):
                index = dataset.indices[index]
            elif isinstance(dataset, l2l_data().FilteredMetaDataset):
                index = dataset.to_true_indices[index]
            dataset = getattr(dataset, "dataset", None)
        return int(index)

    def size(self, label: Hashable) -> int:
        return len(self._indices.get(label, ()))

    def draw(self, count: int, groups: Groups | None = None, whole: bool = False) -> Groups:
        """`count` shuffled classes, from as many tasks as that takes, after any `groups` so far.

        With `whole`, the last task is not cut short, so there may be more.
        """
        groups = dict(groups or {})
        for _ in range(_DRAWS):
            if len(groups) >= count:
                return dict(list(groups.items())[: None if whole else count])
            description = list(self.taskset.sample_task_description())
            random.shuffle(description)
            task = [g for g in _group(self.dataset, description).items() if g[0] in self._indices]
            random.shuffle(task)
            groups |= {label: samples for label, samples in task if label not in groups}
        raise ValueError(
            f"An episode needs {count} classes, and {_DRAWS} tasks held only {len(groups)}. "
            "Ask for fewer, or let the Taskset draw from more."
        )

    def describe(self, label: Hashable, limit: int | None) -> list[Any]:
        """At most `limit` random samples of one class, with the Taskset's loading transforms."""
        indices = self._indices[label]
        chosen = random.sample(indices, min(len(indices), limit or len(indices)))
        description = [l2l_data().DataDescription(index) for index in chosen]
        for step in self.loading:
            description = step(description)
        return description

    def items(self, description: list[Any]) -> list[Any]:
        """Each sample as the data set and the transforms give it, with its label."""
        return self.taskset.get_task(description)

    def collate(self, items: list[Any]) -> Any:
        """The samples of `items` as one batch."""
        try:
            return self._collate(items)[0]
        except TypeError as error:
            raise ValueError(
                f"Samples of type {type(items[0][0]).__name__} cannot be joined into a batch "
                f"({error}). Pass a Taskset whose task_collate joins them."
            ) from error

    def load(self, description: list[Any]) -> Any:
        return self.collate(self.items(description))

    def _check_bookkeeping(self) -> None:
        dataset = self.dataset
        stale = len(dataset.indices_to_labels) < len(dataset)
        for label in self.classes[:: max(1, len(self.classes) // 50)]:
            last = dataset.labels_to_indices[label][-1]
            stale = stale or last >= len(dataset) or bool(dataset[last][1] != label)
        if stale:
            raise ValueError(
                "The MetaDataset's index of labels does not match its samples. If the data has "
                "changed, delete the *bookkeeping*.pkl files in its folder and build it again."
            )


class _Ways:
    """Keeps `count` of `classes`, or all. On Python 3.11+, NWays fails unless it comes first."""

    def __init__(self, dataset: Any, count: int, classes: list[Hashable]) -> None:
        self.dataset, self.count, self.classes = dataset, count, classes

    def __call__(self, description: list[Any] | None) -> list[Any]:
        if description is None:
            chosen = random.sample(self.classes, self.count or len(self.classes))
            indices, describe = self.dataset.labels_to_indices, l2l_data().DataDescription
            return [describe(index) for label in chosen for index in indices[label]]
        groups = _group(self.dataset, description)
        present = [label for label in self.classes if label in groups]
        chosen = random.sample(present, self.count or len(present))
        return [sample for label in chosen for sample in groups[label]]


def _group(dataset: Any, description: list[Any]) -> Groups:
    groups: Groups = {}
    for sample in description:
        groups.setdefault(dataset.indices_to_labels[sample.index], []).append(sample)
    return groups
