"""Parts of messages."""

from collections.abc import Callable, Iterable


def some(items: Iterable[object], limit: int = 5, show: Callable[[object], str] = repr) -> str:
    """List the first few of `items` for a message."""
    shown = list(map(show, items))
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest or "nothing"
