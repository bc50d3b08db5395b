"""Finding out what a Taskset with transforms of the user's own yields, by drawing from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_MOST_TASKS = 2000  # as many as an evaluation draws
_PATIENCE = 200  # tasks in a row that show nothing new, after which the survey ends


class Survey(NamedTuple):
    choosing: list[Any]  # the user's transforms that were seen to choose samples
    tasks: list[set[int]]  # the indices of each task's samples


def survey(transforms: Sequence[Any], users: Sequence[Any]) -> Survey:
    """Draw tasks through `transforms`. If none of the `users` ones chooses, few tasks show that."""
    found, seen, quiet = Survey([], []), set[int](), 0
    while users and quiet < _PATIENCE and len(found.tasks) < _MOST_TASKS:
        description: Any = None
        for step in transforms:
            watched = step in users and step not in found.choosing
            before = _indices(description) if watched and description is not None else None
            description = step(description)
            if watched and _indices(description) != before:
                found.choosing.append(step)
        found.tasks.append(task := _indices(description))
        quiet = 0 if found.choosing and not task <= seen else quiet + 1
        seen |= task
    return found


def _indices(description: Any) -> set[int]:
    return {sample.index for sample in description}
