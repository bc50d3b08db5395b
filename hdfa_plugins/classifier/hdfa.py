"""HDFA for people who have only features and labels."""

import copy
import os
import threading
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.distributed import alone
from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.storage import CLASSIFIER
from hdfa_plugins.classifier.calibration import calibrated
from hdfa_plugins.classifier.files import Logits, pack, unpack
from hdfa_plugins.classifier.inputs import (
    NO_ROWS,
    Arrival,
    EarlyRows,
    Label,
    Priors,
    Rows,
    apply_priors,
    checked_priors,
    places_of,
    plain_label,
    require_one_type,
)
from hdfa_plugins.classifier.snapshot import Snapshot, locally
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.sampling import sample
from hdfa_plugins.core.settings import Settings, refuse_unused

Array = ArrayLike | Tensor


class HDFA:
    """A classifier of fixed features that learns new classes without the old ones' data.

    Features are (N, d) arrays, tensors, sparse matrices or DataFrames, and labels are integers or
    strings. A call that is refused changes nothing. After edits, the next answer takes one refit,
    however many they were. Threads may answer and edit at once. `notes` is a dictionary of your
    own, which is saved along as JSON.

    Arrays are read in pieces, so a memory-mapped one may be larger than memory. Copies of a sample
    add to its weight but are no new evidence, and a `sample_weight` of 2 is like a copy. Up to
    `probes` samples wait in memory to set the threshold, until one is asked for or the classifier
    is saved. With `probes=0` the threshold is only predicted, and its rate can be off twofold.
    Under `torchrun`, each process's classifier is its own.

    Args:
        settings: `Settings()` if left out.
        priors: How common the classes are: "equal", "observed", or {label: share}.
        **changes: Single fields of `settings`, such as `rank=32`.

    Example:
        >>> model = HDFA().fit([[0, 1], [1, 0]], ["up", "right"])
        >>> model.add_classes([[0, -1]], ["down"]).predict([[0.1, -0.8]]).tolist()
        ['down']
        >>> model.remove_classes(["right"]).rename_classes({"up": "north"}).classes
        ['north', 'down']
    """

    def __init__(
        self, settings: Settings | None = None, *, priors: Priors = "equal", **changes: Any
    ) -> None:
        self.settings = replace(settings or Settings(), **changes)
        refuse_unused(self.settings, "classifier", changes)
        self.notes: dict[str, Any] = {}
        self._priors = checked_priors(priors)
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

    @property
    def priors(self) -> Priors:
        """What every probability and prediction assumes. Setting them takes no refit."""
        return copy.copy(self._priors)

    @priors.setter
    def priors(self, priors: Priors) -> None:
        with self._editing, locally():
            priors = checked_priors(priors)
            if (now := self._snapshot) is not None:
                now = now.forked()
                apply_priors(priors, now.learned, now.names)
            self._priors, self._snapshot = priors, now

    def fit(self, features: Array, labels: Array, sample_weight: Array | None = None) -> Self:
        """Start afresh, and learn these classes. A sample of weight 2 is like one given twice."""
        with self._editing, locally():
            arrival = Arrival(Rows(features), labels, sample_weight, self._device)
            model = arrival.new_model(self.settings)
            names, _ = arrival.enter(model, (), afresh=False)
            apply_priors(self._priors, model, names)
            model.refit()
            early = arrival.early_rows(NO_ROWS, names, self.settings)
            self._snapshot = Snapshot(model, names, arrival.rows.columns, early=early)
        return self

    def add_classes(
        self,
        features: Array,
        labels: Array,
        sample_weight: Array | None = None,
        *,
        replace: bool = False,
    ) -> Self:
        """Learn new classes, or more samples of known ones. With `replace`, those start afresh."""
        with self._editing, locally():
            if (now := self._snapshot) is None:
                return self.fit(features, labels, sample_weight)
            rows, settings = Rows(features, now.columns), now.learned.settings
            arrival = Arrival(rows, labels, sample_weight, now.learned.statistics.mean.device)
            fits = not replace and rows.width == now.learned.classifier.in_features
            early = now.early if fits else None
            model = arrival.new_model(settings, early) if early else now.learned.fork()
            names, ids = arrival.enter(model, now.names, replace)
            early = early and arrival.early_rows(early, names, settings)
            return self._edit(model, names, ids, now.columns, early)

    def calibrate(self, features: Array, labels: Array) -> Self:
        """Set the temperature and the threshold on held-out samples, which are not learned."""
        with self._editing, locally():
            now = snapshot_of(self)
            with full_precision(now.learned.statistics.mean.device):
                self._snapshot = calibrated(now, features, labels)
        return self

    def remove_classes(self, names: Iterable[Label]) -> Self:
        """Forget classes. The later ones move up in `classes`."""
        with self._editing, locally():
            now = snapshot_of(self)
            listed = [names] if isinstance(names, str | int | np.generic) else names
            gone = set(places_of(map(plain_label, listed), now.names))
            if len(gone) == len(now.names):
                raise ValueError(
                    "That would remove every class. Keep one, or fit a new classifier."
                )
            model = now.learned.fork()
            with full_precision(model.statistics.mean.device):
                model.remove(sorted(gone))
            kept = tuple(name for k, name in enumerate(now.names) if k not in gone)
            return self._edit(model, kept, [], now.columns)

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
            if not isinstance(old := self._priors, str):
                waiting = {name: share for name, share in old.items() if name not in now.names}
                self._priors = waiting | dict(
                    zip(renamed, map(old.__getitem__, now.names), strict=True)
                )
            self._snapshot = replace(now, names=tuple(renamed))
        return self

    def predict_proba(self, features: Array) -> NDArray[np.float32]:
        """(N, classes) probabilities under `priors`, given that each sample is of some class."""
        return snapshot_of(self).answer(features, lambda logits: logits.softmax(-1))

    def predict(self, features: Array) -> NDArray[Any]:
        """The most probable label of each sample."""
        return (now := snapshot_of(self)).labels[now.best(features)]

    def unknown_score(self, features: Array) -> NDArray[np.float32]:
        """(N,): higher for a sample of no known class."""
        return snapshot_of(self).unknown_score(features)

    def is_unknown(self, features: Array, false_rejection: float = 0.05) -> NDArray[np.bool_]:
        """(N,) booleans, True for about the share `false_rejection` of known classes' samples.

        The first call or save after a change sets the threshold, which takes up to five refits.
        """
        return (now := self._sealed()).unknown_score(features) > now.threshold(false_rejection)

    def sample(
        self, draws: int, *, seed: int | None = None
    ) -> tuple[NDArray[np.float32], NDArray[Any]]:
        """`draws` augmented features of each class, in the space you gave, and their labels."""
        now = snapshot_of(self)
        seed = now.model.settings.seed if seed is None else seed
        with locally(), seeded(seed, now.model.statistics.mean.device):
            features = sample(now.model, draws).flatten(0, 1)
        return features.float().cpu().numpy(), now.labels.repeat(draws)

    def module(self) -> nn.Module:
        """A frozen copy that takes (N, d) features to logits, with columns as in `classes`."""
        now = snapshot_of(self)
        return Logits(*copy.deepcopy((now.model.classifier, now.detector)))

    def to(self, device: torch.device | str) -> Self:
        """Compute there from now on. Until then it is where the first features were."""
        with self._editing, locally():
            self._device, now = torch.empty(0, device=device).device, self._snapshot
            if now is not None and now.learned.statistics.mean.device != self._device:
                now = now.forked()
                for model in filter(None, (now.learned, now.stored_scorer)):
                    model.to(device)
                self._snapshot = now
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically. A loaded classifier can go on learning."""
        with self._editing:
            now, priors = self._sealed(), self._priors
        metadata: dict[str, Any] = {"settings": asdict(now.model.settings), "classes": now.names}
        metadata |= {"notes": self.notes, "columns": now.columns}
        metadata["priors"] = priors if isinstance(priors, str) else list(priors.items())
        with locally(), alone():
            CLASSIFIER.write(path, pack(now.model, now.scorer), metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what any release saved, onto the CPU."""
        with locally(), CLASSIFIER.read(path) as (tensors, metadata):
            loaded, names = cls(), tuple(metadata["classes"])
            loaded.settings, loaded.notes = Settings(**metadata["settings"]), metadata["notes"]
            priors = metadata["priors"]
            loaded._priors = checked_priors(priors if isinstance(priors, str) else dict(priors))
            if len(set(map(plain_label, names))) < len(names):
                raise ValueError("it names a class twice")
            model, scorer = unpack(tensors, loaded.settings, len(names))
            loaded._snapshot = Snapshot(model, names, metadata["columns"], stored_scorer=scorer)
        return loaded

    def _edit(
        self,
        model: Model,
        names: tuple[Label, ...],
        ids: list[int],
        columns: list[str] | None,
        early: EarlyRows | None = None,
    ) -> Self:
        """Swap in a model whose statistics have changed, among them those of the classes `ids`."""
        apply_priors(self._priors, model, names)
        # ODEs trained on the user's data can diverge, which must show now and change nothing.
        if lazy := model.settings.refit and not model.meta_trained:
            model.renew_estimator()
            model.classifier.fit.forget()
        else:
            model.refit(None if model.settings.refit else model.statistics.classes.new_tensor(ids))
        self._snapshot = Snapshot(model, names, columns, stale=lazy, early=early)
        return self

    def _sealed(self) -> Snapshot:
        """What it knows, without any sample. It keeps only that, unless an edit is running."""
        sealed = (now := snapshot_of(self)).sealed()
        if self._editing.acquire(blocking=False):
            self._snapshot = sealed if self._snapshot is now else self._snapshot
            self._editing.release()
        return sealed

    def __getstate__(self) -> dict[str, Any]:
        with self._editing:
            if self._snapshot is not None:
                self._sealed()
            return {name: value for name, value in vars(self).items() if name != "_editing"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _editing=threading.RLock())


def snapshot_of(model: HDFA) -> Snapshot:
    """What the classifier knows now. Later edits do not change it."""
    if model._snapshot is None:
        raise ValueError("This HDFA knows no classes yet. Call fit(features, labels) first.")
    return model._snapshot
