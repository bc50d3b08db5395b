"""Data sets as the strategy really feeds them: its transforms, its labels, its collation."""

from typing import Any

import torch
from avalanche.training import JointTraining
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from hdfa_plugins._support.modules import seeded
from hdfa_plugins.tasks.incremental.samples import Samples, same_leaves

_PROBES = 4


def fed_samples(
    strategy: Any, remembers: bool, collate: Any
) -> tuple[Samples, Tensor | None, bool]:
    """The experience's own samples, their declared targets, and whether a plugin changed them.

    They come from `adapted_dataset`. A strategy that `remembers` adds old samples to that, or
    replaces it, so there the new ones are picked out by their classes.
    """
    adapted = strategy.adapted_dataset
    original = adapted if isinstance(strategy, JointTraining) else strategy.experience.dataset
    if remembers and len(adapted) != len(original):
        theirs, new = _targets(adapted), _targets(original)
        rows: Any = [] if theirs is None or new is None else torch.isin(theirs, new).nonzero()[:, 0]
        adapted = adapted.subset(list(map(int, rows))) if len(rows) == len(original) else original
    ours, given = Samples.of(adapted, collate), Samples.of(original, collate)
    changed = not _alike(adapted, original.train() if hasattr(original, "train") else original)
    if changed and _alike(ours.plain, given.plain):
        # Only the training transforms were replaced, so only they suit the model.
        ours = Samples(adapted, adapted, ours.collate)
    return ours, _targets(adapted), changed


def own_collation(loader: Any) -> Any:
    """The collation that a user gave a plain DataLoader, if any."""
    collate = loader.collate_fn if type(loader) is DataLoader else None
    return None if collate is default_collate else collate


def _alike(first: Any, second: Any) -> bool:
    def some(dataset: Any) -> list[Any]:
        with seeded(0):
            return [dataset[row] for row in range(0, len(dataset), 1 + len(dataset) // _PROBES)]

    return first is second or (len(first) == len(second) and same_leaves(some(first), some(second)))


def _targets(dataset: Any) -> Tensor | None:
    try:
        return torch.tensor([int(target) for target in dataset.targets], dtype=torch.long)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None
