"""A network's inputs: how they become features, and the exemplars that are kept of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, default_collate

from hdfa_plugins._support.structures import leaves
from hdfa_plugins.core.statistics import by_label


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
        views = Subset(self.training, rows), Subset(self.plain, rows)
        return type(self)(*views, self.collate, self.labels_of(rows))

    def labels_of(self, rows: Sequence[int]) -> Tensor | None:
        return None if self.labels is None else self.labels[list(rows)]

    def batch(self, rows: Iterable[int], augmented: bool = False) -> Any:
        return self.collate([(self.training if augmented else self.plain)[row] for row in rows])

    def batches(self, rows: Sequence[int], size: int, workers: int) -> Iterator[Any]:
        options: Any = {"num_workers": workers, "collate_fn": self.collate}
        return iter(DataLoader(self.plain, size, sampler=rows, **options))


NO_SAMPLES = Samples.of(())


class Feed(Protocol):
    device: torch.device

    def read(
        self, networks: Sequence[nn.Module], samples: Samples, rows: Sequence[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The networks' features in eval mode, side by side, and the labels, batch by batch."""

    def copied(self, samples: Samples, rows: Sequence[int]) -> Samples:
        """Those rows, with no reference to the data sets that they are from."""


def read_all(
    feed: Feed, networks: Sequence[nn.Module], samples: Samples, rows: Sequence[int]
) -> tuple[Tensor, Tensor]:
    features, labels = map(torch.cat, zip(*feed.read(networks, samples, rows), strict=True))
    return features, labels


def spread_over(count: int, limit: int) -> list[int]:
    """At most `limit` indices below `count`, in a random order that the caller has seeded."""
    return torch.randperm(count)[:limit].tolist()


def same_leaves(first: Any, second: Any) -> bool:
    """Whether two samples or batches hold the same arrays and whole numbers."""
    numbers = (leaves(own).values() for own in (first, second))
    a, b = ([torch.as_tensor(x).cpu() for x in own if _is_number(x)] for own in numbers)
    return len(a) == len(b) and all(map(torch.equal, a, b))


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | int) or (
        isinstance(leaf, ndarray) and leaf.dtype.kind in "fiu"
    )


class OwnExemplars:
    """Copies of up to `per_class` samples of each class, which keep their training transforms."""

    def __init__(self, per_class: int) -> None:
        self.per_class, self.samples = per_class, NO_SAMPLES
        self.counts, self._seen = Counter[int](), Counter[int]()

    def room_for(self, label: int, arriving: int) -> int:
        """A class that returns gets the places that are free, or its new samples' share of all."""
        share = round(self.per_class * arriving / (self._seen[label] + arriving))
        return max(share, self.per_class - self.counts[label])

    def keep(self, feed: Feed, data: Samples, chosen: dict[int, Sequence[int]]) -> None:
        assert data.labels is not None
        self._seen = self._seen + Counter(data.labels.tolist())
        if not (rows := [row for part in chosen.values() for row in part]):
            return
        stay: list[int] = []
        groups = {} if self.samples.labels is None else by_label(self.samples.labels)
        for label, own in groups.items():
            count = min(len(own), self.per_class - len(chosen.get(label, ())))
            stay += [int(own[k * len(own) // count]) for k in range(count)]  # some of each visit
        parts = [feed.copied(self.samples, stay)] if stay else []
        self.samples = Samples.join([*parts, feed.copied(data, rows)])
        assert self.samples.labels is not None
        self.counts = Counter(self.samples.labels.tolist())


def herd(features: Tensor, count: int) -> list[int]:
    """Rows of (N, d) features, greedily chosen so that their running mean follows the class's.

    This is herding, as in iCaRL (Rebuffi et al., 2017).
    """
    centred = features - features.mean(0)
    cost, total = centred.square().sum(1), torch.zeros_like(centred[0])
    chosen: list[int] = []
    for _ in range(min(count, len(features))):
        chosen.append(int((cost + 2 * centred @ total).argmin()))
        cost[chosen[-1]] = torch.inf
        total = total + centred[chosen[-1]]
    return chosen
