"""Exemplars: the strategy's own buffer where it has one, and otherwise the plugin's."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from avalanche.benchmarks.utils import concat_datasets
from avalanche.training import Cumulative, JointTraining
from avalanche.training.plugins import AGEMPlugin, GEMPlugin
from torch import as_tensor
from torch.utils.data import ConcatDataset, TensorDataset

from hdfa_plugins.avalanche._samples import NO_SAMPLES, Samples


def shared_buffer(strategy: Any) -> Any | None:
    """What the strategy remembers, as a data set; None if it is not one that remembers."""
    for owner in (strategy, *strategy.plugins):
        if hasattr(owner, "storage_policy"):
            return owner.storage_policy.buffer
        if isinstance(owner, AGEMPlugin):
            return concat_datasets(owner.buffers)
        if isinstance(owner, GEMPlugin):
            return _of_tensors(owner.memory_x.values(), owner.memory_y.values())
        if hasattr(owner, "x_memory"):  # ICaRL's plugin
            return _of_tensors(owner.x_memory, owner.y_memory)
        if isinstance(owner, Cumulative):
            return owner.dataset or ()
        if isinstance(owner, JointTraining):
            return ()
    return None


def _of_tensors(inputs: Any, labels: Any) -> Any:
    """With task labels, and on the CPU, where a loader's workers can read them."""
    pairs = [(x.cpu(), as_tensor(y).cpu()) for x, y in zip(inputs, labels, strict=True)]
    return ConcatDataset([TensorDataset(x, y, 0 * y) for x, y in pairs]) if pairs else ()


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
