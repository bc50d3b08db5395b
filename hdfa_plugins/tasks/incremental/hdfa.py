"""HDFA for people who have only features and labels."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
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
from hdfa_plugins.method.settings import PLUGIN_ONLY, Settings, warn_if_idle
from hdfa_plugins.tasks.incremental.learning import absorb
from hdfa_plugins.tasks.incremental.predictor import Logits
from hdfa_plugins.tasks.incremental.rows import BLOCK, Rows
from hdfa_plugins.tasks.incremental.stored import new_model, pack, unpack
from hdfa_plugins.tasks.incremental.unknown import Detector
from hdfa_plugins.tasks.labels import (
    Label,
    index_labels,
    label_array,
    places_of,
    plain_label,
    require_one_type,
)

Array = ArrayLike | Tensor
_IDLE = (*PLUGIN_ONLY, "whiten")
_FIRST_SAMPLES = 1024  # which fix the embedding
_LONG = 100_000  # rows, from which a progress bar is worth drawing


class HDFA:
    """A classifier of fixed features that learns new classes without the old ones' data.

    Features are (N, d) arrays, tensors or DataFrames, and labels are integers or strings. A call
    that is refused changes nothing. After edits, the next answer takes one refit, however many
    they were. `notes` is a dictionary of your own, which is saved along as JSON.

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
        if idle := [name for name in changes if name in _IDLE]:
            raise ValueError(f"HDFA has no use for the setting {idle[0]}. Leave it out.")
        self.settings = replace(settings or Settings(), **changes)
        warn_if_idle(self.settings, "HDFA", *_IDLE)
        self.notes: dict[str, Any] = {}
        self._names: list[Label] = []
        self._columns: list[str] | None = None
        self._model: Model | None = None  # It is replaced, never changed: threads may share it.
        self._device: torch.device | None = None
        self._stale = False
        # These are derived when first needed.
        self._detector: Detector | None = None
        self._logits: Callable[[Tensor], Tensor] | None = None
        self._labels: NDArray[Any] | None = None

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of `predict_proba`'s columns."""
        return list(self._names)

    @property
    def counts(self) -> list[int]:
        """How many samples of each of `classes` have been learned."""
        if self._model is None:
            return []
        return self._model.statistics.count[self._model.statistics.classes.argsort()].tolist()

    def fit(self, features: Array, labels: Array) -> Self:
        """Start afresh, and learn these classes."""
        rows = Rows(features)
        model = new_model(rows.width, self.settings).to(device := self._device or rows.device)
        model.settle(rows.take(slice(None, None, 1 + len(rows) // _FIRST_SAMPLES), device))
        names, _ = _take_in(model, [], rows, labels, afresh=False)
        model.refit()
        self._columns = rows.columns
        return self._become(model, names, stale=False)

    def add_classes(self, features: Array, labels: Array, *, replace: bool = False) -> Self:
        """Learn new classes, or more samples of known ones. With `replace`, those start afresh."""
        if self._model is None:
            return self.fit(features, labels)
        model = self._model.fork()
        names, ids = _take_in(model, self._names, Rows(features, self._columns), labels, replace)
        return self._edited(model, names, ids)

    def remove_classes(self, names: Iterable[Label]) -> Self:
        """Forget classes. The later ones move up in `classes`."""
        gone = set(self._ids([names] if isinstance(names, str | int) else names))
        if len(gone) == len(self._names):
            raise ValueError("That would remove every class. Keep one, or fit a new classifier.")
        model = self._known().fork()
        with full_precision(model.statistics.mean.device):
            model.remove(sorted(gone))
        return self._edited(model, [n for k, n in enumerate(self._names) if k not in gone], [])

    def rename_classes(self, names: Mapping[Label, Label]) -> Self:
        """Give classes new labels, as {old: new}. Two classes may swap theirs."""
        renamed = list(self._names)
        for k, name in zip(self._ids(names), names.values(), strict=True):
            renamed[k] = plain_label(name)
        require_one_type(renamed)
        if len(set(renamed)) < len(renamed):
            name = next(name for name in names.values() if renamed.count(name) > 1)
            raise ValueError(f"The name {name!r} is in use. Choose another, or remove that class.")
        self._names, self._labels = renamed, None
        return self

    def predict_proba(self, features: Array) -> NDArray[np.float32]:
        """(N, classes) probabilities, given that each sample is of a known class."""
        return self._answer(features, lambda logits: logits.softmax(-1))

    def predict(self, features: Array) -> NDArray[Any]:
        """The most probable label of each sample."""
        best = self._answer(features, lambda logits: logits.argmax(-1))
        self._labels = label_array(self._names) if self._labels is None else self._labels
        return self._labels[best]

    def unknown_score(self, features: Array) -> NDArray[np.float32]:
        """(N,): higher for a sample of no known class."""
        return self._in_chunks(features, partial(self._detecting(), self._fitted().classifier))

    def is_unknown(self, features: Array, false_rejection: float = 0.05) -> NDArray[np.bool_]:
        """(N,) booleans, True for about the share `false_rejection` of known classes' samples.

        The first call after a change sets the threshold, which takes up to five refits.
        """
        return self.unknown_score(features) > self._threshold(false_rejection)

    def module(self) -> nn.Module:
        """A frozen copy that takes (N, d) features to logits, with columns as in `classes`."""
        return Logits(*copy.deepcopy((self._fitted().classifier, self._detecting())))

    def to(self, device: torch.device | str) -> Self:
        """Compute there from now on. Until then it is where the first features were."""
        self._device = torch.empty(0, device=device).device
        if self._model is not None and self._model.statistics.mean.device != self._device:
            self._become(self._model.fork().to(device), self._names, self._stale)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically. A loaded classifier can go on learning."""
        model = self._fitted()
        metadata = {"settings": asdict(model.settings), "classes": self._names, "notes": self.notes}
        CLASSIFIER.write(path, pack(model), metadata | {"columns": self._columns})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what any release saved, onto the CPU."""
        with CLASSIFIER.read(path) as (tensors, metadata):
            loaded, names = cls(), metadata["classes"]
            loaded.settings = Settings(**metadata["settings"])
            loaded.notes, loaded._columns = metadata["notes"], metadata["columns"]
            if len(set(map(plain_label, names))) < len(names):
                raise ValueError("it names a class twice")
            return loaded._become(unpack(tensors, loaded.settings, len(names)), names, stale=False)

    def _become(self, model: Model, names: list[Label], stale: bool) -> Self:
        self._model, self._names, self._stale = model, names, stale
        self._detector = self._logits = self._labels = None
        return self

    def _edited(self, model: Model, names: list[Label], ids: list[int]) -> Self:
        # Flows trained on the user's data can diverge, which must show now and change nothing.
        lazy = model.settings.refit and not model.meta_trained
        if lazy:
            model.classifier.fit.forget()
        else:
            model.refit(None if model.settings.refit else model.statistics.classes.new_tensor(ids))
        return self._become(model, names, stale=lazy)

    def _known(self) -> Model:
        if self._model is None:
            raise ValueError("This HDFA knows no classes yet. Call fit(features, labels) first.")
        return self._model

    def _fitted(self) -> Model:
        if self._stale:
            model = self._known().fork()
            model.refit()
            self._model, self._stale = model, False
        return self._known()

    def _detecting(self) -> Detector:
        self._detector = self._detector or Detector.of(self._fitted())
        return self._detector

    def _threshold(self, false_rejection: float) -> float:
        model, detector = self._fitted(), self._detecting()
        if len(detector.held_out) != len(model.statistics.probes):
            detector.calibrate(model)
        return detector.threshold(model.classifier, false_rejection)

    def _answer(self, features: Array, read: Callable[[Tensor], Tensor]) -> NDArray[Any]:
        """What `read` makes of each sample's logits."""
        with torch.no_grad():
            logits = self._logits = self._logits or self._fitted().classifier.by_class()
        return self._in_chunks(features, lambda x: read(logits(x)))

    @torch.no_grad()
    def _in_chunks(self, features: Array, read: Callable[[Tensor], Tensor]) -> NDArray[Any]:
        model, rows = self._fitted(), Rows(features, self._columns)
        size, answers = model.classifier.chunk(), np.empty(0)
        blocks = enumerate(rows.blocks(size, model.statistics.mean.device))
        for k, x in progress(blocks, "Predicting", len(rows) // size, len(rows) >= _LONG):
            part = read(x).cpu().numpy()
            answers = answers if k else np.empty((len(rows), *part.shape[1:]), part.dtype)
            answers[k * size : (k + 1) * size] = part
        return answers

    def _ids(self, names: Iterable[Any]) -> list[int]:
        self._known()
        return places_of(map(plain_label, names), self._names)


def _take_in(
    model: Model, known: list[Label], rows: Rows, labels: Array, afresh: bool
) -> tuple[list[Label], list[int]]:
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
            zip(ids, groups, strict=False), "Reading", len(ids), len(rows) >= _LONG
        ):
            for at in range(0, len(group), BLOCK):
                yield k, model.embed(rows.take(group[at : at + BLOCK], device))

    with full_precision(device):
        if afresh:
            statistics.remove(statistics.classes.new_tensor(ids))
        absorb(model, len(ids), blocks())
    return list(names), ids
