"""JSON and CSV files that refer to classes by name."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hdfa_plugins.data.checks import repeated, some

# A table's non-empty rows under their line numbers, all of one width.
Table = dict[int, list[str]]

_NAME_HEADINGS = {"class", "classes", "class_name", "classname", "name", "label", "category"}


def is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := repeated([key for key, _ in pairs]):
            raise ValueError(f"the key {some(twice)} appears twice. Keep one.")
        return dict(pairs)

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {error.lineno} is not valid JSON ({error.msg}). JSON needs double quotes, and "
            "allows no comments or trailing commas."
        ) from error
    except UnicodeDecodeError as error:
        raise ValueError("the text is not UTF-8. Save the file as UTF-8.") from error


def read_table(path: Path) -> Table:
    """Read a CSV file with the separator that divides most of its lines."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        separator = separator_of(text.split("\n"))
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError('this is not UTF-8 text. Save it as "CSV UTF-8" or as .json.') from error
    rows = {line: row for line, row in lines if any(row)}
    if not rows:
        raise ValueError("the file is empty.")
    width = max(map(len, rows.values()))
    return {line: row + [""] * (width - len(row)) for line, row in rows.items()}


def separator_of(lines: Sequence[str]) -> str:
    # A comma comes last because it is also a decimal mark, and a tie goes to the first.
    return max("\t;|,", key=lambda mark: sum(mark in line for line in lines))


def plain(name: str) -> str:
    """Reduce a name to what survives retyping: no case, one word separator, 7 for 007 or 7.0."""
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    number = re.fullmatch(r"0*(\d+)(\.0+)?", name)
    return number[1] if number else re.sub(r"[\s_+-]+", "_", name)


class ClassIndex:
    """Finds a class by its exact name, or else by its plain name where no other class has that."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self.names = class_names
        self._exact = {name: index for index, name in enumerate(class_names)}
        plains = [plain(name) for name in class_names]
        shared = set(repeated(plains))
        self._plain = {name: index for index, name in enumerate(plains) if name not in shared}

    def find(self, name: str) -> int | None:
        return self._exact.get(name, self._plain.get(plain(name)))

    def count(self, cells: Sequence[str]) -> int:
        """The number of different classes that `cells` name."""
        return len({self.find(cell) for cell in cells} - {None})

    def column(self, table: Table) -> int:
        """The column that names most classes. Its heading settles a tie, as with row numbers."""
        scores = [
            (self.count(cells), any(plain(cell) in _NAME_HEADINGS for cell in cells))
            for cells in zip(*table.values(), strict=True)
        ]
        return scores.index(max(scores))
