"""The few samples of each class that are kept to be replayed."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from hdfa_plugins.tasks.incremental.samples import NO_SAMPLES, Samples


class OwnExemplars:
    """Up to `per_class` samples of each class, which keep their training transforms."""

    def __init__(self, per_class: int) -> None:
        self.per_class, self.counts, self.samples = per_class, Counter[int](), NO_SAMPLES

    def room_for(self, label: int) -> int:
        return self.per_class - self.counts[label]

    def keep(self, samples: Samples, chosen: dict[int, Sequence[int]]) -> None:
        if rows := [row for part in chosen.values() for row in part]:
            self.counts = self.counts + Counter({k: len(part) for k, part in chosen.items()})
            self.samples = Samples.join([s for s in (self.samples, samples.subset(rows)) if s])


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
