"""Progress bars, on standard error and only in a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

T = TypeVar("T")

# One console for all bars, so that nested ones stack instead of overwriting each other.
console = Console(stderr=True)


def progress(
    items: Iterable[T], description: str, total: int | None = None, show: bool = True
) -> Iterable[T]:
    """Iterate over `items` under a bar that disappears when they end."""
    if not (show and console.is_terminal):
        return items
    return track(items, escape(description), total, console=console, transient=True)
