"""Features as a table, and labels in a column or in a file of their own.

A table is UTF-8, with commas, semicolons, tabs or spaces between the cells. The labels are in
`--label-column`; or under `label`, `class`, `target` or `category`, in any letter case; or in the
only column of text. Columns under `id`, `index`, `#` or no heading are skipped. Without a heading,
the columns are named 0, 1 and so on. A classifier remembers these choices.

`True` and `False` are 1 and 0, and numbers may have decimal commas and grouped thousands. These are
refused: a first row that could be a heading or a sample (pass `--header` or `--no-header`), a
column that seems to number the records (pass `--ignore`), a cell that is no number, commas that
could mark either decimals or thousands, and a label that is blank, `NA`, `N/A`, `#N/A`, `nan` or
`null`.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from hdfa_plugins._support.messages import some
from hdfa_plugins.classifier.inputs import label_array
from hdfa_plugins.data.checks import NameIndex, identity, plain, repeated
from hdfa_plugins.data.features import FeatureSet, unlabelled
from hdfa_plugins.data.tables import numbers_of, read_table

_LABELS = {"label", "labels", "class", "class_name", "target", "category"}
_ROW_NUMBERS = {"", "#", "id", "index", "unnamed:_0"}
_RECORD = re.compile(r"(.*_)?(id|no\.?|nr\.?|number|index|row|record)|(sample|row|record)id")
_MISSING = {"", "NA", "N/A", "#N/A", "<NA>", "nan", "NaN", "NULL", "null"}
_TELLING = 30  # So many different whole numbers, with few gaps, count the records.


class Layout(NamedTuple):
    """How to read a table. Without a heading, the columns are named 0, 1 and so on."""

    header: bool | None = None
    label: str | None = None
    ignore: Sequence[str] = ()
    features: Sequence[str] = ()  # a classifier's, which are picked by name
    width: int = 0  # of the table that the classifier was fitted to


def read_labels(path: Path) -> np.ndarray:
    """A label a line, commas and all, or else the column of a table that is headed as labels."""
    if not (cells := read_table(path)).iloc[0].map(plain).isin(_LABELS).any():
        return _typed(read_table(path, "\t")[0])
    return _typed(cells.iloc[1:, int(cells.iloc[0].map(plain).isin(_LABELS).argmax())])


def read_feature_table(
    path: Path, exact: bool, labelled: bool, given: Layout, known: Layout
) -> tuple[FeatureSet, Layout]:
    """A row a sample, and how it was read. What is `given` comes before what is `known`."""
    numbers = numbers_of(cells := read_table(path, otherwise=r"\s+"))
    filled = (cells != "").to_numpy()
    is_text, usual = np.isnan(numbers) & filled, np.median(filled.sum(1))
    # A title is words, in far fewer cells than a row has.
    top = int((is_text.any(1) & (filled.sum(1) < max(usual / 2, min(usual, 2)))).argmin())
    if (header := given.header) is None:
        header = _is_heading(cells[top:], numbers[top], is_text[top:], given, known)
    heading = cells.iloc[top].tolist() if header else list(map(str, cells.columns))
    cells, numbers, is_text = cells[(top := top + header) :], numbers[top:], is_text[top:]
    if twice := repeated([name for name in heading if name]):
        raise ValueError(f"the heading {some(twice)} appears twice. Rename one.")
    if cells.empty:
        raise ValueError("there is a heading, but no sample under it.")
    names = NameIndex(heading)
    if lacking := [n for n in (given.label, *given.ignore) if n and names.find(n) is None]:
        raise ValueError(f"there is no column {some(lacking)}. Choose from {some(heading, 12)}.")

    # A column's number means the same only in a table of the same width.
    alike = header == known.header and (header or known.width == len(heading))
    known = known if alike else Layout(features=known.features)
    picked = [k for k in map(names.find, known.features) if k is not None]
    picked = picked if header and len(picked) == len(known.features) else []
    ignore = [*given.ignore, *known.ignore]
    skipped = {*picked, *map(names.find, ignore)}
    others = [k for k, n in enumerate(heading) if k not in skipped and plain(n) not in _ROW_NUMBERS]
    # A word among numbers is a mistake in a feature, not a column of labels.
    texts = [k for k in others if 2 * is_text[:, k].sum() > len(cells)]
    named = [k for n in (given.label, known.label) if n and (k := names.find(n)) is not None][:1]
    found = named or [k for k in others if plain(heading[k]) in _LABELS] or texts
    if labelled and len(found) > 1:
        raise ValueError(
            f"the labels could be in {some(heading[k] for k in found)}. Name one with "
            "--label-column, and the others with --ignore."
        )
    spare = found if labelled else found + texts
    features = picked or [k for k in others if k not in spare and (cells[k] != "").any()]
    for row, k in np.argwhere(~np.isfinite(numbers[:, features]))[:1]:
        raise ValueError(
            f"column {heading[features[k]]!r} holds {cells.iloc[row, features[k]]!r} in line "
            f"{cells.index[row]}. Write a number there, remove the line, or leave the column out"
            + (" with --ignore." if labelled else ".")
        )
    if not features:
        raise ValueError("no column holds numbers. Separate them by commas, semicolons or tabs.")
    if labelled and not picked and not known.width:
        _refuse_record_numbers(heading, numbers, features)
    columns = tuple(known.features if picked else (heading[k] for k in features))
    table = replace(unlabelled(numbers[:, features], exact), columns=columns if header else None)
    label = heading[found[0]] if found and labelled else None
    layout = Layout(header, label, ignore, width=len(heading))
    return table if label is None else table.with_labels(_typed(cells[found[0]])), layout


def _is_heading(
    cells: pd.DataFrame, numbers: np.ndarray, is_text: np.ndarray, given: Layout, known: Layout
) -> bool:
    """`numbers` are the first row's. Those of a heading rise, as wavelengths and counts do."""
    first, values = cells.iloc[0].tolist(), numbers[~np.isnan(numbers)]
    lone = [k for k, cell in enumerate(first) if is_text[0, k] and (cells[k] == cell).sum() == 1]
    asked = {*_LABELS, *(plain(name) for name in (given.label, *given.ignore) if name)}
    named, rising = any(plain(first[k]) in asked for k in lone), (np.diff(values) > 0).all()
    misplaced = (is_text[0] & (2 * is_text[1:].sum(0) < len(cells) - 1)).sum()
    counts = len(values) > 1 and values.tolist() == list(range(len(values)))
    counts = counts and not any("." in cell for cell in first)
    if not len(values) or misplaced > len(values) or (named and rising):
        return True
    if counts and (not first[0] or len(values) > 3):  # as pandas writes it
        return True
    if not counts and 0 < len(known.features) == NameIndex(first).count(known.features):
        return True
    odd_label = rising and len(values) > 2 and any(cells[k].duplicated().any() for k in lone)
    if not (counts or misplaced or named or (odd_label and (values % 1 == 0).all())):
        return False
    if known.header is not None and not misplaced:
        return known.header
    raise ValueError(
        f"line {cells.index[0]} could be a heading or a sample: {some(first)}. Pass --header or "
        "--no-header, or give every column a name in words."
    )


def _refuse_record_numbers(heading: list[str], numbers: np.ndarray, features: list[int]) -> None:
    for k in features:
        own = numbers[:, k]
        if len(own) > 2 and (own == own.round()).all() and len(np.unique(own)) == len(own):
            dense = len(own) >= _TELLING and np.ptp(own) < 1.5 * len(own)
            if dense or _RECORD.fullmatch(plain(heading[k])):
                raise ValueError(
                    f"column {heading[k]!r} seems to number the records, and learning it would "
                    f"mislead. Pass --ignore {heading[k]!r}. If it is a feature, use an .npz file."
                )


def _typed(labels: pd.Series) -> np.ndarray:
    """Integers, if all are whole numbers."""
    for line in labels.index[labels.isin(_MISSING)][:1]:
        raise ValueError(
            f"the label is missing in line {line}, which has {labels[line]!r}. Fill it in, or "
            "remove the line. A class of that name needs another."
        )
    if (spelt := labels.map(identity)).str.fullmatch(r"0|-?[1-9]\d{0,19}").all():
        numbers = label_array([int(label) for label in spelt])
        if numbers.dtype != object:
            return numbers
    return labels.to_numpy(str)
