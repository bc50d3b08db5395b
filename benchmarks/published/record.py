"""The rows of a table so far. Its cells take hours each, so several commands may fill it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.published.comparison import Row
from benchmarks.published.finished import DIGEST
from benchmarks.published.tables import TABLES, Cell
from hdfa_plugins._support.atomic import atomic_path, one_writer

FORMAT_VERSION = 1


def add_rows(path: Path, run: str, rows: Sequence[Row]) -> list[Row]:
    """Put these in place of their cells' and methods' earlier ones, and return all the rows.

    `run` names the table, the recipe and the seed. Each row notes the code that it measured.
    """
    with one_writer(path):
        kept: Any = json.loads(path.read_text()) if path.exists() else {"run": run, "rows": []}
        if kept["run"] != run:
            raise ValueError(f"{path} is the record of {kept['run']}. Name another file.")
        new = [row._asdict() | {"code": DIGEST} for row in rows]
        found = {
            (Cell(*own["cell"]), own["method"], own["metric"]): own for own in kept["rows"] + new
        }
        cells = [cell for table in TABLES.values() for cell in table.cells]
        keys = sorted(found, key=lambda key: (cells.index(key[0]), key[1]))
        document = {
            "format_version": FORMAT_VERSION,
            "run": run,
            "rows": [found[key] for key in keys],
        }
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps(document, indent=1) + "\n")
    return [Row(key[0], *(found[key][name] for name in Row._fields[1:])) for key in keys]
