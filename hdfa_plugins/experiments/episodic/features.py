"""learn2learn Tasksets over features that are computed once for all methods."""

import copy
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from hdfa_plugins._support.devices import present_autocast
from hdfa_plugins._support.messages import import_learn2learn
from hdfa_plugins.episodic.learner import Batch
from hdfa_plugins.layers.reading import Layer, narrowed
from hdfa_plugins.learn2learn import FewShotTasks
from hdfa_plugins.learn2learn._apart import digest
from hdfa_plugins.learn2learn._encoder import Encoder
from hdfa_plugins.learn2learn._sampling import Sampler
from hdfa_plugins.learn2learn._tasks import Tasks


class _Named(Dataset):
    def __init__(self, samples: Tensor, rows: list[int], names: list[str]) -> None:
        self.samples, self.rows, self.names = samples, rows, names

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[Tensor, str]:
        return self.samples[self.rows[index]], self.names[index]


def _stack(task: list[tuple[Tensor, str]]) -> list[Any]:
    samples, names = zip(*task, strict=True)
    return [torch.stack(samples), names]


def make_taskset(
    samples: Tensor,
    labels: Tensor,
    class_names: Sequence[str],
    rows: Tensor,
    ways: int,
    per_class: int | None,
) -> Any:
    """Tasks from the samples at `rows`. Labels are class names, so that errors give the names."""
    data = import_learn2learn("data", "Sampling episodes")
    names = [class_names[label] for label in labels[rows].tolist()]
    dataset = data.MetaDataset(_Named(samples, rows.tolist(), names))
    steps = [data.transforms.NWays(dataset, ways)]
    steps += [data.transforms.KShots(dataset, per_class)] if per_class else []
    return data.Taskset(dataset, [*steps, data.transforms.LoadData(dataset)], task_collate=_stack)


_MOST_NUMBERS = 2**28  # that are kept: a gigabyte. Randomly augmented samples never repeat.


class SharedFeatures:
    """Runs each different sample through the backbone once, and counts the `seconds` of that."""

    def __init__(self, backbone: nn.Module, device: torch.device | str | None) -> None:
        self.encoder, self.seconds = Encoder(backbone, device), 0.0
        self._known: dict[str, Tensor] = {}
        # The methods switch the caller's autocast off, which is meant for the backbone.
        self._autocast = present_autocast(self.encoder.device)

    def keep_layers(self, kept: tuple[Layer, ...]) -> None:
        """Read only these of the layers from now on."""
        reader = self.encoder.reader
        self._known = {key: narrowed(reader.layers, kept, x) for key, x in self._known.items()}
        reader.layers = kept

    def of(self, tasks: FewShotTasks) -> FewShotTasks:
        """The same tasks, with features in place of their samples."""
        tasks = copy.copy(tasks)
        owners: list[tuple[Any, str]] = [(tasks, "_sampler")]
        if tasks._query_set is not None:
            tasks._query_set = copy.copy(tasks._query_set)
            owners.append((tasks._query_set, "sampler"))
        for owner, name in owners:
            setattr(owner, name, sampler := copy.copy(getattr(owner, name)))
            sampler.load = partial(self._load, sampler)
        return tasks

    def _load(self, sampler: Sampler, description: list[Any]) -> Tensor:
        start, items = time.perf_counter(), sampler.items(description)
        keys = [digest(item[0]) for item in items]
        new = {key: item for key, item in zip(keys, items, strict=True) if key not in self._known}
        found: dict[str, Tensor] = {}
        if new:
            with self._autocast():
                features = self.encoder(sampler.collate(list(new.values()))).cpu()
            found = dict(zip(new, features, strict=True))
            if len(self._known) * features.shape[1] < _MOST_NUMBERS:
                self._known |= found
        self.seconds += time.perf_counter() - start
        return torch.stack([found[key] if key in found else self._known[key] for key in keys])


class Remembering(Encoder):
    """Draws each set of episodes, and reads each set of classes, once for all methods."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(None, device)
        self._classes = cache(super().classes)
        self._batches = cache(lambda tasks, n: list(Encoder.batches(self, tasks, n, "Reading")))

    def classes(self, tasks: Tasks, everything: bool = False, most: int | None = None) -> Any:
        return self._classes(tasks, everything, most)

    def batches(self, tasks: FewShotTasks, count: int, title: str = "") -> Iterator[Batch]:
        return iter(self._batches(tasks, count))
