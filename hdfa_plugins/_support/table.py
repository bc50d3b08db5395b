"""Variants by name."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


class Table(dict[str, T]):
    """A dictionary that answers an unknown name with the known ones."""

    def __init__(self, what: str, variants: Mapping[str, T]) -> None:
        super().__init__(variants)
        self.what = what

    def __missing__(self, name: str) -> T:
        raise ValueError(f"Unknown {self.what} {name!r}. Choose from {', '.join(self)}.")
