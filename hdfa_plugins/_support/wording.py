"""Parts of messages."""

from collections.abc import Iterable


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few of `items` for a message."""
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest or "nothing"
