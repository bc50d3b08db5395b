"""Class attributes, or any other class embedding, from JSON or CSV."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hdfa_plugins.data.checks import StrPath, reading, repeated, some
from hdfa_plugins.data.tables import ClassIndex, Table, is_json, plain, read_json, read_table

# A class's name and its values, as written.
Row = tuple[str, list[str]]

_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_ROW_NUMBER_HEADINGS = {"", "#", "id", "index", "class_id", "unnamed:_0"}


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
    if classes.count(across) > max(1, classes.count([row[column] for row in rows])):
        rows = [list(cells) for cells in zip(*rows[rows.index(across) :], strict=True)]
        column = 0
    known = [row for row in rows if classes.find(row[column]) is not None]
    above = rows[: rows.index(known[0])] if known else []
    heading = max(reversed(above), key=lambda row: sum(map(bool, row)), default=None)

    def is_attribute(index: int) -> bool:
        # Left of the names, a column without a proper heading numbers the rows.
        numbering = index < column and (
            not heading or plain(heading[index]) in _ROW_NUMBER_HEADINGS
        )
        named_id = heading and heading[index] and plain(heading[index]) in _ROW_NUMBER_HEADINGS
        return index != column and not numbering and not named_id and any(r[index] for r in known)

    kept = [index for index in range(len(rows[0])) if is_attribute(index)]
    return [(row[column], [row[index] for index in kept]) for row in rows]


def _numbers(rows: list[Row]) -> Tensor:
    cells = [cell for _, row in rows for cell in row]
    # 1,234 may be a thousand; a comma is a decimal mark once one value can mean nothing else.
    decimal_comma = not any("." in cell for cell in cells) and any(
        "," in cell and not re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+", cell) for cell in cells
    )
    width = max(len(row) for _, row in rows)
    matrix = torch.empty(len(rows), width)
    for index, (name, row) in enumerate(rows):
        if not row or len(row) != width:
            raise ValueError(
                f"class {name!r} has {len(row)} attributes, and the longest row has {width}. "
                "Give every class the same attributes, one or more."
            )
        matrix[index] = torch.tensor([_number(cell, decimal_comma) for cell in row])
        if bad := matrix[index].isfinite().logical_not().nonzero()[:, 0].tolist():
            raise ValueError(
                f"attribute {bad[0] + 1} of class {name!r} is {row[bad[0]]!r}. Write a plain "
                "number such as 1234.5 there, or remove the column."
            )
    return matrix


def _number(cell: str, decimal_comma: bool) -> float:
    cell = _TRUTH.get(cell.lower(), cell).replace("\N{MINUS SIGN}", "-")
    try:
        return float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return float("nan")
