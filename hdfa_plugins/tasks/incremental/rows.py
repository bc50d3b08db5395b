"""Users' features, read a few rows at a time, so that they need not fit in memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor

BLOCK = 4096  # rows
LONG = 100_000  # rows, from which a progress bar is worth drawing
_LARGEST = torch.finfo(torch.float32).max


class Rows:
    """(N, d) features: an array, a memory map, a tensor, a sparse matrix, a list or a DataFrame.

    A DataFrame's columns are put in the order of `columns`, if those are given.
    """

    def __init__(self, features: Any, columns: Sequence[str] | None = None) -> None:
        self.columns = [str(c) for c in features.columns] if hasattr(features, "columns") else None
        self._values = features.detach() if isinstance(features, Tensor) else _numbers(features)
        shape = tuple(self._values.shape)
        if len(shape) != 2 or 0 in shape:
            raise ValueError(
                f"Features must have shape (samples, dimensions), but have {shape}. "
                "Flatten or pool images, and give a single sample as one row."
            )
        self.width, self._order = shape[1], _column_order(self.columns, columns)
        self.device = features.device if isinstance(features, Tensor) else torch.device("cpu")

    def __len__(self) -> int:
        return self._values.shape[0]

    def take(self, rows: np.ndarray | slice, device: torch.device) -> Tensor:
        """Those rows, checked. On a CPU, doubles stay so: a column may be far from zero."""
        part = self._read(rows)
        if not part.amax().maximum(-part.amin()) <= _LARGEST:
            self._refuse()
        return part if part.is_cpu and device.type == "cpu" else part.float().to(device)

    def blocks(self, size: int, device: torch.device) -> Iterator[Tensor]:
        return (self.take(slice(at, at + size), device) for at in range(0, len(self), size))

    def _read(self, rows: np.ndarray | slice) -> Tensor:
        if isinstance(self._values, Tensor):
            part = self._values[rows if isinstance(rows, slice) else torch.from_numpy(rows)]
            return part.to(torch.promote_types(part.dtype, torch.float32))
        values = self._values[rows]
        values = (values.toarray() if issparse(values) else values)[:, self._order]
        dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
        return torch.from_numpy(np.require(values, dtype, ["C", "W", "E"]))

    def _refuse(self) -> None:
        parts = (self._read(slice(at, at + BLOCK)) for at in range(0, len(self), BLOCK))
        bad = torch.cat([~(part.abs() <= _LARGEST).all(1) for part in parts]).nonzero()
        raise ValueError(
            f"The features hold NaN or infinity in {len(bad)} of {len(self)} rows, first in row "
            f"{int(bad[0])}. Drop or repair those rows."
        )


def _numbers(features: Any) -> Any:
    try:
        values = features.tocsr() if issparse(features) else np.asarray(features)
        if values.dtype.kind == "c":
            raise TypeError("they are complex")
        return values if values.dtype.kind in "biuf" else values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Features must be real numbers, in rows of one length ({error}). Encode or drop "
            "the other columns, and fill in missing values."
        ) from error


def _column_order(given: list[str] | None, wanted: Sequence[str] | None) -> list[int] | slice:
    if given is None or wanted is None or given == list(wanted):
        return slice(None)
    if sorted(given) == sorted(wanted) and len(set(given)) == len(given):
        place = {name: k for k, name in enumerate(given)}
        return [place[name] for name in wanted]
    if any(list(names) == list(map(str, range(len(names)))) for names in (given, wanted)):
        return slice(None)  # Columns that are merely numbered say nothing.
    lacking, extra = sorted(set(wanted) - set(given)), sorted(set(given) - set(wanted))
    raise ValueError(
        f"These are not the {len(wanted)} columns that the classifier was fitted with: they lack "
        f"{lacking[:5]} and add {extra[:5]}. Give the same columns, each once, in any order."
    )
