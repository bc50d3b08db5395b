"""Features as a CSV table or as a bare `.npy` array, and labels in a file of their own."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hdfa_plugins._support.limits import require_memory
from hdfa_plugins.data.checks import StrPath, reading, repeated, some
from hdfa_plugins.data.features import FeatureSet, unlabelled
from hdfa_plugins.data.tables import plain, separator_of
from hdfa_plugins.tasks.labels import label_array

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_LABELS = {"label", "labels", "class", "class_name", "target", "category"}
_ROW_NUMBERS = {"", "#", "id", "index", "unnamed:_0"}


def read_array(path: StrPath, exact: bool) -> FeatureSet:
    """Mapped, not read, where it is in the wanted precision already."""
    with reading(path) as source:
        return unlabelled(_load(source), exact)


def read_labels(path: StrPath) -> np.ndarray:
    """One label a sample: an `.npy` array, or a text file with a line each."""
    with reading(path) as source:
        if source.suffix.lower() == ".npy":
            return np.array(_load(source))
        lines = source.read_text(encoding="utf-8-sig").strip().splitlines() or [""]
        return _typed([line.strip() for line in lines[plain(lines[0]) in _LABELS :]])


def read_feature_table(
    path: StrPath, exact: bool, label_column: str | None = None, wanted: Sequence[str] | None = None
) -> FeatureSet:
    """A row a sample. The columns `wanted` are the features, if the table has them all."""
    with reading(path) as source:
        require_memory(12 * source.stat().st_size, "This table", "Save it as .npy or .npz.")
        cells = _cells(source)
        numbers, heading = _numbers(cells), cells.iloc[0].tolist()
        is_text = (numbers.isna() & (cells != "")).to_numpy()
        numbered = [name for name in heading if name.isdigit()]
        named = (is_text[0] & ~is_text[1:].any(0)).any() if len(cells) > 1 else is_text[0].all()
        counts = len(numbered) > 1 and numbered == list(map(str, range(len(numbered))))
        has_heading = bool(named or counts)
        heading = heading if has_heading else [str(k) for k in range(len(heading))]
        cells, numbers, is_text = (part[int(has_heading) :] for part in (cells, numbers, is_text))
        if twice := repeated([name for name in heading if name]):
            raise ValueError(f"the heading {some(twice)} appears twice. Rename one.")

        kept = [k for k, name in enumerate(heading) if plain(name) not in _ROW_NUMBERS]
        by_name = bool(wanted) and has_heading and set(wanted or ()) <= set(heading)
        features = [heading.index(name) for name in wanted or ()] if by_name else []
        others = [k for k in kept if k not in features]
        # A word among numbers is a mistake in a feature, not a column of labels.
        texts = [k for k in others if by_name or 2 * is_text[:, k].sum() > len(cells)]
        label = _label_column(heading, label_column, others, texts)
        features = features or [k for k in kept if k != label]
        matrix = numbers.iloc[:, features].to_numpy(dtype=np.float64, copy=True)
        for row, column in np.argwhere(~np.isfinite(matrix))[:1]:
            raise ValueError(
                f"column {heading[features[column]]!r} holds {cells.iloc[row, features[column]]!r} "
                f"in row {row} (counted from 0). Write a number there, or remove the row or the "
                "column."
            )
        found = unlabelled(matrix, exact)
        found = replace(found, columns=tuple(heading[k] for k in features) if has_heading else None)
        return found if label is None else found.with_labels(_typed(cells.iloc[:, label].tolist()))


def _load(source: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(source, mode="c")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"this is not a whole .npy array of numbers or text ({error}). Write it again with "
            "numpy.save."
        ) from error


def _cells(source: Path) -> Any:
    """The table as text, without its empty rows and columns."""
    import pandas as pd

    try:
        with source.open(encoding="utf-8-sig") as file:
            lines = list(islice(file, 50))
        mark = separator_of(lines)
        mark = mark if any(mark in line for line in lines) else r"\s+"
        options: Any = {"header": None, "dtype": str, "keep_default_na": False}
        cells = pd.read_csv(source, sep=mark, encoding="utf-8-sig", **options)
    except UnicodeDecodeError as error:
        raise ValueError('this is not UTF-8 text. Save it as "CSV UTF-8".') from error
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any(axis=0)]
    if cells.empty:
        raise ValueError("the file is empty.")
    return cells


def _numbers(cells: Any) -> Any:
    """NaN where a cell is no number. A comma marks decimals, unless it could mark thousands."""
    import pandas as pd

    numbers = cells.apply(pd.to_numeric, errors="coerce")
    odd = cells.to_numpy()[numbers.isna().to_numpy()]
    if any(re.fullmatch(r"-?(\d+,(\d{1,2}|\d{4,})|0,\d+)([eE][-+]?\d+)?", cell) for cell in odd):
        dotted = cells.apply(lambda column: column.str.replace(",", "."))
        return dotted.apply(pd.to_numeric, errors="coerce")
    return numbers


def _label_column(
    heading: list[str], name: str | None, others: list[int], texts: list[int]
) -> int | None:
    if name is not None:
        if name not in heading:
            raise ValueError(f"there is no column {name!r}. Choose from {some(heading[::-1])}.")
        return heading.index(name)
    found = [k for k in others if plain(heading[k]) in _LABELS] or texts
    if len(found) > 1:
        raise ValueError(
            f"the labels could be in {some(heading[k] for k in found)}. Name one with "
            "--label-column, and remove the other columns of text."
        )
    return found[0] if found else None


def _typed(labels: list[str]) -> np.ndarray:
    """Integers if all are written as such; 007 is a name."""
    if all(re.fullmatch(r"(0|-?[1-9]\d{0,18})(\.0+)?|1\d{19}", label) for label in labels):
        numbers = label_array([int(label.partition(".")[0]) for label in labels])
        if numbers.dtype != object:
            return numbers
    return np.array(labels)
