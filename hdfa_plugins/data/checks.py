"""What the readers share: checks, and when two spellings are one name.

A label is the same class in every file. `1` and `1.0` are one label, and so are names that differ
only in their Unicode form or their kind of space, but `007` is a name. Letter case counts, though a
later file's `Cat` is refused beside `cat`. Names in split, attribute and order files match exactly,
or else regardless of case and of the marks between words.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


@contextmanager
def reading(path: StrPath) -> Iterator[Path]:
    """Yield `path`, which must exist, and put it in front of any ValueError's message."""
    source = Path(path).expanduser()
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist. Check the path.")
    try:
        yield source
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error


def repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


_HEADINGS = {"class", "classes", "class_name", "classname", "name", "label", "category"}


def tidy(name: str) -> str:
    """Without the differences that cannot be seen: Unicode's forms, and kinds of space."""
    return re.sub(r"\s", " ", unicodedata.normalize("NFC", name))


def identity(label: object) -> str:
    """The same for every spelling of one label. 1, 1.0 and 1.000e+00 are one, and 007 is a name."""
    text = tidy(str(label))
    if re.fullmatch(r"-?\d\.\d+e[-+]\d\d", text):  # as numpy.savetxt writes
        text = repr(float(text))
    return re.sub(r"^(0|-?[1-9]\d*)(\.0+|,00?)$", r"\1", text)


def plain(name: str) -> str:
    """Reduce a name to what survives retyping: no case, one word separator, 7 for 007 or 7.0."""
    name = unicodedata.normalize("NFKC", identity(name.strip())).casefold()
    return str(int(name)) if name.isdecimal() else re.sub(r"[\s_+-]+", "_", name)


class NameIndex:
    """Finds a name as it is, or else by its plain form where no other name has that."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names, plains = names, [plain(name) for name in names]
        self._exact, shared = {name: k for k, name in enumerate(names)}, set(repeated(plains))
        self._plain = {name: k for k, name in enumerate(plains) if name not in shared}

    def find(self, name: str) -> int | None:
        return self._exact.get(name, self._plain.get(plain(name)))

    def count(self, cells: Sequence[str]) -> int:
        """The number of different names among `cells`."""
        return len({self.find(cell) for cell in cells} - {None})

    def column(self, rows: Sequence[Sequence[str]]) -> int:
        """The column that has most of the names. Its heading settles a tie, as with row numbers."""
        columns = zip(*rows, strict=True)
        scores = [(self.count(own), any(plain(c) in _HEADINGS for c in own)) for own in columns]
        return scores.index(max(scores))
