"""The one reader of tables and of their numbers, and that of JSON."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hdfa_plugins._support.messages import require_memory, some
from hdfa_plugins.data.checks import repeated

# A comma comes last because it is also a decimal mark, and a tie goes to the first.
SEPARATORS = "\t;|,"
TRUTH = {"true": "1", "false": "0"}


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


def read_table(path: Path, marks: str = SEPARATORS, otherwise: str = "\t") -> pd.DataFrame:
    """Text cells under their line numbers, without empty rows and columns.

    The separator is the one of `marks` that most lines have. If none has any, it is `otherwise`.
    """
    require_memory(12 * path.stat().st_size, "This table", "Save it as .npy or .npz.")
    try:
        lines = (text := path.read_text(encoding="utf-8-sig")).split("\n")
        mark = max(marks, key=lambda own: sum(own in line for line in lines))
        mark = (
            mark if 2 * sum(mark in line for line in lines) >= sum(map(bool, lines)) else otherwise
        )
        # Every line gets the longest one's width, so that a title cannot set it.
        width = max(len(line.split(None if mark == r"\s+" else mark)) for line in lines) + 1
        as_written: Any = {"dtype": str, "na_filter": False, "skip_blank_lines": False}
        cells = pd.read_csv(
            io.StringIO(text), sep=mark, names=range(width), skipinitialspace=True, **as_written
        )
    except UnicodeDecodeError as error:
        raise ValueError('this is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except pd.errors.ParserError as error:
        raise ValueError(
            f"a quotation mark is not closed, or is out of place ({error})."
        ) from error
    cells = cells.fillna("").map(str.strip).set_axis(cells.index + 1)
    if (cells := cells.loc[(cells != "").any(axis=1), (cells != "").any(axis=0)]).empty:
        raise ValueError("the file is empty.")
    return cells.set_axis(range(cells.shape[1]), axis=1)


def rows_of(cells: pd.DataFrame) -> dict[int, list[str]]:
    return dict(zip(cells.index, cells.to_numpy().tolist(), strict=True))


def numbers_of(cells: pd.DataFrame, words: dict[str, str] = TRUTH) -> np.ndarray:
    """NaN where a cell is no number. The decimal mark is the one under which more cells are."""
    text = pd.Series(cells.to_numpy().ravel())
    found = pd.to_numeric(text, errors="coerce").astype(float)
    odd = text[found.isna()]
    found[odd.index] = _parsed(odd, ".", ",", words)
    with_comma = odd[odd.str.contains(",")]
    if (either := _parsed(with_comma, ",", ".", words).dropna()).any():
        other = _parsed(text, ",", ".", words)
        if other.isna().equals(found.isna()):
            raise ValueError(
                f"the comma in {text[either.index[0]]!r} in line "
                f"{cells.index[either.index[0] // cells.shape[1]]} could mark decimals or "
                "thousands. Write the numbers as in 1234.5."
            )
        found = other if other.count() >= found.count() else found
    return found.to_numpy().reshape(cells.shape)


def _parsed(text: pd.Series, decimal: str, thousands: str, words: dict[str, str]) -> pd.Series:
    text = text.str.normalize("NFKC").str.lower().str.replace("\N{MINUS SIGN}", "-").replace(words)
    groups = f"[{thousands} ']"
    grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({groups}\d{{3}})+([{decimal}]\d*)?")
    text = text.mask(grouped, text.str.replace(groups, "", regex=True))
    text = text.mask(text.str.contains(thousands, regex=False), "")
    return pd.to_numeric(text.str.replace(decimal, "."), errors="coerce").astype(float)
