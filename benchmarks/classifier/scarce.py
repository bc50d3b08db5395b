"""Measuring a classifier of features at every shape of data: the scores that two pages share."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import RepeatedStratifiedKFold
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.pretraining.tasks import is_validation
from hdfa_plugins import HDFA
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.incremental.streams import CLASS_ORDER_SEED
from hdfa_plugins.service.scores import calibration_error, harmonic_mean

SETS = {"cifar": "cifar100-resnet18", "banking": "banking77-minilm", "clinc": "clinc150-minilm"}
DRAWS = 6  # of the small tasks

Classes = list[Tensor]
Scores = dict[str, float]


class Split(NamedTuple):
    """Each class's samples, in order of arrival."""

    train: Classes
    test: Classes

    @property
    def base(self) -> int:
        return round(0.6 * len(self.train))


def read_split(data: Path, name: str, validate: bool) -> Split:
    """With `validate`, the tenth of the training data that no ODE has seen is scored."""
    found = read_features(data / f"{SETS[name]}.npz")
    assert found.is_train is not None
    order = np.random.RandomState(CLASS_ORDER_SEED).permutation(len(found.class_names))
    groups = [by_label(found.labels)[label] for label in order]
    train = [found.features[rows[found.is_train[rows]]] for rows in groups]
    if validate:
        return Split(*([x[is_validation(len(x)) == part] for x in train] for part in (False, True)))
    return Split(train, [found.features[rows[~found.is_train[rows]]] for rows in groups])


def flat(classes: Classes, first: int = 0) -> tuple[Tensor, np.ndarray]:
    return torch.cat(classes), first + np.repeat(range(len(classes)), [len(x) for x in classes])


def drawn(classes: Classes, counts: Any, random: np.random.Generator) -> Classes:
    counts = np.broadcast_to(counts, len(classes))
    return [x[random.permutation(len(x))[:n]] for x, n in zip(classes, counts, strict=True)]


def incremental(split: Split, seed: int, **changes: Any) -> tuple[Scores, HDFA]:
    """Full base classes, then the others from 1, 5 and all samples. Also the base model."""
    random, count, scores = np.random.default_rng(seed), split.base, {}
    base, (x, y) = HDFA(**changes).fit(*flat(split.train[:count])), flat(split.test)
    for name, shots in (("1", 1), ("5", 5), ("all", len(x))):
        new = drawn(split.train[count:], shots, random)
        model = copy.copy(base).add_classes(*flat(new, count))
        probabilities = model.predict_proba(x)
        right = probabilities.argmax(1) == y
        scores[f"accuracy {name}"] = 100 * right.mean()
        scores[f"H {name}"] = 100 * harmonic_mean(right[y < count].mean(), right[y >= count].mean())
        scores[f"ECE {name}"] = calibration_error(probabilities.max(1), right)
    return scores, base


def small_tasks(split: Split, seed: int, **changes: Any) -> Scores:
    """The gain over the cosine to centred class means."""
    random, gains = np.random.default_rng(seed), defaultdict(list)
    shapes = {"12 × 5": np.full(12, 5), "long tail": np.geomspace(40, 1, 40).round().astype(int)}
    for name, counts in list(shapes.items()) * DRAWS:
        chosen = random.permutation(len(split.train))[: len(counts)]
        train = drawn([split.train[k] for k in chosen], counts, random)
        x, y = flat([split.test[k] for k in chosen])
        means = torch.stack([own.mean(0) for own in train])
        # The baseline gets the better of the two centres.
        theirs = max(
            (((x - centre) @ normalize(means - centre).mT).argmax(1).numpy() == y).mean()
            for centre in (means.mean(0), torch.cat(train).mean(0))
        )
        ours = (HDFA(**changes).fit(*flat(train)).predict(x) == y).mean()
        gains[name].append(100 * (ours - theirs))
    return {name: float(np.mean(own)) for name, own in gains.items()}


def false_rejections(split: Split, seed: int, base: HDFA) -> Scores:
    """The share of known classes' fresh samples that is rejected when 5% is asked for."""
    random, count, scores = np.random.default_rng(seed), split.base, {}
    x, _ = flat(split.test[:count])
    for name, shots in (("1", 1), ("5", 5), ("20", 20), ("all", 0)):
        model = HDFA().fit(*flat(drawn(split.train[:count], shots, random))) if shots else base
        scores[f"rejected {name}"] = 100 * model.is_unknown(x, 0.05).mean()
    return scores


def tables(seed: int) -> Iterator[tuple[str, float, float]]:
    """Raw tables: the accuracy of HDFA and of LDA, over two rounds of five folds."""
    for name, (x, y) in _tables(np.random.default_rng(seed)).items():
        folds = list(
            RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=seed).split(x, y)
        )
        ours, theirs = (
            100 * np.mean([(kind().fit(x[a], y[a]).predict(x[b]) == y[b]).mean() for a, b in folds])
            for kind in (HDFA, LinearDiscriminantAnalysis)
        )
        yield name, ours, theirs


def _tables(random: np.random.Generator) -> dict[str, Any]:
    found = {
        name.replace("_", " "): getattr(datasets, f"load_{name}")(return_X_y=True)
        for name in ("iris", "wine", "breast_cancer", "digits")
    }
    y = np.repeat(range(9), 60)
    for name, places in (("line", [y]), ("3 × 3 grid", [y // 3, y % 3])):
        for dim in (2, 10):
            x = random.normal(size=(len(y), dim))
            x[:, : len(places)] += 4 * np.stack(places, 1)
            scales = 10 ** random.uniform(-3, 3, dim)
            found[f"{name}, {dim} columns"] = (x + random.normal(0, 100, dim)) * scales, y
    return found
