"""Class attributes, or any other class embedding, from JSON or CSV.

A CSV file has a row for each class, with its name and then its values. Classes with non-numeric
names may be columns instead. Columns of row numbers and of notes are skipped, and `true` and `yes`
are 1. A table of numbered classes that names neither its rows nor its columns is ambiguous.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hdfa_plugins._support.messages import some
from hdfa_plugins.data.checks import NameIndex, StrPath, plain, reading, repeated
from hdfa_plugins.data.tables import TRUTH, numbers_of, read_json, read_table

# A class's name and its values as written, and their line or place.
Row = tuple[str, list[str], int]

_NOT_ATTRIBUTES = {"#", "id", "index", "class_id", "unnamed:_0", "notes", "comments", "remarks"}


def read_attributes(path: StrPath, class_names: Sequence[str]) -> Tensor:
    """Read a vector for each class, (C, a) in the order of `class_names`. Others are ignored."""
    classes = NameIndex(class_names)
    with reading(path) as source:
        json = source.suffix.lower() == ".json"
        rows = _json_rows(read_json(source)) if json else _table_rows(read_table(source), classes)
        matched = [(k, row) for row in rows if (k := classes.find(row[0])) is not None]
        if twice := repeated([class_names[index] for index, _ in matched]):
            raise ValueError(f"class {some(twice)} has more than one row. Keep one.")
        found = dict(matched)
        if missing := [name for index, name in enumerate(class_names) if index not in found]:
            spare = [name for name, *_ in rows if classes.find(name) is None]
            raise ValueError(
                f"only {len(found)} of the data's {len(class_names)} classes have attributes. "
                f"Give a row that starts with the class's name for {some(missing)}."
                + (f" These rows match no class: {some(spare)}." if spare else "")
            )
        return _numbers([found[index] for index in range(len(class_names))])


def _json_rows(content: Any) -> list[Row]:
    if not isinstance(content, dict) or not content:
        raise ValueError('expected {"class name": [numbers], ...}.')
    if all(isinstance(values, dict) for values in content.values()):
        keys = list(dict.fromkeys(key for values in content.values() for key in values))
        content = {name: [values.get(key, "") for key in keys] for name, values in content.items()}
    return [
        (name, [str(value) for value in (values if isinstance(values, list) else [values])], place)
        for place, (name, values) in enumerate(content.items(), 1)
    ]


def _table_rows(table: pd.DataFrame, classes: NameIndex) -> list[Row]:
    """Read a row for each class, or a column for each class."""
    rows, lines = table.to_numpy().tolist(), table.index.tolist()
    column = classes.column(rows)
    across = max(rows, key=classes.count)
    width, count = len(rows[0]), len(classes.names)
    numbered = any(rows[0] == [str(k + first) for k in range(width)] for first in (0, 1))
    if numbered and classes.count(rows[0]) > 1 and not width == count != len(rows) - 1:
        raise ValueError(
            "the table is ambiguous: its heading only counts the columns, and the classes are "
            "numbered too, so either a row or a column could be a class. Start each row with its "
            "class, under the heading 'class'."
        )
    if classes.count([row[column] for row in rows]) <= 1 < classes.count(across):
        rows = [list(cells) for cells in zip(*rows[rows.index(across) :], strict=True)]
        column, lines = 0, [lines[-1]] * len(rows)
    known = [row for row in rows if classes.find(row[column]) is not None]
    above = rows[: rows.index(known[0])] if known else []
    heading = max(reversed(above), key=lambda row: sum(map(bool, row)), default=None)

    titles = [plain(cell) for cell in heading] if heading else [""] * len(rows[0])
    kept = [
        index
        for index, title in enumerate(titles)
        # Left of the names, a column without a heading numbers the rows.
        if index != column and (title or index > column)
        if title not in _NOT_ATTRIBUTES and any(row[index] for row in known)
    ]
    return [(r[column], [r[k] for k in kept], line) for r, line in zip(rows, lines, strict=True)]


def _numbers(rows: list[Row]) -> Tensor:
    names, values, lines = zip(*rows, strict=True)
    longest = max(map(len, values))
    for name, row in zip(names, values, strict=True):
        if not row or len(row) != longest:
            raise ValueError(
                f"class {name!r} has {len(row)} attributes, and the longest row has "
                f"{longest}. Give every class the same attributes, one or more."
            )
    words = TRUTH | {"yes": "1", "no": "0"}
    matrix = torch.tensor(numbers_of(pd.DataFrame(values, lines), words)).float()
    for k, place in np.argwhere(~matrix.isfinite().numpy())[:1]:
        raise ValueError(
            f"attribute {place + 1} of class {names[k]!r} is {values[k][place]!r}. Write a plain "
            "number such as 1234.5 there, or remove the column."
        )
    return matrix
