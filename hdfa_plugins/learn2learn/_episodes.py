"""The episodes that the wrappers yield, and their numbers of ways and shots."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from hdfa_plugins._support.messages import check_count
from hdfa_plugins._support.structures import leaves
from hdfa_plugins._support.torch_internals import teach_default_collate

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


@dataclass(eq=False)
class _Stackable:
    """Not frozen, since Lightning moves a batch to its device by setting the fields."""

    @classmethod
    def stack(cls, episodes: Sequence[Self]) -> Self:
        """Give every field a leading batch dimension. DataLoader does this by itself."""
        parts: list[Any] = []
        for field in fields(cls):
            values = [getattr(episode, field.name) for episode in episodes]
            if not all(isinstance(x, Tensor | np.ndarray) for x in leaves(values).values()):
                parts.append(values)  # Texts and graphs stay in a list, with an entry an episode.
                continue
            shapes = {tuple(tuple(x.shape) for x in leaves(value).values()) for value in values}
            if len(shapes) > 1:
                raise ValueError(
                    f"These episodes do not stack: `{field.name}` has shapes {sorted(shapes)}. "
                    "Give the tasks fixed numbers of `ways`, `shots` and `queries`, or take one "
                    "episode at a time."
                )
            parts.append(
                np.stack(values) if isinstance(values[0], np.ndarray) else default_collate(values)
            )
        return cls(*parts)


@dataclass(eq=False)
class Episode(_Stackable):
    """A few-shot or open-set episode. `classes[label]` is a label's original id."""

    support: Any  # (S, ...), class by class, as the Taskset collates them
    support_labels: Tensor  # (S,), from 0 to ways − 1
    query: Any  # (Q, ...)
    query_labels: Tensor  # (Q,), −1 for a query of an unknown class
    classes: np.ndarray  # (ways,)
    query_classes: np.ndarray  # (Q,): original ids, those of unknown classes too

    @property
    def is_unknown(self) -> Tensor:
        return self.query_labels < 0


@dataclass(eq=False)
class ZeroShotEpisode(_Stackable):
    """Attributes in place of a support set. `classes[label]` is a label's original id."""

    attributes: Tensor  # (ways, a)
    query: Any  # (Q, ...)
    query_labels: Tensor  # (Q,), from 0 to ways − 1
    classes: np.ndarray  # (ways,)


def _collate(episodes: Sequence[Any], **_: Any) -> Any:
    return type(episodes[0]).stack(episodes)


teach_default_collate(_Stackable, _collate)
