"""One call's samples on their way into a model: checked, weighed, and rid of wild rows."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hdfa_plugins._support.devices import at_once
from hdfa_plugins._support.limits import require_room_for_classes
from hdfa_plugins._support.precision import full_precision
from hdfa_plugins._support.progress import progress
from hdfa_plugins._support.wording import some
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.method.statistics.copies import distinct
from hdfa_plugins.method.statistics.summarising import Block
from hdfa_plugins.method.statistics.wild import IMPOSSIBLE, REFERENCE, Fence, robust_embedding
from hdfa_plugins.tasks.incremental.learning import absorb
from hdfa_plugins.tasks.incremental.rows import BLOCK, LONG, Rows
from hdfa_plugins.tasks.labels import Label, index_labels, require_one_type


class Arrival:
    """`groups` has the rows of each label. A row of weight zero is as if it were not given."""

    def __init__(self, rows: Rows, labels: Any, weights: Any, device: torch.device | None) -> None:
        self.rows, self._device = rows, device or rows.device
        names, self._places = index_labels(labels, len(self.rows))
        self._weights = None if weights is None else _checked(weights, len(self.rows))
        self._used = (
            np.arange(len(self.rows)) if self._weights is None else np.flatnonzero(self._weights)
        )
        order = self._used[self._places[self._used].argsort(kind="stable")]
        groups = np.split(order, np.bincount(self._places[order], minlength=len(names)).cumsum())
        self.groups = {name: rows for name, rows in zip(names, groups, strict=False) if len(rows)}

    def new_model(self, settings: Settings) -> Model:
        """One without classes, whose embedding suits these samples."""
        model = Model.of_width(self.rows.width, settings).to(self._device)
        may_bend = model.estimator.space.keeps_lengths
        model.classifier.embedding, usual = robust_embedding(*self._reference, may_bend)
        model.settle(usual, keep_frame=True)
        return model

    def enter(
        self, model: Model, known: Sequence[Label], afresh: bool
    ) -> tuple[tuple[Label, ...], list[int]]:
        """Add the samples to the statistics. All the model's names then, and the ids of these."""
        require_one_type([*known[:1], next(iter(self.groups))])
        names = {name: k for k, name in enumerate(dict.fromkeys([*known, *self.groups]))}
        ids, statistics = [names[name] for name in self.groups], model.statistics
        rank = min(statistics.rank, max(map(len, self.groups.values())) - 1)
        require_room_for_classes(len(names), max(rank, statistics.factor.shape[1]), self.rows.width)
        with full_precision(statistics.mean.device):
            if afresh:
                statistics.remove(statistics.classes.new_tensor(ids))
            absorb(model, len(ids), self._blocks(model, ids))
        return tuple(names), ids

    @cached_property
    def _reference(self) -> tuple[Tensor, Tensor]:
        """Some different samples, and their classes."""
        rows = self._used[:: 1 + len(self._used) // REFERENCE]
        x = self.rows.take(rows, self._device)
        places = distinct(x, np.zeros(len(x), int))[0]
        return x[places], torch.from_numpy(self._places[rows[places]]).to(x.device)

    def _blocks(self, model: Model, ids: list[int]) -> Iterator[Block]:
        embedding, space = model.classifier.embedding, model.estimator.space
        # Statistics of bounded features say nothing of lengths.
        known = model.statistics if space.keeps_lengths else model.statistics.empty()
        fence = Fence.of(embedding.prepare(self._reference[0]), embedding, known)
        means = dict(zip(known.classes.tolist(), known.mean, strict=True)) if len(known) else {}
        wild, odd = list[int](), list[int]()
        batches = list(self._batches(ids))
        for batch in progress(batches, "Reading", show=len(self.rows) >= LONG):
            sizes, taken = [len(rows) for _, rows in batch], np.concatenate([r for _, r in batch])
            prepared = embedding.prepare(self.rows.take(taken, self._device))
            outside = np.split(fence.beyond(prepared).cpu().numpy(), np.cumsum(sizes))
            pieces = prepared.split(sizes), space.from_prepared(embedding, prepared).split(sizes)
            for (k, rows), far, x, embedded in zip(batch, outside, *pieces, strict=False):
                if far.max() > 1:
                    kept = ~fence.wild(x, means.get(k)).cpu().numpy()
                    wild += rows[~kept].tolist()
                    rows, far, embedded = rows[kept], far[kept], embedded[kept]
                if 0 < len(rows) <= 2 and far.max() > 1:
                    if far.max() > IMPOSSIBLE:
                        raise ValueError(
                            f"The sample in row {rows[0]} is extreme beside all others, and its "
                            "class has no usual one. Look for a fill value or another unit there."
                        )
                    odd += rows.tolist()
                if len(rows):
                    given = None if self._weights is None else torch.from_numpy(self._weights[rows])
                    yield Block(k, embedded, given)
        _warn(wild, "Left out, as extreme outliers")
        _warn(odd, "Learned, although they are extreme outliers and their class has no other")

    def _batches(self, ids: list[int]) -> Iterator[list[tuple[int, NDArray[np.intp]]]]:
        """Class ids with some of their rows, as many as are read together."""
        most = at_once(self._device, self.rows.width)
        batch, held = list[tuple[int, NDArray[np.intp]]](), 0
        for k, group in zip(ids, self.groups.values(), strict=True):
            for start in range(0, len(group), BLOCK):
                if held >= most:
                    yield batch
                    batch, held = [], 0
                batch.append((k, rows := group[start : start + BLOCK]))
                held += len(rows)
        yield batch


def _warn(rows: list[int], what: str) -> None:
    if rows:
        named = some(sorted(rows), show="row {}".format)
        remedy = "Look for a fill value, such as -999, or another unit there."
        warnings.warn(f"{what}: {named} (counted from 0). {remedy}", stacklevel=2)


def _checked(weights: Any, count: int) -> NDArray[np.float64]:
    weights = np.array(weights.detach().cpu() if isinstance(weights, Tensor) else weights, float)
    weights = np.full(count, weights) if weights.ndim == 0 else weights
    if weights.shape != (count,):
        raise ValueError(
            f"There are {count} samples but sample_weight has shape {weights.shape}. Give one "
            "weight a sample."
        )
    if len(bad := np.flatnonzero(~((weights >= 0) & (weights < 1e30)))):
        raise ValueError(
            f"sample_weight is {weights[bad[0]]} in row {bad[0]}. Give finite weights of 0 or more."
        )
    if not weights.any():
        raise ValueError("Every sample weight is zero. Give at least one that is above zero.")
    return weights
