"""Checks and wording that the readers share."""

import os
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
