"""Reading Avalanche's data sets, and others that yield (x, y, ...)."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate


def labels_of(dataset: Any) -> Tensor:
    targets = getattr(dataset, "targets", None)
    if targets is None:
        targets = (dataset[i][1] for i in range(len(dataset)))
    try:
        return torch.tensor([int(target) for target in targets], dtype=torch.long)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError("HDFAPlugin needs one whole-number class id for each sample.") from error


def without_augmentation(dataset: Any) -> Any:
    return dataset.eval() if hasattr(dataset, "eval") else dataset


def collate(dataset: Any, indices: Iterable[int]) -> Sequence[Tensor]:
    return (getattr(dataset, "collate_fn", None) or default_collate)([dataset[i] for i in indices])


def batches(
    dataset: Any, indices: Sequence[int], size: int, workers: int
) -> Iterator[Sequence[Tensor]]:
    """Those samples in that order, with the evaluation transforms."""
    view = without_augmentation(dataset)
    join = getattr(view, "collate_fn", None)
    return iter(DataLoader(view, size, sampler=indices, num_workers=workers, collate_fn=join))


def spread_over(count: int, limit: int) -> list[int]:
    """At most `limit` indices below `count`, in a random order that the caller has seeded."""
    return torch.randperm(count)[:limit].tolist()
