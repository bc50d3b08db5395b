"""Keeping an episode's support samples out of its queries."""

import hashlib
import pickle
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from hdfa_plugins._support.structures import leaves
from hdfa_plugins.learn2learn._sampling import Sampler, l2l_data, seeded_generators

_PAIRS = 24


def divide(sampler: Sampler, group: list[Any], shots: int) -> tuple[list[Any], list[Any]]:
    """`shots` different samples, and the rest without any copy that a transform made of them."""
    support: dict[int, Any] = {}
    for sample in group:
        if len(support) < shots:
            support.setdefault(sampler.origin(sample.index), sample)
    if len(support) < shots:
        raise ValueError(
            f"A task has {len(support)} different samples of a class, and {shots} shots are "
            "needed. If a task transform repeats samples, let the Taskset draw more."
        )
    return list(support.values()), [s for s in group if sampler.origin(s.index) not in support]


class QuerySet:
    """A second data set for the queries. It may be another view of the Taskset's own samples."""

    def __init__(
        self, dataset: Any, source: Sampler, classes: Sequence[Hashable], shots: int, queries: int
    ) -> None:
        data, self.source = l2l_data(), source
        dataset = dataset if isinstance(dataset, data.MetaDataset) else data.MetaDataset(dataset)
        self.sampler = Sampler(data.Taskset(dataset, [data.transforms.LoadData(dataset)]))
        ours, theirs = (
            {
                own.origin(i): (c, i)
                for c in classes
                for i in own.dataset.labels_to_indices.get(c, ())
            }
            for own in (source, self.sampler)
        )
        twins = [(ours[k], theirs[k]) for k in sorted(ours.keys() & theirs.keys())]
        # Where equal numbers have equal labels throughout, they are taken for the same samples.
        self.is_view = bool(twins) and all(a[0] == b[0] for a, b in twins)
        if self.is_view and any(self.sampler.size(c) < shots + queries for c in classes):
            self.is_view = not self._unrelated([(a[1], b[1]) for a, b in twins[:_PAIRS]])

    def draw(self, label: Hashable, support: list[Any], limit: int | None) -> list[Any]:
        taken = {self.source.origin(sample.index) for sample in support} if self.is_view else ()
        drawn = self.sampler.describe(label, None if limit is None else limit + len(support))
        drawn = [sample for sample in drawn if self.sampler.origin(sample.index) not in taken]
        if not self.is_view:  # It may still hold the same samples, in another order.
            copies = {digest(self.source.dataset[sample.index][0]) for sample in support}
            drawn = [s for s in drawn if digest(self.sampler.dataset[s.index][0]) not in copies]
        return drawn[:limit]

    def _unrelated(self, pairs: list[tuple[int, int]]) -> bool:
        """Whether samples of equal numbers are plainly no more alike than their neighbours."""
        with seeded_generators(0):
            a = [self.source.dataset[i][0] for i, _ in pairs]
            b = [self.sampler.dataset[j][0] for _, j in pairs]
        if not all(torch.is_tensor(x) and x.shape == a[0].shape for x in (*a, *b)):
            return False
        first, second = (torch.stack(own).flatten(1).float() for own in (a, b))
        paired, shifted = ((first - x).norm(dim=1).median() for x in (second, second.roll(1, 0)))
        return bool(paired > 0.9 * shifted)


def digest(value: Any) -> str:
    """A hash of a sample or an episode. Numbers count by their values, whatever their types."""
    found = hashlib.sha256()
    for leaf in leaves(value).values():
        array = leaf.detach().cpu().double().numpy() if torch.is_tensor(leaf) else leaf
        if isinstance(array, np.ndarray | np.generic | int | float):
            array = np.asarray(array)
            found.update(
                (array.astype(float) if array.dtype.kind in "biuf" else array.astype(str)).tobytes()
            )
        else:
            _ByValue(SimpleNamespace(write=found.update)).dump(leaf)
    return found.hexdigest()


class _ByValue(pickle.Pickler):
    """A tensor's own pickle would hold its address."""

    def persistent_id(self, value: Any) -> str | None:
        return digest(value) if torch.is_tensor(value) else None
