"""Copies of single samples, which outlive their data set and are still augmented at each read."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins.continual.samples import Samples, same_leaves

Step = Callable[[Any], Any]
_VIEWS = 8  # of a sample whose augmentation cannot be parted from its data set


class _Copy(NamedTuple):
    views: list[Any]  # one, before any transform, wherever that can be had
    steps: list[Step]

    def read(self) -> Any:
        view = int(torch.randint(len(self.views), ())) if self.views[1:] else 0
        sample = _owned(self.views[view])  # A transform may work in place.
        for step in self.steps:
            sample = step(sample)
        return sample


class _Copies(Dataset):
    def __init__(self, copies: list[_Copy]) -> None:
        self.copies = copies

    def __len__(self) -> int:
        return len(self.copies)

    def __getitem__(self, row: int) -> Any:
        return self.copies[row].read()


def copied(samples: Samples, rows: Sequence[int]) -> Samples:
    """Those rows, with no reference to the data sets that they are from."""
    training, plain = [], []
    for row in rows:
        raw: dict[tuple[int, int], Any] = {}  # The two views share it.
        training.append(_copy(samples.training, row, raw))
        plain.append(_copy(samples.plain, row, raw))
    return Samples(_Copies(training), _Copies(plain), samples.collate, samples.labels_of(rows))


def _copy(dataset: Any, row: int, raw: dict[tuple[int, int], Any]) -> _Copy:
    source, place, steps = _source(dataset, row)
    if isinstance(source, _Copies):
        return source.copies[place]
    key = id(source), place
    if callable(transform := getattr(source, "__dict__", {}).get("transform")):  # torchvision's way
        source, steps = copy.copy(source), [partial(_on_first, transform), *steps]
        source.transform = _unchanged
    try:
        found = _Copy([raw.setdefault(key, _owned(source[place]))], steps)
        if all(same_leaves(*_alike(seed, found.read, lambda: dataset[row])) for seed in (0, 1)):
            return found
    except (TypeError, ValueError, KeyError, AttributeError, RuntimeError):
        pass  # The data set uses its `transform` in some other way.
    views = [_owned(dataset[row]) for _ in range(_VIEWS)]
    return _Copy(views[: 1 if all(same_leaves(views[0], view) for view in views) else None], [])


def _source(dataset: Any, row: int) -> tuple[Any, int, list[Step]]:
    """The innermost data set, the sample's row there, and what is done to it on the way out."""
    steps: list[Step] = []
    while True:
        read = type(dataset).__getitem__
        if read is Subset.__getitem__:
            dataset, row = dataset.dataset, int(dataset.indices[row])
        elif read is ConcatDataset.__getitem__:
            part = bisect_right(dataset.cumulative_sizes, row)
            dataset, row = dataset.datasets[part], row - [0, *dataset.cumulative_sizes][part]
        elif isinstance(dataset, AvalancheDataset):
            dataset, row, inner = _inside_avalanche(dataset, row)
            steps = inner + steps
        else:
            return dataset, row, steps


def _inside_avalanche(dataset: Any, row: int) -> tuple[Any, int, list[Step]]:
    """Avalanche has no public way to a sample before its transforms."""
    more = {a.name: a[row] for a in dataset._data_attributes.values() if a.use_in_getitem}
    steps: list[Step] = [partial(_with_attributes, more)]
    layer = dataset._flat_data
    group = layer._transform_groups.current_group
    while hasattr(layer, "_transform_groups"):
        own = layer._frozen_transform_groups, layer._transform_groups
        steps = [partial(groups, group_name=group) for groups in own] + steps
        part, row = layer._get_idx(row)
        layer = layer._datasets[part]
    return layer, row, steps


def _alike(seed: int, *reads: Callable[[], Any]) -> list[Any]:
    """What each gives, from the same random state."""
    found = []
    for read in reads:
        with seeded(seed):
            found.append(read())
    return found


def _owned(sample: Any) -> Any:
    """A deep copy of a tensor that is a view would take all that it views."""
    parts = leaves(sample).items()
    return with_leaves(
        sample, {p: x.clone() if isinstance(x, Tensor) else copy.deepcopy(x) for p, x in parts}
    )


def _with_attributes(more: dict[str, Any], sample: Any) -> Any:
    if not more:
        return sample
    return sample | more if isinstance(sample, dict) else [*sample, *more.values()]


def _on_first(transform: Step, sample: Any) -> Any:
    return transform(sample[0]), *sample[1:]


def _unchanged(value: Any) -> Any:
    return value
