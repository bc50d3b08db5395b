"""Users' labels, which keep their type and identity."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from hdfa_plugins._support.wording import some

Label = int | str


def index_labels(labels: Any, count: int) -> tuple[list[Label], NDArray[np.intp]]:
    """The distinct labels, sorted, and the place among them of each of the `count` samples."""
    labels = labels.cpu() if isinstance(labels, Tensor) else labels
    # Left to itself, NumPy would turn a list's NaN into "nan", and its large integers into floats.
    values = np.asarray(labels, dtype=None if hasattr(labels, "dtype") else object)
    if values.shape not in {(count,), (count, 1)}:
        raise ValueError(
            f"There are {count} samples but the labels have shape {values.shape}. "
            "Give one label a sample."
        )
    values = values.ravel()
    if values.dtype.kind in "iubU":
        distinct, places = np.unique(values, return_inverse=True)
        return distinct.tolist(), places
    plain = [plain_label(value, f" in row {row}") for row, value in enumerate(values.tolist())]
    require_one_type(plain)
    place = {name: k for k, name in enumerate(sorted(set(plain)))}
    return list(place), np.array([place[name] for name in plain], dtype=np.intp)


def plain_label(value: Any, where: str = "") -> Label:
    value = value.item() if isinstance(value, np.generic | np.ndarray | Tensor) else value
    if isinstance(value, str | bool):
        return value
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        return int(value)  # type: ignore[call-overload]
    raise ValueError(
        f"Labels must be whole numbers or strings, with none missing, but the one{where} is "
        f"{value!r}. Correct it, or drop that sample."
    )


def require_one_type(names: Sequence[Label]) -> None:
    for name in names:
        if isinstance(name, str) != isinstance(names[0], str):
            raise ValueError(
                f"Some labels look like {names[0]!r} and others like {name!r}. "
                "Use integers throughout, or strings throughout."
            )


def places_of(names: Iterable[Label], known: Sequence[Label]) -> list[int]:
    """Where each name stands among the known classes."""
    places = {name: k for k, name in enumerate(known)}
    try:
        return [places[name] for name in names]
    except KeyError as missing:
        raise ValueError(f"There is no class {missing}. Choose from {some(known, 8)}.") from None


def label_array(names: Sequence[Any]) -> NDArray[Any]:
    """`names` in the plainest array that holds them exactly."""
    names = [name.item() if isinstance(name, np.generic) else name for name in names]
    array = np.array(names)
    if array.dtype.kind == "f" and all(isinstance(n, int) and n >= 0 for n in names):
        return np.array(names, dtype=np.uint64)
    exact = repr(array.tolist()) == repr(names)
    return array if exact else np.array(names, dtype=object)
