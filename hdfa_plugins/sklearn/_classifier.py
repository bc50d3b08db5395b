"""The adapter: scikit-learn's conventions on one side, `HDFA` on the other."""

import copy
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from hdfa_plugins.classifier.hdfa import HDFA, snapshot_of
from hdfa_plugins.classifier.inputs import index_labels
from hdfa_plugins.classifier.snapshot import Snapshot
from hdfa_plugins.core.settings import Loss, ReadoutName, Settings

_FLOATS = (np.float64, np.float32, np.float16)


class HDFAClassifier(ClassifierMixin, BaseEstimator):
    """A classifier for few samples, whose `partial_fit` takes new classes at any time.

    `priors` is as for `HDFA`, or a list of shares in the order of `classes_`. The other parameters
    are fields of `Settings`, which docs/api.md explains.

    Attributes:
        classes_: The sorted labels, which are the columns of `predict_proba`.
        model_: The fitted `HDFA`, which can be saved, exported or edited. It has labels that are
            whole numbers as integers, and its classes stand in order of arrival.
        n_features_in_: The width of the features.
        feature_names_in_: Their names, if they came as a DataFrame.

    Example:
        >>> classifier = HDFAClassifier(rank=32).fit([[0, 1], [1, 0]], ["up", "right"])
        >>> classifier.partial_fit([[0, -1]], ["down"]).predict([[0.1, -0.8]]).tolist()
        ['down']
    """

    model_: HDFA
    _declared: NDArray[Any]  # The classes that have no samples yet. It has the labels' dtype.

    def __init__(
        self,
        *,
        priors: Any = "equal",
        rank: int = Settings.rank,
        probes: int = Settings.probes,
        flows: bool = Settings.flows,
        augment: bool = Settings.augment,
        pairs: int = Settings.pairs,
        loss: Loss = Settings.loss,
        readout: ReadoutName = Settings.readout,
        curvature: float = Settings.curvature,
        scale: float = Settings.scale,
        inner_steps: int = Settings.inner_steps,
        step_size: float = Settings.step_size,
        rivals: int = Settings.rivals,
        meta_steps: int = Settings.meta_steps,
        meta_lr: float = Settings.meta_lr,
        seed: int = Settings.seed,
    ) -> None:
        self.priors = priors
        self.rank = rank
        self.probes = probes
        self.flows = flows
        self.augment = augment
        self.pairs = pairs
        self.loss = loss
        self.readout = readout
        self.curvature = curvature
        self.scale = scale
        self.inner_steps = inner_steps
        self.step_size = step_size
        self.rivals = rivals
        self.meta_steps = meta_steps
        self.meta_lr = meta_lr
        self.seed = seed

    @property
    def classes_(self) -> NDArray[Any]:
        return np.unique(self._labels(snapshot_of(self.model_)))

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Start afresh, and learn these classes."""
        return self._learn(X, y, None, sample_weight, first=True)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn more. Any of `classes` that has no samples yet gets a column of zeros."""
        return self._learn(X, y, classes, sample_weight, first=not hasattr(self, "model_"))

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float32]:
        """Under `priors`, which by default take all classes to be equally common."""
        X, now = self._checked(X), snapshot_of(self.model_)
        classes, columns = np.unique(self._labels(now), return_inverse=True)
        probabilities = np.zeros((X.shape[0], len(classes)), np.float32)
        probabilities[:, columns[: len(now.names)]] = now.answer(X, lambda z: z.softmax(-1))
        return probabilities

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        X, now = self._checked(X), snapshot_of(self.model_)
        return self._labels(now)[now.best(X)]

    def unknown_score(self, X: ArrayLike) -> NDArray[np.float32]:
        """Higher for a sample of no known class."""
        X = self._checked(X)
        return self.model_.unknown_score(X)

    def is_unknown(self, X: ArrayLike, false_rejection: float = 0.05) -> NDArray[np.bool_]:
        """True for about the share `false_rejection` of known classes' samples."""
        X = self._checked(X)
        return self.model_.is_unknown(X, false_rejection)

    def calibrate(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Set the temperature and the threshold on held-out samples, which are not learned."""
        X = self._checked(X)
        self.model_.calibrate(X, y)
        return self

    def sample(self, draws: int) -> tuple[NDArray[np.float32], NDArray[Any]]:
        """`draws` augmented features of each class, and their labels."""
        check_is_fitted(self, "model_")
        labels = self._labels(now := snapshot_of(self.model_))[: len(now.names)]
        return self.model_.sample(draws)[0], labels.repeat(draws)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _labels(self, now: Snapshot) -> NDArray[Any]:
        """The model's classes, in its order and in the user's dtype, and then the declared ones."""
        labels, declared = now.labels, self._declared
        if (labels.dtype.kind == "U") != (declared.dtype.kind == "U") and declared.dtype != object:
            return labels  # They have been renamed from numbers to strings, or back.
        typed = labels.astype(declared.dtype)
        return np.concatenate([typed if (typed == labels).all() else labels, declared])

    def _checked(self, X: ArrayLike) -> NDArray[Any]:
        check_is_fitted(self, "model_")
        return validate_data(self, X, reset=False, dtype=_FLOATS, accept_sparse="csr")

    def _learn(self, X: Any, y: Any, classes: Any, weights: Any, first: bool) -> Self:
        if isinstance(y, list) and any(isinstance(label, str) for label in y):
            index_labels(y, len(y))  # NumPy would turn a missing one into "nan".
        # Validation notes the width and the names, which must not outlast a refusal.
        trial = copy.copy(self)
        X, y = validate_data(trial, X, y, reset=first, dtype=_FLOATS, accept_sparse="csr")
        check_classification_targets(y)
        earlier = [] if first else [self.classes_]
        declared = [
            *([] if first else [self._declared]),
            np.asarray(y[:0] if classes is None else classes),
        ]
        unique_labels(y, *earlier, *filter(len, declared))  # It refuses strings among numbers.
        changes = {
            k: v.item() if isinstance(v, np.generic) else v for k, v in self.get_params().items()
        }
        if hasattr(trial, "feature_names_in_") and not issparse(X):
            X = pd.DataFrame(X, columns=trial.feature_names_in_, copy=False)
        priors, awaited = changes.pop("priors"), np.concatenate([y[:0], *filter(len, declared)])
        if first:
            trial.model_ = HDFA(
                Settings(**changes), priors=_by_label(priors, np.union1d(awaited, y))
            )
        trial.model_.add_classes(X, y, weights)
        learned = y if weights is None else y[np.broadcast_to(np.asarray(weights), len(y)) > 0]
        trial._declared = np.setdiff1d(awaited, learned)
        self.__dict__ = trial.__dict__
        return self


def _by_label(priors: Any, classes: NDArray[Any]) -> Any:
    if isinstance(priors, str) or hasattr(priors, "items"):
        return priors
    if np.shape(priors) != classes.shape:
        raise ValueError(
            f"There are {len(classes)} classes, but priors has shape {np.shape(priors)}. Give one "
            "share for each class, in their sorted order."
        )
    return dict(zip(classes, priors, strict=True))
