"""Refusing work of an impossible size, before it starts."""

from numbers import Integral
from typing import Any

import psutil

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


def require_room_for_classes(classes: int, rank: int, dim: int) -> None:
    """A fit holds about five copies of the classes' covariance factors at once."""
    if classes > MOST_CLASSES:
        raise ValueError(
            f"There are {classes:,} classes, and the limit is {MOST_CLASSES:,}. Check that the "
            "labels are classes and not sample numbers, or share them among several classifiers."
        )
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
