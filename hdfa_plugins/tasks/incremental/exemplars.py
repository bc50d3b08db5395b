"""The few samples of each class that are kept to be replayed."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from hdfa_plugins.method.statistics.moments import by_label
from hdfa_plugins.tasks.incremental.samples import NO_SAMPLES, Feed, Samples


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
    """Rows of (N, d) features, greedily chosen so that their running mean follows the class's."""
    centred = features - features.mean(0)
    cost, total = centred.square().sum(1), torch.zeros_like(centred[0])
    chosen: list[int] = []
    for _ in range(min(count, len(features))):
        chosen.append(int((cost + 2 * centred @ total).argmin()))
        cost[chosen[-1]] = torch.inf
        total = total + centred[chosen[-1]]
    return chosen
