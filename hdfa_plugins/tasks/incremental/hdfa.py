"""HDFA for people who have only features and labels."""

import copy
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from hdfa_plugins._support.formats import CLASSIFIER
from hdfa_plugins._support.limits import require_room_for_classes
from hdfa_plugins._support.progress import progress
from hdfa_plugins.geometry._numerics import full_precision
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.settings import Settings, refuse_idle
from hdfa_plugins.tasks.incremental.learning import absorb
from hdfa_plugins.tasks.incremental.predictor import Logits
from hdfa_plugins.tasks.incremental.rows import BLOCK, LONG, Rows
from hdfa_plugins.tasks.incremental.snapshot import Snapshot, locally
from hdfa_plugins.tasks.incremental.stored import pack, unpack
from hdfa_plugins.tasks.labels import (
    Label,
    index_labels,
    places_of,
    plain_label,
    require_one_type,
)

Array = ArrayLike | Tensor
_FIRST_SAMPLES = 1024  # which fix the embedding


class HDFA:
    """A classifier of fixed features that learns new classes without the old ones' data.

    Features are (N, d) arrays, tensors or DataFrames, and labels are integers or strings. A call
    that is refused changes nothing. After edits, the next answer takes one refit, however many
    they were. Threads may answer and edit at once. `notes` is a dictionary of your own, which is
    saved along as JSON.

    Args:
        settings: `Settings()` if left out.
        **changes: Single fields of `settings`, such as `rank=32`.

    Example:
        >>> model = HDFA().fit([[0, 1], [1, 0]], ["up", "right"])
        >>> model.add_classes([[0, -1]], ["down"]).predict([[0.1, -0.8]]).tolist()
        ['down']
        >>> model.remove_classes(["right"]).rename_classes({"up": "north"}).classes
        ['north', 'down']
    """

    def __init__(self, settings: Settings | None = None, **changes: Any) -> None:
        self.settings = replace(settings or Settings(), **changes)
        refuse_idle(self.settings, "classifier", changes)
        self.notes: dict[str, Any] = {}
        self._snapshot: Snapshot | None = None
        self._device: torch.device | None = None
        self._editing = threading.RLock()  # Edits take turns. Answers wait for none.

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of `predict_proba`'s columns."""
        return list(now.names) if (now := self._snapshot) else []

    @property
    def counts(self) -> list[int]:
        """How many samples of each of `classes` have been learned."""
        if (now := self._snapshot) is None:
            return []
        return now.learned.statistics.count[now.learned.statistics.classes.argsort()].tolist()

    def fit(self, features: Array, labels: Array) -> Self:
        """Start afresh, and learn these classes."""
        with self._editing, locally():
            rows = Rows(features)
            model = Model.of_width(rows.width, self.settings).to(
                device := self._device or rows.device
            )
            model.settle(rows.take(slice(None, None, 1 + len(rows) // _FIRST_SAMPLES), device))
            names, _ = _take_in(model, (), rows, labels, afresh=False)
            model.refit()
            self._snapshot = Snapshot(model, names, rows.columns)
        return self

    def add_classes(self, features: Array, labels: Array, *, replace: bool = False) -> Self:
        """Learn new classes, or more samples of known ones. With `replace`, those start afresh."""
        with self._editing, locally():
            if (now := self._snapshot) is None:
                return self.fit(features, labels)
            model = now.learned.fork()
            names, ids = _take_in(model, now.names, Rows(features, now.columns), labels, replace)
            self._snapshot = _edited(model, names, now.columns, ids)
        return self

    def remove_classes(self, names: Iterable[Label]) -> Self:
        """Forget classes. The later ones move up in `classes`."""
        with self._editing, locally():
            now = snapshot_of(self)
            listed = [names] if isinstance(names, str | int) else names
            gone = set(places_of(map(plain_label, listed), now.names))
            if len(gone) == len(now.names):
                raise ValueError(
                    "That would remove every class. Keep one, or fit a new classifier."
                )
            model = now.learned.fork()
            with full_precision(model.statistics.mean.device):
                model.remove(sorted(gone))
            kept = tuple(name for k, name in enumerate(now.names) if k not in gone)
            self._snapshot = _edited(model, kept, now.columns, [])
        return self

    def rename_classes(self, names: Mapping[Label, Label]) -> Self:
        """Give classes new labels, as {old: new}. Two classes may swap theirs."""
        with self._editing:
            now = snapshot_of(self).settled()
            renamed, ids = list(now.names), places_of(map(plain_label, names), now.names)
            for k, name in zip(ids, names.values(), strict=True):
                renamed[k] = plain_label(name)
            require_one_type(renamed)
            if len(set(renamed)) < len(renamed):
                name = next(name for name in names.values() if renamed.count(name) > 1)
                raise ValueError(
                    f"The name {name!r} is in use. Choose another, or remove that class."
                )
            self._snapshot = replace(now, names=tuple(renamed))
        return self

    def predict_proba(self, features: Array) -> NDArray[np.float32]:
        """(N, classes) probabilities, given that each sample is of a known class."""
        return snapshot_of(self).answer(features, lambda logits: logits.softmax(-1))

    def predict(self, features: Array) -> NDArray[Any]:
        """The most probable label of each sample."""
        return (now := snapshot_of(self)).labels[now.best(features)]

    def unknown_score(self, features: Array) -> NDArray[np.float32]:
        """(N,): higher for a sample of no known class."""
        return snapshot_of(self).unknown_score(features)

    def is_unknown(self, features: Array, false_rejection: float = 0.05) -> NDArray[np.bool_]:
        """(N,) booleans, True for about the share `false_rejection` of known classes' samples.

        The first call after a change sets the threshold, which takes up to five refits.
        """
        return (now := snapshot_of(self)).unknown_score(features) > now.threshold(false_rejection)

    def module(self) -> nn.Module:
        """A frozen copy that takes (N, d) features to logits, with columns as in `classes`."""
        now = snapshot_of(self)
        return Logits(*copy.deepcopy((now.model.classifier, now.detector)))

    def to(self, device: torch.device | str) -> Self:
        """Compute there from now on. Until then it is where the first features were."""
        with self._editing, locally():
            self._device, now = torch.empty(0, device=device).device, self._snapshot
            if now is not None and now.learned.statistics.mean.device != self._device:
                now = now.settled()
                moved = now.learned.fork().to(device)
                judge = None if now.stored_judge in (None, now.learned) else now.judge.fork()
                self._snapshot = replace(
                    now, learned=moved, stored_judge=judge and judge.to(device)
                )
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically. A loaded classifier can go on learning."""
        now = snapshot_of(self)
        metadata: dict[str, Any] = {"settings": asdict(now.model.settings), "classes": now.names}
        metadata |= {"notes": self.notes, "columns": now.columns}
        with locally():
            CLASSIFIER.write(path, pack(now.model, now.judge), metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what any release saved, onto the CPU."""
        with locally(), CLASSIFIER.read(path) as (tensors, metadata):
            loaded, names = cls(), tuple(metadata["classes"])
            loaded.settings, loaded.notes = Settings(**metadata["settings"]), metadata["notes"]
            if len(set(map(plain_label, names))) < len(names):
                raise ValueError("it names a class twice")
            model, judge = unpack(tensors, loaded.settings, len(names))
            loaded._snapshot = Snapshot(model, names, metadata["columns"], stored_judge=judge)
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_editing"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _editing=threading.RLock())


def snapshot_of(model: HDFA) -> Snapshot:
    """What the classifier knows now. Later edits do not change it."""
    if model._snapshot is None:
        raise ValueError("This HDFA knows no classes yet. Call fit(features, labels) first.")
    return model._snapshot


def _edited(
    model: Model, names: tuple[Label, ...], columns: list[str] | None, ids: list[int]
) -> Snapshot:
    # Flows trained on the user's data can diverge, which must show now and change nothing.
    lazy = model.settings.refit and not model.meta_trained
    if lazy:
        model.classifier.fit.forget()
    else:
        model.refit(None if model.settings.refit else model.statistics.classes.new_tensor(ids))
    return Snapshot(model, names, columns, stale=lazy)


def _take_in(
    model: Model, known: tuple[Label, ...], rows: Rows, labels: Array, afresh: bool
) -> tuple[tuple[Label, ...], list[int]]:
    """Add samples to the model's statistics. All its names then, and the ids of those given."""
    found, places = index_labels(labels, len(rows))
    require_one_type([*known[:1], found[0]])
    names = {name: k for k, name in enumerate(dict.fromkeys([*known, *found]))}
    ids, sizes, statistics = [names[name] for name in found], np.bincount(places), model.statistics
    rank = max(min(statistics.rank, int(sizes.max()) - 1), statistics.factor.shape[1])
    require_room_for_classes(len(names), rank, rows.width)
    groups, device = np.split(places.argsort(kind="stable"), sizes.cumsum()), statistics.mean.device

    def blocks() -> Iterator[tuple[int, Tensor]]:
        for k, group in progress(
            zip(ids, groups, strict=False), "Reading", len(ids), len(rows) >= LONG
        ):
            for at in range(0, len(group), BLOCK):
                yield k, model.embed(rows.take(group[at : at + BLOCK], device))

    with full_precision(device):
        if afresh:
            statistics.remove(statistics.classes.new_tensor(ids))
        absorb(model, len(ids), blocks())
    return tuple(names), ids
