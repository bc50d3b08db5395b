"""Feature files: `.npz` archives of features, labels and, optionally, a split and class names.

- `features` is N × d, of any real dtype. A row with NaN or infinity is refused.
- `labels` are N strings or whole numbers, which may have gaps.
- `is_train` is N booleans, or 0 and 1.
- `class_names` has a name for each class, in ascending order of label. A longer list is indexed by
  label: from 0, or from 1 if the largest label equals its length.
- `train_classes`, `val_classes` and `test_classes` name the classes of a split.
- `format_version` is 1, which is also the default.

An `.npy` file holds the features alone, and `--labels` then names an `.npy` array, a text file of
one label a line, or a table with a column `label`.
"""

import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins._support.messages import require_memory, some
from hdfa_plugins.data.checks import NameIndex, StrPath, identity, reading, repeated, tidy
from hdfa_plugins.data.splits import ClassSplit, resolve_split

FORMAT_VERSION = 1


@dataclass(frozen=True)
class FeatureSet:
    """`features` (N, d) float32, `labels` (N,) int64 in 0..C-1, `is_train` (N,) bool or None.

    `split` is the class split that the data set itself prescribes, if any. `class_numbers` are
    the labels that the file gave the classes, where those were integers. A file that has no labels
    has no `class_names`, and `columns` are a table's headings.
    """

    features: Tensor
    labels: Tensor
    class_names: tuple[str, ...]
    is_train: Tensor | None = None
    split: ClassSplit | None = None
    class_numbers: tuple[int, ...] | None = None
    columns: tuple[str, ...] | None = None

    def with_labels(self, labels: np.ndarray, class_names: np.ndarray | None = None) -> Self:
        labels = per_row(labels, "labels", len(self.features))
        indices, names = _index_labels(labels, class_names)
        first = np.unique(indices.numpy(), return_index=True)[1]
        is_text = labels.dtype.kind in "SU"
        own = labels if is_text or labels.dtype == bool else whole_numbers(labels, "labels")
        numbers = None if is_text else tuple(own[first].tolist())
        return replace(self, labels=indices, class_names=names, class_numbers=numbers)


def unlabelled(features: np.ndarray, exact: bool) -> FeatureSet:
    matrix = as_matrix(features, "features", exact)
    return FeatureSet(matrix, torch.zeros(len(matrix), dtype=torch.long), ())


def read_features(path: StrPath, *, need_labels: bool = True, exact: bool = False) -> FeatureSet:
    """Read a feature file. Nothing in it is unpickled. With `exact`, doubles stay doubles."""
    with reading(path) as source:
        try:
            with zipfile.ZipFile(source) as archive:
                return _from_archive(archive, need_labels, exact)
        except (zipfile.BadZipFile, zlib.error, EOFError, IsADirectoryError) as error:
            raise ValueError(
                "this is not an .npz file, or it is truncated or damaged. Copy it again, or write "
                "it with numpy.savez(path, features=..., labels=...)."
            ) from error


def write_features(path: StrPath, feature_set: FeatureSet) -> None:
    """Write a feature file, which is whole or untouched whatever happens."""
    arrays: dict = {
        "format_version": np.array(FORMAT_VERSION),
        "features": feature_set.features.detach().float().cpu().numpy(),
        "labels": feature_set.labels.cpu().numpy(),
        "class_names": np.array(feature_set.class_names, dtype=str),
    }
    if feature_set.is_train is not None:
        arrays["is_train"] = feature_set.is_train.cpu().numpy()
    if feature_set.split is not None:
        for part, labels in feature_set.split._asdict().items():
            arrays[f"{part}_classes"] = arrays["class_names"][labels]
    # Given a name instead of an open file, NumPy would append ".npz" to it.
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def _from_archive(archive: zipfile.ZipFile, need_labels: bool, exact: bool) -> FeatureSet:
    version = _array(archive, "format_version")
    if version is not None and version.ravel().tolist() != [FORMAT_VERSION]:
        raise ValueError(
            f"the file has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade hdfa-plugins."
        )
    features, labels = _array(archive, "features"), _array(archive, "labels")
    if features is None or (need_labels and labels is None):
        held = some((name.removesuffix(".npy") for name in archive.namelist()), limit=10)
        raise ValueError(
            f"there is no array {'features' if features is None else 'labels'!r}; the file holds "
            f"{held}. Write it with numpy.savez(path, features=..., labels=...)."
        )
    found = unlabelled(features, exact)
    if labels is not None:
        found = found.with_labels(labels, _array(archive, "class_names"))
    entries = [
        (part, name)
        for part in ClassSplit._fields
        if (listed := _array(archive, f"{part}_classes")) is not None
        for name in _text(listed).ravel().tolist()
    ]
    split = resolve_split(entries, NameIndex(found.class_names)) if entries else None
    return replace(
        found, is_train=_as_mask(_array(archive, "is_train"), len(features)), split=split
    )


