"""Class attributes, or any other class embedding, from JSON or CSV."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hdfa_plugins.data.checks import StrPath, reading, repeated, some
from hdfa_plugins.data.tables import ClassIndex, Table, is_json, plain, read_json, read_table

# A class's name and its values, as written.
Row = tuple[str, list[str]]

_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_NOT_ATTRIBUTES = {"#", "id", "index", "class_id", "unnamed:_0", "notes", "comments", "remarks"}


def read_attributes(path: StrPath, class_names: Sequence[str]) -> Tensor:
    """Read a vector for each class, (C, a) in the order of `class_names`. Others are ignored."""
    classes = ClassIndex(class_names)
    with reading(path) as source:
        if is_json(source):
            rows = _json_rows(read_json(source))
        else:
            rows = _table_rows(read_table(source), classes)
        matched = [(i, cells) for name, cells in rows if (i := classes.find(name)) is not None]
        if twice := repeated([class_names[index] for index, _ in matched]):
            raise ValueError(f"class {some(twice)} has more than one row. Keep one.")
        found = dict(matched)
        if missing := [name for index, name in enumerate(class_names) if index not in found]:
            spare = [name for name, _ in rows if classes.find(name) is None]
            raise ValueError(
                f"only {len(found)} of the data's {len(class_names)} classes have attributes. "
                f"Give a row that starts with the class's name for {some(missing)}."
                + (f" These rows match no class: {some(spare)}." if spare else "")
            )
        return _numbers([(name, found[index]) for index, name in enumerate(class_names)])


def _json_rows(content: Any) -> list[Row]:
    if not isinstance(content, dict) or not content:
        raise ValueError('expected {"class name": [numbers], ...}.')
    if all(isinstance(values, dict) for values in content.values()):
        keys = list(dict.fromkeys(key for values in content.values() for key in values))
        content = {name: [values.get(key, "") for key in keys] for name, values in content.items()}
    return [
        (name, [str(value) for value in (values if isinstance(values, list) else [values])])
        for name, values in content.items()
    ]


def _table_rows(table: Table, classes: ClassIndex) -> list[Row]:
    """Read a row for each class, or a column for each class."""
    rows, column = list(table.values()), classes.column(table)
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
        column = 0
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
    return [(row[column], [row[index] for index in kept]) for row in rows]


def _numbers(rows: list[Row]) -> Tensor:
    spelt = {cell for _, row in rows for cell in row}
    with_comma = [cell for cell in spelt if "," in cell]
    # 1,234 can be read both ways, so one other value must show which mark the file uses.
    marks = [
        mark
        for mark in ".,"
        if not any(math.isnan(_number(cell, mark)) for cell in with_comma)
        and not (mark == "," and any("." in c and math.isnan(_number(c, mark)) for c in spelt))
    ]
    if with_comma and len(marks) == 2:
        raise ValueError(
            f"the comma in {min(with_comma)!r} could mark decimals or thousands. Write the "
            "numbers as in 1234.5."
        )
    mark = marks[0] if marks else "."
    width = max(len(row) for _, row in rows)
    matrix = torch.empty(len(rows), width)
    for index, (name, row) in enumerate(rows):
        if not row or len(row) != width:
            raise ValueError(
                f"class {name!r} has {len(row)} attributes, and the longest row has {width}. "
                "Give every class the same attributes, one or more."
            )
        matrix[index] = torch.tensor([_number(cell, mark) for cell in row])
        if bad := matrix[index].isfinite().logical_not().nonzero()[:, 0].tolist():
            raise ValueError(
                f"attribute {bad[0] + 1} of class {name!r} is {row[bad[0]]!r}. Write a plain "
                "number such as 1234.5 there, or remove the column."
            )
    return matrix


def _number(cell: str, decimal_mark: str) -> float:
    """Parse a number whose thousands may be grouped by spaces or the other mark; else NaN."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").strip()
    whole, point, fraction = _TRUTH.get(text.lower(), text).partition(decimal_mark)
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}([., ]\d{3})+", whole):
        whole = re.sub("[., ]", "", whole)
    try:
        return math.nan if "." in whole else float(f"{whole}.{fraction}" if point else whole)
    except ValueError:
        return math.nan
