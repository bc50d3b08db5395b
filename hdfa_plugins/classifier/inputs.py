"""Users' features, labels, weights and priors on their way into a model."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import issparse
from torch import Tensor

from hdfa_plugins._support.devices import at_once, full_precision, queues_copies, sent
from hdfa_plugins._support.distributed import alone
from hdfa_plugins._support.messages import progress, require_room_for_classes, some
from hdfa_plugins.core.learning import absorb
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.outliers import (
    IMPOSSIBLE,
    REFERENCE_SAMPLES,
    OutlierThreshold,
    robust_transform,
)
from hdfa_plugins.core.preprocessing import WIDE
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.summaries import Block, distinct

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


Priors = Literal["equal", "observed"] | Mapping[Label, float]


def checked_priors(priors: Any) -> Priors:
    if isinstance(priors, str) and priors in ("equal", "observed"):
        return priors  # type: ignore[return-value]
    if not hasattr(priors, "items"):
        raise ValueError(f"priors must be 'equal', 'observed' or {{label: share}}, not {priors!r}.")
    for name, share in priors.items():
        if not (isinstance(share, Real) and 0 < float(share) < math.inf):
            raise ValueError(f"The prior of {name!r} is {share!r}. Give a share above zero.")
    return {plain_label(name): float(share) for name, share in priors.items()}


def apply_priors(priors: Priors, model: Model, names: Sequence[Label]) -> None:
    """Give them to the classifier. Shares need not sum to 1, and may name classes yet to come."""
    statistics = model.statistics
    if isinstance(priors, str):
        shares = statistics.weight[statistics.classes.argsort()][: 0 if priors == "equal" else None]
    elif lacking := [name for name in names if name not in priors]:
        raise ValueError(
            f"The priors lack the class {lacking[0]!r}. Set `priors` to a share for every class, "
            "or to 'equal' or 'observed'."
        )
    else:
        shares = statistics.weight.new_tensor([priors[name] for name in names])
    model.classifier.log_priors = (shares / shares.sum()).log()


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
        return part if part.is_cpu and device.type == "cpu" else sent(part.float(), device)

    def blocks(self, size: int, device: torch.device) -> Iterator[Tensor]:
        return (self.take(slice(at, at + size), device) for at in range(0, len(self), size))

    def _read(self, rows: np.ndarray | slice) -> Tensor:
        if isinstance(self._values, Tensor):
            part = self._values[rows if isinstance(rows, slice) else sent(rows, self.device)]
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


class EarlyRows(NamedTuple):
    """All the rows that a classifier of a table has had, while they are few.

    A few rows choose the asinh transform badly, and statistics cannot be moved to another one. So
    until there are more rows than the setting `probes`, each call learns all of them afresh. They
    are dropped along with the calibration samples.
    """

    features: Tensor
    ids: Tensor
    weights: Tensor


NO_ROWS = EarlyRows(*(torch.zeros(0, dtype=t, device="cpu") for t in (None, torch.long, None)))


class Arrival:
    """One call's samples. `groups` has the rows of each label, but for those of weight zero."""

    def __init__(self, rows: Rows, labels: Any, weights: Any, device: torch.device | None) -> None:
        self.rows, self._device, self.warns = rows, device or rows.device, True
        names, self._places = index_labels(labels, len(self.rows))
        self._weights = None if weights is None else _checked_weights(weights, len(self.rows))
        self._used = (
            np.arange(len(self.rows)) if self._weights is None else np.flatnonzero(self._weights)
        )
        order = self._used[self._places[self._used].argsort(kind="stable")]
        groups = np.split(order, np.bincount(self._places[order], minlength=len(names)).cumsum())
        self.groups = {name: rows for name, rows in zip(names, groups, strict=False) if len(rows)}

    def new_model(self, settings: Settings, early: EarlyRows = NO_ROWS) -> Model:
        """A model that has learned only the `early` rows, with a transform that suits these too."""
        model = Model.of_width(self.rows.width, settings)
        model.to(self._device, non_blocking=queues_copies(self._device))
        x, labels = self._reference
        if len(early.ids):
            earlier = Arrival(Rows(early.features), early.ids, early.weights, self._device)
            x = torch.cat([x, earlier._reference[0]])
            labels = torch.cat([labels, -1 - earlier._reference[1]])
        transform, inliers = robust_transform(x, labels, nonlinear=not model.estimator.in_ball)
        model.classifier.transform = transform
        model.settle(inliers)
        if len(early.ids):
            earlier.warns = False  # They have been named once.
            earlier.enter(model, range(len(earlier.groups)), afresh=False)
        return model

    def early_rows(
        self, early: EarlyRows, names: Sequence[Label], settings: Settings
    ) -> EarlyRows | None:
        """The `early` rows and these, or None if the model is not to be learned afresh again."""
        few = len(early.ids) + len(self._used) <= settings.probes
        if not (few and self.rows.width < WIDE and settings.refit and not settings.meta_steps):
            return None
        rows, sizes = np.concatenate([*self.groups.values()]), [*map(len, self.groups.values())]
        ids = np.repeat(places_of(self.groups, names), sizes)
        weights = np.ones(len(rows)) if self._weights is None else self._weights[rows]
        new = self.rows.take(rows, torch.device("cpu")), *map(torch.from_numpy, (ids, weights))
        return EarlyRows(*map(torch.cat, zip(early, new, strict=True)))

    def enter(
        self, model: Model, known: Sequence[Label], afresh: bool
    ) -> tuple[tuple[Label, ...], list[int]]:
        """Add the samples to the statistics. All the model's names then, and the ids of these."""
        require_one_type([*known[:1], next(iter(self.groups))])
        names = {name: k for k, name in enumerate(dict.fromkeys([*known, *self.groups]))}
        ids, statistics = [names[name] for name in self.groups], model.statistics
        rank = min(statistics.rank, max(map(len, self.groups.values())) - 1)
        require_room_for_classes(len(names), max(rank, statistics.factor.shape[1]), self.rows.width)
        with full_precision(statistics.mean.device):
            if afresh:
                statistics.remove(statistics.classes.new_tensor(ids))
            if model.awaits_meta_training:
                with alone():  # Under torchrun, each process's classifier is its own.
                    absorb(model, len(ids), self._blocks(model, ids))
            else:
                model.learn(self._blocks(model, ids), len(ids))
        return tuple(names), ids

    @cached_property
    def _reference(self) -> tuple[Tensor, Tensor]:
        """Some different samples, and their classes."""
        rows = self._used[:: 1 + len(self._used) // REFERENCE_SAMPLES]
        x = self.rows.take(rows, self._device)
        places = distinct(x, np.zeros(len(x), int))[0]
        return x[sent(places, x.device)], torch.from_numpy(self._places[rows[places]])

    def _blocks(self, model: Model, ids: list[int]) -> Iterator[Block]:
        """The samples, embedded, without their outliers."""
        transform = model.classifier.transform
        # Statistics of bounded features say nothing of lengths.
        known = model.statistics.empty() if model.estimator.in_ball else model.statistics
        threshold = OutlierThreshold.of(transform.prepare(self._reference[0]), transform, known)
        means = dict(zip(known.classes.tolist(), known.mean, strict=True)) if len(known) else {}
        left_out, lone = list[int](), list[int]()
        batches = list(self._batches(ids))
        for batch in progress(batches, "Reading", show=len(self.rows) >= LONG):
            sizes, taken = [len(rows) for _, rows in batch], np.concatenate([r for _, r in batch])
            prepared = transform.prepare(self.rows.take(taken, self._device))
            outside = np.split(threshold.distances(prepared).cpu().numpy(), np.cumsum(sizes))
            pieces = prepared.split(sizes), model.embed_prepared(prepared).split(sizes)
            for (k, rows), far, x, embedded in zip(batch, outside, *pieces, strict=False):
                if far.max() > 1:
                    kept = ~threshold.outliers(x, means.get(k)).cpu().numpy()
                    left_out += rows[~kept].tolist()
                    rows, far, embedded = rows[kept], far[kept], embedded[kept]
                if 0 < len(rows) <= 2 and far.max() > 1:
                    if far.max() > IMPOSSIBLE:
                        raise ValueError(
                            f"The sample in row {rows[0]} is extreme beside all others, and its "
                            "class has no usual one. Look for a fill value or another unit there."
                        )
                    lone += rows.tolist()
                if len(rows):
                    given = None if self._weights is None else torch.from_numpy(self._weights[rows])
                    yield Block(k, embedded, given)
        if self.warns:
            _warn(left_out, "Left out, as extreme outliers")
            _warn(lone, "Learned, although they are extreme outliers and their class has no other")

    def _batches(self, ids: list[int]) -> Iterator[list[tuple[int, NDArray[np.intp]]]]:
        """Class ids with some of their rows, as many as are read together."""
        most = at_once(self._device, self.rows.width)
        batch, total = list[tuple[int, NDArray[np.intp]]](), 0
        for k, group in zip(ids, self.groups.values(), strict=True):
            for start in range(0, len(group), BLOCK):
                if total >= most:
                    yield batch
                    batch, total = [], 0
                batch.append((k, rows := group[start : start + BLOCK]))
                total += len(rows)
        yield batch


def _warn(rows: list[int], what: str) -> None:
    if rows:
        named = some(sorted(rows), show="row {}".format)
        remedy = "Look for a fill value, such as -999, or another unit there."
        warnings.warn(f"{what}: {named} (counted from 0). {remedy}", stacklevel=2)


def _checked_weights(weights: Any, count: int) -> NDArray[np.float64]:
    weights = np.array(weights.tolist() if isinstance(weights, Tensor) else weights, float)
    weights = np.full(count, weights) if weights.ndim == 0 else weights
    if weights.shape != (count,):
        raise ValueError(
            f"There are {count} samples but sample_weight has shape {weights.shape}. Give one "
            "weight a sample."
        )
    if len(bad := np.flatnonzero(~((weights >= 0) & (weights < 1e30)))):
        raise ValueError(
            f"sample_weight is {weights[bad[0]]} in row {bad[0]}. Give finite weights of 0 or more."
        )
    if not weights.any():
        raise ValueError("Every sample weight is zero. Give at least one that is above zero.")
    return weights
