"""learn2learn Tasksets over rows of cached features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from hdfa_plugins._support.optional import import_learn2learn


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
