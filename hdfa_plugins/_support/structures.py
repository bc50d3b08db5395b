"""Tensors inside tuples, lists, mappings and dataclasses, as batches and outputs hold them."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

Keys = tuple[Any, ...]


def leaves(value: Any) -> dict[Keys, Any]:
    """Everything that is not a container, under the keys that lead to it."""
    if not _is_container(value):
        return {(): value}
    return {(key, *rest): x for key, part in _items(value) for rest, x in leaves(part).items()}


def with_leaves(value: Any, new: Mapping[Keys, Any], path: Keys = ()) -> Any:
    """A copy of `value`, of the same types, with some leaves replaced."""
    if not _is_container(value):
        return new.get(path, value)
    parts = {key: with_leaves(part, new, (*path, key)) for key, part in _items(value)}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(parts.values())
    if not isinstance(value, Mapping):
        return dataclasses.replace(value, **parts)
    copied: Any = copy.copy(value)
    for key, part in parts.items():
        copied[key] = part
    return copied


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those whose names start so, without that start."""
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def _is_container(value: Any) -> bool:
    return isinstance(value, tuple | list | Mapping) or dataclasses.is_dataclass(value)


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, tuple | list):
        return enumerate(value)
    return ((f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if f.init)
