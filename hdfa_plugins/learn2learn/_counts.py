"""Numbers of ways and shots, each of which is fixed or is a range to draw from."""

import random
from typing import Any

from hdfa_plugins._support.limits import check_count

Count = int | tuple[int, int]  # A range includes both of its ends.


def checked(least: int, name: str, count: Any) -> Count:
    """A whole number from `least` up, or a pair of them, as a `Count`."""
    if not isinstance(count, tuple | list):
        check_count(least, name, count)
        return int(count)
    for end in count:
        check_count(least, name, end)
    if len(count) != 2 or count[0] > count[1]:
        raise ValueError(f"A range of {name} is (fewest, most), but it is {count!r}.")
    return int(count[0]) if count[0] == count[1] else (int(count[0]), int(count[1]))


def most(count: Count) -> int:
    return count[1] if isinstance(count, tuple) else count


def drawn(count: Count) -> int:
    """Uniformly, by Python's global generator."""
    return random.randint(*count) if isinstance(count, tuple) else count
