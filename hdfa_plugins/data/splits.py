"""Dividing samples into training and test, and classes into training, validation and test."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hdfa_plugins.data.checks import StrPath, reading, some
from hdfa_plugins.data.tables import ClassIndex, Table, is_json, plain, read_json, read_table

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


def train_test_mask(
    labels: Tensor,
    is_train: Tensor | None,
    seed: int,
    class_names: Sequence[str] | None = None,
) -> Tensor:
    """Mark the training samples (N,): `is_train`, or else a seeded 80% of each class.

    An `is_train` that is true throughout holds no test split, and counts as absent.
    """
    if is_train is not None and not is_train.all():
        if lacking := sorted(set(labels.tolist()) - set(labels[is_train].tolist())):
            named = [class_names[label] for label in lacking] if class_names else lacking
            raise ValueError(
                f"Class {some(named)} has test samples but no training samples. Give it some, "
                "remove it, or leave the split out to get a random one."
            )
        return is_train
    generator = torch.Generator().manual_seed(seed)
    mask = torch.ones(len(labels), dtype=torch.bool)
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        held_out = max(1, round(len(rows) / 5)) if len(rows) > 1 else 0
        mask[rows[torch.randperm(len(rows), generator=generator)[:held_out]]] = False
    if mask.all():
        raise ValueError("Every class has one sample, which leaves none to test on. Add samples.")
    return mask


def random_split(n_classes: int, seed: int) -> ClassSplit:
    """Divide the classes at random, in the proportions 64/16/20."""
    if n_classes < 3:
        raise ValueError(
            f"Training, validation and test need a class each, and there are only {n_classes}."
        )
    order = torch.randperm(n_classes, generator=torch.Generator().manual_seed(seed))
    val, test = max(1, round(0.16 * n_classes)), max(1, round(0.2 * n_classes))
    parts = order.split([n_classes - val - test, val, test])
    return ClassSplit(*(sorted(part.tolist()) for part in parts))


def read_split(path: StrPath, class_names: Sequence[str]) -> ClassSplit:
    """Read a JSON or CSV split file, or a folder with train.csv, val.csv and test.csv."""
    classes = ClassIndex(class_names)
    with reading(path) as source:
        if source.is_dir():
            entries = _folder_entries(source, classes)
        elif is_json(source):
            entries = _json_entries(read_json(source))
        else:
            entries = _table_entries(read_table(source), classes)
        return resolve_split(entries, classes)


def resolve_split(entries: list[Entry], classes: ClassIndex) -> ClassSplit:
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


def _table_entries(table: Table, classes: ClassIndex) -> list[Entry]:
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
    part_column, name_column = counts.index(max(counts)), classes.column(table)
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


def _folder_entries(folder: Path, classes: ClassIndex) -> list[Entry]:
    entries = []
    for file in sorted(folder.iterdir()):
        if file.suffix.lower() == ".csv" and (part := PARTS.get(plain(file.stem))):
            table = read_table(file)
            heading = [plain(cell) for cell in next(iter(table.values()))]
            column = heading.index("label") if "label" in heading else classes.column(table)
            names = [row[column] for row in table.values()]
            entries += [(part, name) for name in names[classes.find(names[0]) is None :]]
    if not entries:
        raise ValueError("the folder has no train.csv, val.csv and test.csv. Name a split file.")
    return entries
