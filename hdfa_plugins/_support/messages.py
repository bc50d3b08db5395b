"""What the package tells its user: progress bars, and refusals that name their cause."""

import importlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Integral
from types import ModuleType
from typing import Any, TypeVar

import psutil
from rich.console import Console
from rich.markup import escape
from rich.progress import track


def some(items: Iterable[object], limit: int = 5, show: Callable[[object], str] = repr) -> str:
    """List the first few of `items` for a message."""
    shown = list(map(show, items))
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest or "nothing"


T = TypeVar("T")

# One console for all bars, so that nested ones stack instead of overwriting each other.
console = Console(stderr=True)
_LOG = logging.getLogger("hdfa_plugins.progress")
_LOG_EVERY = 20.0  # seconds


def progress(
    items: Iterable[T], description: str, total: int | None = None, show: bool = True
) -> Iterable[T]:
    """Iterate over `items` under a bar that then disappears. Without a terminal, log instead."""
    if not show:
        return items
    if not console.is_terminal:
        return _logged(items, description, len(items) if isinstance(items, Sized) else total)
    return track(items, escape(description), total, console=console, transient=True)


def _logged(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    start = latest = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - latest >= _LOG_EVERY:
            latest = now
            _LOG.info("%s: %d of %s in %.0f s", description, done, total, now - start)


class Table(dict[str, T]):
    """A dictionary that answers an unknown name with the known ones."""

    def __init__(self, what: str, variants: Mapping[str, T]) -> None:
        super().__init__(variants)
        self.what = what

    def __missing__(self, name: str) -> T:
        raise ValueError(f"Unknown {self.what} {name!r}. Choose from {', '.join(self)}.")


def import_learn2learn(module: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(f"learn2learn.{module}")
    except ImportError as error:
        raise ImportError(
            f"{needed_for} needs learn2learn. Install it with:\n    pip install --no-deps "
            "learn2learn==0.2.0 gym cloudpickle -C--build-option=build_ext"
        ) from error


MOST_CLASSES = 50_000


def require_memory(size: int, what: str, remedy: str) -> None:
    """Refuse to allocate `size` bytes when less than that is free."""
    limit = _available()
    if size > limit:
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, and {limit / 1e9:,.1f} GB of memory is "
            f"available. {remedy}"
        )


def _available() -> int:
    """The free memory, or what `ulimit -v` leaves of it."""
    free, process = psutil.virtual_memory().available, psutil.Process()
    if hasattr(process, "rlimit") and (most := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        return max(0, min(free, most - process.memory_info().vms))
    return free


def require_covariance_memory(dim: int) -> None:
    """Finding a covariance's principal axes takes about five matrices of doubles."""
    require_memory(
        40 * dim**2,
        f"The shared covariance of {dim:,} dimensions",
        "Pool the features, or reduce them by PCA first.",
    )


def require_few_classes(classes: int) -> None:
    if classes > MOST_CLASSES:
        raise ValueError(
            f"There are {classes:,} classes, and the limit is {MOST_CLASSES:,}. Check that the "
            "labels are classes and not sample numbers, or share them among several classifiers."
        )


def require_room_for_classes(classes: int, rank: int, dim: int) -> None:
    """A fit holds about five copies of the classes' covariance factors at once."""
    require_few_classes(classes)
    require_memory(
        20 * classes * (rank + 8) * dim,
        f"Fitting {classes:,} classes of {dim:,} dimensions",
        "Lower the setting `rank`, or use narrower features.",
    )


def check_count(least: int, name: str, count: Any) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, but it is {count!r}.")


def check_counts(least: int, **counts: Any) -> None:
    """The same for several, of which any may be left out as None."""
    for name, count in counts.items():
        if count is not None:
            check_count(least, name, count)


def check_rate(false_rejection: float) -> None:
    if not 0 < false_rejection < 1:
        raise ValueError(
            "The false-rejection rate must lie between 0 and 1, such as 0.05 for 5%, "
            f"but it is {false_rejection}."
        )
