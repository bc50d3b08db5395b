"""The adapter: scikit-learn's conventions on one side, `HDFA` on the other."""

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from hdfa_plugins.method.settings import Loss, ReadoutName, Settings
from hdfa_plugins.tasks.incremental.hdfa import HDFA
from hdfa_plugins.tasks.labels import index_labels

_FLOATS = (np.float64, np.float32, np.float16)


class HDFAClassifier(ClassifierMixin, BaseEstimator):
    """A classifier for few samples, whose `partial_fit` takes new classes at any time.

    The parameters are fields of `Settings`, which docs/api.md explains.

    Attributes:
        classes_: The sorted labels, which are the columns of `predict_proba`.
        model_: The fitted `HDFA`, which can be saved or exported. It has labels that are whole
            numbers as integers, and its classes stand in order of arrival.
        n_features_in_: The width of the features.
        feature_names_in_: Their names, if they came as a DataFrame.

    Example:
        >>> classifier = HDFAClassifier(rank=32).fit([[0, 1], [1, 0]], ["up", "right"])
        >>> classifier.partial_fit([[0, -1]], ["down"]).predict([[0.1, -0.8]]).tolist()
        ['down']
    """

    classes_: NDArray[Any]
    model_: HDFA
    _columns: NDArray[np.intp]  # of each of the model's classes

    def __init__(
        self,
        *,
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

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Start afresh, and learn these classes."""
        return self._learn(X, y, None, first=True)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None) -> Self:
        """Learn more. Any of `classes` that has no samples yet gets a column of zeros."""
        return self._learn(X, y, classes, first=not hasattr(self, "model_"))

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float32]:
        X = self._checked(X)
        probabilities = np.zeros((len(X), len(self.classes_)), np.float32)
        probabilities[:, self._columns] = self.model_.predict_proba(X)
        return probabilities

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        X = self._checked(X)
        best = self.model_._answer(X, lambda logits: logits.argmax(-1))
        return self.classes_[self._columns[best]]

    def unknown_score(self, X: ArrayLike) -> NDArray[np.float32]:
        """Higher for a sample of no known class."""
        X = self._checked(X)
        return self.model_.unknown_score(X)

    def is_unknown(self, X: ArrayLike, false_rejection: float = 0.05) -> NDArray[np.bool_]:
        """True for about the share `false_rejection` of known classes' samples."""
        X = self._checked(X)
        return self.model_.is_unknown(X, false_rejection)

    def _checked(self, X: ArrayLike) -> NDArray[Any]:
        check_is_fitted(self, "model_")
        return validate_data(self, X, reset=False, dtype=_FLOATS)

    def _learn(self, X: Any, y: Any, classes: Any, first: bool) -> Self:
        if isinstance(y, list) and any(isinstance(label, str) for label in y):
            index_labels(y, len(y))  # NumPy would turn a missing one into "nan".
        # Validation notes the width and the names, which must not outlast a refusal.
        trial = copy.copy(self)
        X, y = validate_data(trial, X, y, reset=first, dtype=_FLOATS)
        check_classification_targets(y)
        earlier = [] if first else [self.classes_]
        labels = [y, *earlier, *([] if classes is None else [np.asarray(classes)])]
        unique_labels(*labels)  # It refuses a mix of strings and numbers.
        trial.classes_ = np.unique(np.concatenate(labels))
        changes = {
            k: v.item() if isinstance(v, np.generic) else v for k, v in self.get_params().items()
        }
        trial.model_ = (HDFA(**changes) if first else copy.copy(self.model_)).add_classes(X, y)
        column = {label: k for k, label in enumerate(trial.classes_.tolist())}
        trial._columns = np.array([column[label] for label in trial.model_.classes])
        self.__dict__ = trial.__dict__
        return self
