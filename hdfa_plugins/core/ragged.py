"""Classes of unequal sizes as one padded tensor. The host keeps the books, in NumPy."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[Any]


def padded_places(counts: Numbers) -> tuple[Numbers, Numbers]:
    """For rows that lie class after class: each class's (C, most), and which are not padding."""
    steps = np.arange(counts.max(initial=0))
    places = (counts.cumsum() - counts)[:, None] + steps
    return places.clip(max=(counts.cumsum() - 1).clip(0)[:, None]), steps < counts[:, None]


def places_by_class(owners: Numbers, classes: int = 0) -> tuple[Numbers, Numbers]:
    """The same for rows in any order, whose `owners` count from 0 among at least `classes`."""
    places, present = padded_places(np.bincount(owners, minlength=classes))
    return owners.argsort(kind="stable")[places], present


def places_in_class(labels: Numbers) -> Numbers:
    """How many earlier rows have each row's label."""
    order, places = labels.argsort(kind="stable"), np.empty(len(labels), int)
    places[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return places


def alike(*keys: Numbers) -> list[Numbers]:
    """The groups of classes that agree in all keys, and so can take one path together."""
    kinds, which = np.unique(np.stack(keys, 1), axis=0, return_inverse=True)
    return [np.flatnonzero(which == kind) for kind in range(len(kinds))]


def packed(rows: Tensor, present: Numbers) -> Tensor:
    """Of (C, N, d) rows, those that are `present` (C, N), followed by as few zeros as will do."""
    order = (~present).argsort(1, kind="stable")[:, : present.sum(1).max()]
    kept = rows[np.arange(len(rows))[:, None], order]
    return kept * column(np.take_along_axis(present, order, 1), rows)


def column(numbers: Numbers, like: Tensor) -> Tensor:
    """With one more dimension, in the dtype and on the device of `like`."""
    return torch.from_numpy(numbers[..., None].copy()).to(like.dtype).to(like.device)


def taken(values: Tensor, places: Tensor) -> Tensor:
    """Rows (C, K) of each class's (C, N, d) values."""
    return values[torch.arange(len(values), device=values.device)[:, None], places]


def padded_to(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """With zeros, or cut, to that size in the dimensions after the first."""
    sizes = zip(reversed(shape), reversed(values.shape[1 : 1 + len(shape)]), strict=True)
    rest = (0, 0) * (values.ndim - 1 - len(shape))
    return torch.nn.functional.pad(
        values, (*rest, *(n for to, now in sizes for n in (0, to - now)))
    )
