"""The samples that a strategy itself remembers."""

from typing import Any

from avalanche.benchmarks.utils import concat_datasets
from avalanche.training import Cumulative, JointTraining
from avalanche.training.plugins import AGEMPlugin, GEMPlugin
from torch import as_tensor
from torch.utils.data import ConcatDataset, TensorDataset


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
