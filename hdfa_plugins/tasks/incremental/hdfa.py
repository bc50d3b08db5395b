"""HDFA for people who have only features and labels."""

import copy
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hdfa_plugins._support.formats import CLASSIFIER
from hdfa_plugins._support.modules import check_finite
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.tasks.incremental.learning import absorb


class HDFA:
    """A classifier of fixed features that learns new classes without the old ones' data.

    Features are (N, d) arrays or tensors, and labels are integers or strings. `notes` is a
    dictionary of your own, such as the backbone's name, which is saved along as JSON.

    Args:
        settings: `Settings()` if left out.

    Example:
        >>> model = HDFA(Settings(meta_steps=0)).fit([[0, 1], [1, 0]], ["up", "right"])
        >>> model.add_classes([[0, -1]], ["down"]).predict([[0.1, -0.8]]).tolist()
        ['down']
    """

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self.notes: dict[str, Any] = {}
        self._names: list[int | str] = []
        self._model: Model | None = None

    @property
    def classes(self) -> list[int | str]:
        """The labels, in the order of `predict_proba`'s columns."""
        return list(self._names)

    def fit(self, features: ArrayLike | Tensor, labels: ArrayLike | Tensor) -> Self:
        """Start afresh: meta-train on these base classes, and learn them."""
        x = _as_features(features)
        model = _new_model(x.shape[1], self.settings).to(x.device)
        model.settle(x)
        return self._learn(model, [], x, labels)

    def add_classes(self, features: ArrayLike | Tensor, labels: ArrayLike | Tensor) -> Self:
        """Learn new classes, or more samples of known ones. On an error nothing changes."""
        if self._model is None:
            return self.fit(features, labels)
        return self._learn(copy.deepcopy(self._model), self._names, _as_features(features), labels)

    @torch.no_grad()
    def predict_proba(self, features: ArrayLike | Tensor) -> NDArray[np.float32]:
        classifier = self._fitted().classifier
        parts = _as_features(features).to(classifier.weight.device).split(8192)
        return torch.cat([classifier(part).softmax(-1) for part in parts]).cpu().numpy()

    def predict(self, features: ArrayLike | Tensor) -> NDArray[Any]:
        return np.asarray(self._names)[self.predict_proba(features).argmax(-1)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically. A loaded classifier can go on learning."""
        metadata = {"settings": asdict(self.settings), "classes": self._names, "notes": self.notes}
        CLASSIFIER.write(path, self._fitted().state_dict(), metadata)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with CLASSIFIER.read(path) as (tensors, metadata):
            loaded = cls(Settings(**metadata["settings"]))
            loaded._names, loaded.notes = metadata["classes"], metadata["notes"]
            loaded._model = _new_model(tensors["statistics.mean"].shape[1], loaded.settings)
            loaded._model.load_state_dict(tensors)
        return loaded

    def _fitted(self) -> Model:
        if self._model is None:
            raise ValueError("This HDFA knows no classes yet. Call fit(features, labels) first.")
        return self._model

    def _learn(self, model: Model, known: Sequence[int | str], x: Tensor, labels: Any) -> Self:
        found, groups = _group(labels, len(x))
        if known and isinstance(known[0], str) != isinstance(found[0], str):
            raise ValueError(
                f"Known labels look like {known[0]!r} and these like {found[0]!r}. "
                "Use integers throughout, or strings throughout."
            )
        ids = {name: k for k, name in enumerate(dict.fromkeys([*known, *found]))}
        x = model.embed(x.to(model.classifier.weight.device))
        blocks = ((ids[name], x[rows]) for name, rows in zip(found, groups, strict=True))
        absorb(model, torch.tensor([ids[name] for name in found]), blocks)
        model.refit()
        self._model, self._names = model, list(ids)
        return self


def _new_model(dim: int, settings: Settings) -> Model:
    return Model(HyperbolicClassifier(dim, readout=settings.readout), settings).eval()


def _as_features(features: ArrayLike | Tensor) -> Tensor:
    if not isinstance(features, Tensor):
        features = torch.from_numpy(np.array(features, dtype=np.float32))
    if features.ndim != 2 or not features.numel():
        raise ValueError(
            f"Features must have shape (samples, dimensions), but have {tuple(features.shape)}. "
            "Flatten or pool images, and give a single sample as one row."
        )
    features = features.detach().float()
    check_finite(features, "The features", "Drop or repair those rows.")
    return features


def _group(labels: Any, count: int) -> tuple[list[int | str], Sequence[Tensor]]:
    """The distinct labels, and the rows of each."""
    values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if values.shape not in {(count,), (count, 1)}:
        raise ValueError(
            f"There are {count} samples but the labels have shape {values.shape}. "
            "Give one label a sample."
        )
    values = np.array(values.ravel().tolist())
    if values.dtype.kind == "f" and np.isfinite(values).all() and (values == values.round()).all():
        values = values.astype(np.int64)
    if values.dtype.kind not in "iubU":
        raise ValueError("Labels must be whole numbers or strings, with none missing.")
    names, inverse, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return names.tolist(), torch.from_numpy(inverse.argsort(kind="stable")).split(sizes.tolist())
