"""Data sets as the strategy really feeds them: its transforms, its labels, its collation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from avalanche.training import JointTraining
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.structures import leaves

_PROBES = 4


@dataclass(frozen=True)
class Samples:
    """The same samples twice: as training sees them, and without random augmentation."""

    training: Any
    plain: Any
    collate: Callable[[list[Any]], Any]
    labels: Tensor | None = None

    @classmethod
    def of(cls, dataset: Any, collate: Callable[[list[Any]], Any] | None = None) -> Self:
        collate = collate or getattr(dataset, "collate_fn", None) or default_collate
        return cls(dataset, dataset.eval() if hasattr(dataset, "eval") else dataset, collate)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        def joined(sets: Iterable[Any]) -> Dataset:  # Flat, however often it is joined again.
            return ConcatDataset(
                [d for s in sets for d in (s.datasets if type(s) is ConcatDataset else [s])]
            )

        labels = torch.cat([part.labels for part in parts if part.labels is not None])
        views = joined(part.training for part in parts), joined(part.plain for part in parts)
        return cls(*views, parts[-1].collate, labels)

    def __len__(self) -> int:
        return len(self.plain)

    def subset(self, rows: Sequence[int]) -> Self:
        labels = None if self.labels is None else self.labels[list(rows)]
        views = Subset(self.training, rows), Subset(self.plain, rows)
        return type(self)(*views, self.collate, labels)

    def batch(self, rows: Iterable[int], augmented: bool = False) -> Any:
        return self.collate([(self.training if augmented else self.plain)[row] for row in rows])

    def batches(self, rows: Sequence[int], size: int, workers: int) -> Iterator[Any]:
        options: Any = {"num_workers": workers, "collate_fn": self.collate}
        return iter(DataLoader(self.plain, size, sampler=rows, **options))


NO_SAMPLES = Samples.of(())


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


def spread_over(count: int, limit: int) -> list[int]:
    """At most `limit` indices below `count`, in a random order that the caller has seeded."""
    return torch.randperm(count)[:limit].tolist()


def same_leaves(first: Any, second: Any) -> bool:
    """Whether two samples or batches hold the same tensors and whole numbers."""
    a, b = (
        [torch.as_tensor(x).cpu() for x in leaves(own).values() if isinstance(x, Tensor | int)]
        for own in (first, second)
    )
    return len(a) == len(b) and all(map(torch.equal, a, b))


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
