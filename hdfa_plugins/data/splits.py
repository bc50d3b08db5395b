"""Files that divide the classes into training, validation and test, or put them in order.

A split lists class names under `train`, `val` and `test`, and unlisted classes are left out. A CSV
file has a column for each part, a row for each part, or rows such as `apple,train`. A folder with
mini-ImageNet's `train.csv`, `val.csv` and `test.csv` works too.
"""

from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from hdfa_plugins._support.messages import some
from hdfa_plugins.data.checks import NameIndex, StrPath, plain, reading, repeated
from hdfa_plugins.data.tables import SEPARATORS, read_json, read_table, rows_of

# The spellings of each part, in files and as folder names.
PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

# A part, and the name of a class in it.
Entry = tuple[str, str]


class ClassSplit(NamedTuple):
    """Three disjoint, sorted lists of label indices."""

    train: list[int]
    val: list[int]
    test: list[int]


def read_split(path: StrPath, class_names: Sequence[str]) -> ClassSplit:
    """Read a JSON or CSV split file, or a folder with train.csv, val.csv and test.csv."""
    classes = NameIndex(class_names)
    with reading(path) as source:
        if source.is_dir():
            entries = _folder_entries(source, classes)
        elif source.suffix.lower() == ".json":
            entries = _json_entries(read_json(source))
        else:
            entries = _table_entries(rows_of(read_table(source)), classes)
        return resolve_split(entries, classes)


def resolve_split(entries: list[Entry], classes: NameIndex) -> ClassSplit:
    """Look the names up, and check that the parts are disjoint and not empty."""
    entries = list(dict.fromkeys(entries))
    if unknown := [name for _, name in entries if classes.find(name) is None]:
        raise ValueError(
            f"the data has no class {some(unknown)}. Its {len(classes.names)} classes are "
            f"{some(classes.names)}."
        )
    found: dict[str, set] = {part: set() for part in ClassSplit._fields}
    for part, name in entries:
        found[part].add(classes.find(name))
    for first, second in (("train", "val"), ("train", "test"), ("val", "test")):
        if both := sorted(found[first] & found[second]):
            raise ValueError(
                f"{first} and {second} overlap in {len(both)} of their classes: "
                f"{some(classes.names[index] for index in both)}. List each class once."
            )
    if empty := [part for part, indices in found.items() if not indices]:
        raise ValueError(
            f"no class is listed under {some(empty)}. List some under each of train, val and test."
        )
    return ClassSplit(*map(sorted, found.values()))


def _json_entries(content: Any) -> list[Entry]:
    if not isinstance(content, dict):
        raise ValueError('expected {"train": [class names], "val": [...], "test": [...]}.')
    entries = []
    for key, names in content.items():
        if part := PARTS.get(plain(key)):
            if not isinstance(names, list):
                raise ValueError(f"{key!r} holds {names!r}. Give a list of class names.")
            entries += [(part, str(name)) for name in names]
    return entries


def _table_entries(table: dict[int, list[str]], classes: NameIndex) -> list[Entry]:
    """Read a column for each part, a row for each part, or a row for each class."""
    parts = {line: [PARTS.get(plain(cell)) for cell in row] for line, row in table.items()}
    top = next((line for line in table if any(parts[line])), next(iter(table)))
    # A class can be called "train" too, as in CIFAR-100, and its row is no heading.
    named = [cell for cell in table[top] if plain(cell) in PARTS]
    if len(set(parts[top]) - {None}) - classes.count(named) > 1:
        return [
            (part, cell)
            for line, row in table.items()
            for part, cell in zip(parts[top], row, strict=True)
            if line > top and row != table[top] and part and cell
        ]
    counts = [sum(map(bool, column)) for column in zip(*parts.values(), strict=True)]
    if not any(counts):
        raise ValueError(
            "no cell says train, val or test. Give three columns with those headings, or rows of "
            "a class and its part, separated by commas, semicolons or tabs."
        )
    part_column, name_column = counts.index(max(counts)), classes.column(list(table.values()))
    entries = []
    for line, row in table.items():
        if part := parts[line][part_column]:
            row_per_part = max(counts) <= 3 and part_column == 0
            entries += [(part, n) for n in (row[1:] if row_per_part else [row[name_column]]) if n]
        elif classes.find(row[name_column]) is not None:
            raise ValueError(
                f"line {line} puts class {row[name_column]!r} in {row[part_column]!r}. Write "
                "train, val or test, or remove the line."
            )
    return entries


def _folder_entries(folder: Path, classes: NameIndex) -> list[Entry]:
    entries = []
    for file in sorted(folder.iterdir()):
        if file.suffix.lower() == ".csv" and (part := PARTS.get(plain(file.stem))):
            rows = read_table(file).to_numpy().tolist()
            heading = [plain(cell) for cell in rows[0]]
            column = heading.index("label") if "label" in heading else classes.column(rows)
            names = [row[column] for row in rows]
            entries += [(part, name) for name in names[classes.find(names[0]) is None :]]
    if not entries:
        raise ValueError("the folder has no train.csv, val.csv and test.csv. Name a split file.")
    return entries


def read_class_order(path: StrPath, class_names: Sequence[str]) -> list[int]:
    """The label of each class in the file, which names every class once.

    The names stand one to a line, in one column of a table, or all in one row. Lines above the
    first name are a title or a heading.
    """
    classes = NameIndex(class_names)
    # A mark that is part of some class's name, as in "tench, Tinca tinca", separates nothing.
    marks = "".join(mark for mark in SEPARATORS if not any(mark in name for name in class_names))
    with reading(path) as source:
        rows = read_table(source, marks or "\t").to_numpy().tolist()
        column = classes.column(rows)
        cells = max([row[column] for row in rows], *rows, key=classes.count)
        names = list(dropwhile(lambda name: classes.find(name) is None, filter(None, cells)))
        order = [label for label in map(classes.find, names) if label is not None]
        if unknown := [name for name in names or cells if classes.find(name) is None]:
            raise ValueError(
                f"the data has no class {some(unknown)}. Its {len(class_names)} classes are "
                f"{some(class_names)}."
            )
        if twice := repeated([class_names[label] for label in order]):
            raise ValueError(f"it lists {some(twice)} more than once. List each class once.")
        if missing := sorted(set(range(len(class_names))) - set(order)):
            raise ValueError(
                f"it lacks {some(class_names[label] for label in missing)}. List all "
                f"{len(class_names)} classes, one name a line."
            )
    return order
