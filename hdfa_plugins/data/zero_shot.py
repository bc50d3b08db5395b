"""Zero-shot data, and the xlsa17 layout.

`res101.mat` holds `features` (d × N) and `labels`. `att_splits.mat` holds `att` (attributes ×
classes), `trainval_loc`, `train_loc`, `val_loc`, `test_seen_loc` and `test_unseen_loc`, which count
from 1. `train_loc` and `val_loc` are intersected with `trainval_loc`, because in AWA2 and others
they include test images. MATLAB's v7.3 format is not read.
"""

import zlib
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins._support.messages import some
from hdfa_plugins.data.checks import StrPath, reading
from hdfa_plugins.data.features import as_matrix, per_row, whole_numbers

FEATURES_FILE, SPLITS_FILE = "res101.mat", "att_splits.mat"
_PARTS = ("train", "val", "test_seen", "test_unseen")


@dataclass(frozen=True)
class ZeroShotSet:
    """`features` (N, d), `labels` (N,), `attributes` (C, a), and four disjoint sets of rows.

    `train`, `val` and `test_unseen` share no class. The seen classes are those of `train` and
    `val`, and `test_seen` holds further samples of them.
    """

    features: Tensor
    labels: Tensor
    class_names: tuple[str, ...]
    attributes: Tensor
    train: Tensor
    val: Tensor
    test_seen: Tensor
    test_unseen: Tensor

    def __post_init__(self) -> None:
        if self.attributes.ndim != 2 or len(self.attributes) != len(self.class_names):
            raise ValueError(
                f"The attributes have shape {tuple(self.attributes.shape)}, and there are "
                f"{len(self.class_names)} classes. Give one row for each class."
            )
        rows = {part: set(getattr(self, part).tolist()) for part in _PARTS}
        classes = {part: set(self.labels[getattr(self, part)].tolist()) for part in _PARTS}
        if empty := [part for part in _PARTS if not rows[part]]:
            raise ValueError(f"There are no samples in {some(empty)}. Each part needs some.")
        for first, second in combinations(("train", "val", "test_unseen"), 2):
            if both := classes[first] & classes[second]:
                raise ValueError(
                    f"{first} and {second} overlap in {len(both)} of their classes: "
                    f"{self._named(both)}. Keep each class in one of them."
                )
        if untrained := classes["test_seen"] - classes["train"] - classes["val"]:
            raise ValueError(
                f"Class {self._named(untrained)} is in test_seen but has no samples in train or "
                "val. Give it some, or move it to test_unseen."
            )
        if leaked := rows["test_seen"] & (rows["train"] | rows["val"]):
            raise ValueError(
                f"{len(leaked)} samples of test_seen are also training samples. Keep each in one."
            )

    def _named(self, labels: set[int]) -> str:
        return some(self.class_names[label] for label in sorted(labels))


def read_xlsa17(folder: StrPath) -> ZeroShotSet:
    """Read res101.mat and att_splits.mat, as laid out by Xian et al. (2017)."""
    with reading(folder) as source:
        locations = [f"{part}_loc" for part in ("trainval", *_PARTS)]
        splits = _read_mat(source / SPLITS_FILE, ["att", *locations], ["allclasses_names"])
        samples = _read_mat(source / FEATURES_FILE, ["features", "labels"], [])
        features = as_matrix(samples["features"].T, "features")
        attributes = as_matrix(splits["att"].T, "att")
        labels = _from_one(
            per_row(samples["labels"], "labels", len(features)),
            "labels",
            len(attributes),
            "classes in 'att'",
        )
        trainval, train, val, test_seen, test_unseen = (
            _from_one(splits[name], name, len(features), "samples").unique() for name in locations
        )
        listed = splits.get("allclasses_names", np.arange(1, len(attributes) + 1))
        names = tuple(str(np.squeeze(name)).strip() for name in listed.ravel())
        # In AWA, SUN and FLO, train_loc and val_loc include the seen classes' test images.
        train, val = train[torch.isin(train, trainval)], val[torch.isin(val, trainval)]
        return ZeroShotSet(features, labels, names, attributes, train, val, test_seen, test_unseen)


def _read_mat(path: Path, required: list[str], optional: list[str]) -> dict[str, np.ndarray]:
    from scipy.io.matlab import MatReadError, loadmat

    if not path.is_file():
        raise FileNotFoundError(
            f"{path} does not exist. An xlsa17 folder holds {FEATURES_FILE} and {SPLITS_FILE}."
        )
    try:
        arrays = loadmat(path, variable_names=required + optional)
    except (MatReadError, NotImplementedError, OSError, ValueError, IndexError, zlib.error) as e:
        raise ValueError(
            f"{path.name} is truncated, damaged or in MATLAB's v7.3 format ({e}). Copy it again, "
            "or save it with -v7."
        ) from e
    if missing := [name for name in required if name not in arrays]:
        raise ValueError(f"{path.name} lacks {some(missing)}, which the xlsa17 layout needs.")
    return arrays


def _from_one(array: np.ndarray, name: str, count: int, counted: str) -> Tensor:
    """Turn MATLAB's indices, 1..count, into 0..count-1."""
    values = whole_numbers(array.ravel(), name)
    if len(values) and (values.min() < 1 or values.max() > count):
        raise ValueError(
            f"{name!r} runs from {values.min()} to {values.max()}, and there are {count} "
            f"{counted}. Count from 1, and take both files from the same data set."
        )
    return torch.from_numpy(values - 1)