def _as_mask(is_train: np.ndarray | None, rows: int) -> Tensor | None:
    if is_train is None:
        return None
    is_train = per_row(is_train, "is_train", rows)
    if is_train.dtype.kind not in "biuf" or not np.isin(is_train, (0, 1)).all():
        raise ValueError(
            f"'is_train' holds {some(np.unique(is_train).tolist())}. Give True or False (1 or 0) "
            "for each row."
        )
    return torch.from_numpy(is_train.astype(bool))


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray | None:
    """Read one array, once its header has shown that it is plain data and fits in memory."""
    if f"{name}.npy" not in archive.namelist():
        return None
    npy = np.lib.format
    with archive.open(f"{name}.npy") as file:
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            raise ValueError(
                f"{name!r} holds Python objects, and loading those could run code. Save it after "
                f".astype({'float' if name == 'features' else 'str'})."
            )
        with_float32_copy = dtype.itemsize + (0 if dtype == np.float32 else 4)
        require_memory(
            math.prod(shape) * with_float32_copy,
            f"{name!r} of shape {shape}",
            "Keep fewer samples or dimensions.",
        )
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def as_matrix(array: np.ndarray, name: str, exact: bool = False) -> Tensor:
    """Turn a numeric (N, d) array, or pooled maps (N, d, 1, 1), into a finite float32 tensor."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} has dtype {array.dtype}. Save it as real numbers.")
    if array.ndim < 2 or array.size == 0 or sum(size > 1 for size in array.shape[1:]) > 1:
        raise ValueError(
            f"{name!r} has shape {array.shape}. Save a matrix with one vector in each row."
        )
    with np.errstate(over="ignore"):
        as_it_is = array.dtype in ("f2", "f4", "u1", "i2")  # so that a mapped file is not copied
        dtype: Any = (array.dtype if as_it_is else np.float64) if exact else np.float32
        matrix = np.ascontiguousarray(array.reshape(len(array), -1), dtype=dtype)
    bad = np.flatnonzero(
        ~(np.maximum(-1.0 * matrix.min(1), matrix.max(1)) <= np.finfo(np.float32).max)
    )
    if len(bad):
        raise ValueError(
            f"{name!r} has NaN, infinite or overflowing values in row {some(bad.tolist())} "
            "(counted from 0). Remove those rows or compute them again."
        )
    return torch.from_numpy(matrix)


def per_row(array: np.ndarray, name: str, rows: int) -> np.ndarray:
    """Flatten a row or column that has one value for each of `rows` samples."""
    if array.size != rows or rows not in array.shape:
        one_hot = array.ndim == 2 and len(array) == rows
        raise ValueError(
            f"{name!r} has shape {array.shape}, but there are {rows} rows of features. Give one "
            f"value for each row{' (argmax(1) of one-hot labels)' if one_hot else ''}."
        )
    return array.ravel()


def whole_numbers(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} has dtype {array.dtype}. Save it as whole numbers.")
    if array.dtype.kind == "f":
        bad = np.flatnonzero(~(np.abs(array) < 2.0**63) | (array != array.round()))
        if len(bad):
            raise ValueError(
                f"{name!r} is not a whole number in row {some(bad.tolist())} (counted from 0). "
                "Correct or remove those rows."
            )
    return array if array.dtype == np.uint64 else array.astype(np.int64)


def _text(array: np.ndarray) -> np.ndarray:
    return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)


def _index_labels(
    labels: np.ndarray, class_names: np.ndarray | None
) -> tuple[Tensor, tuple[str, ...]]:
    """Number the classes that occur from 0, and name them."""
    is_text = labels.dtype.kind in "SU"
    labels = _text(labels) if is_text else whole_numbers(labels, "labels")
    if is_text and len(
        blank := np.flatnonzero(np.isin(np.char.strip(labels), ("", "nan", "<NA>")))
    ):
        raise ValueError(
            f"the label is missing in row {some(blank.tolist())} (counted from 0). Fill it in, or "
            "remove those rows."
        )
    values, indices = np.unique(labels, return_inverse=True)
    if class_names is None and is_text:  # Each class takes one of its spellings.
        spelt = {identity(name): tidy(name) for name in values.tolist()}
        values, places = np.unique([spelt[identity(v)] for v in values], return_inverse=True)
        indices = places[indices]
    if class_names is None:
        return torch.from_numpy(indices), tuple(map(str, values.tolist()))
    names = _text(class_names).ravel().tolist()
    if twice := repeated(names):
        raise ValueError(f"'class_names' repeats {some(twice)}. List each class once.")
    positions = np.array(_positions(values.tolist(), names))
    used, indices = np.unique(positions[indices], return_inverse=True)
    return torch.from_numpy(indices), tuple(names[position] for position in used)


def _positions(values: list, names: list[str]) -> Sequence[int]:
    """Find the place in `names` of each of the sorted, distinct label values."""
    if isinstance(values[0], str):
        place = {name: index for index, name in enumerate(names)}
        if unknown := [value for value in values if value not in place]:
            raise ValueError(
                f"'class_names' lacks the labels {some(unknown)}. Add them, or leave it out."
            )
        return [place[value] for value in values]
    if sorted(names) == sorted(map(str, values)) and values != list(range(len(names))):
        return _positions([str(value) for value in values], names)
    if len(values) == len(names):
        return range(len(names))
    if values[0] >= 0 and values[-1] < len(names):
        return values
    if values[0] >= 1 and values[-1] == len(names):
        return [value - 1 for value in values]
    raise ValueError(
        f"'class_names' has {len(names)} names, but 'labels' has {len(values)} classes, from "
        f"{values[0]} to {values[-1]}. Give one name for each class."
    )
