"""A strategy's data sets and its buffer, with the transforms and labels that it really feeds."""

from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset, concat_datasets
from avalanche.training import Cumulative, JointTraining
from avalanche.training.plugins import AGEMPlugin, GDumbPlugin, GEMPlugin
from torch import Tensor, as_tensor
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, default_collate

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.continual.held_out import held_out_rows
from hdfa_plugins.continual.samples import Samples, same_leaves
from hdfa_plugins.core.settings import Settings

_PROBES = 4


class Withholding:
    """Keeps a few of an experience's samples from training, and lets others stand in for them.

    So the strategy takes as many steps as it would have, on classes of the same sizes.
    """

    def __init__(self, strategy: Any, settings: Settings) -> None:
        self._whole = self._trained_on = whole = strategy.adapted_dataset
        self._rows: list[int] = []
        # With one matrix to train, that is the head.
        matrices = sum(p.requires_grad and p.ndim > 1 for p in strategy.model.parameters())
        fits = matrices > 1 and strategy.train_epochs and distributed.world_size() == 1
        plain = isinstance(whole, AvalancheDataset) and 0 < len(whole) == len(_original(strategy))
        if fits and plain and settings.refit and (targets := _targets(whole)) is not None:
            with seeded(settings.seed):
                others = held_out_rows(targets, settings.probes)
            # Avalanche's subsets lose a transform that `replace_current_transform_group` gave.
            if others and _alike(whole, whole.subset(range(len(whole)))):
                self._rows = list(others)
                self._trained_on = whole.subset([others.get(k, k) for k in range(len(whole))])
                strategy.adapted_dataset = self._trained_on

    def found(self, strategy: Any) -> tuple[Any, list[int]]:
        """The adapted data in full, and its rows that are held out."""
        if strategy.adapted_dataset is self._trained_on:
            return self._whole, self._rows
        return strategy.adapted_dataset, []


def fed_samples(
    strategy: Any, adapted: Any, remembers: bool, collate: Any
) -> tuple[Samples, Tensor | None, bool]:
    """The experience's own samples, their declared targets, and whether a plugin changed them.

    A strategy that `remembers` adds old samples to the `adapted` ones, so there the new ones are
    picked out by their classes.
    """
    original = adapted if isinstance(strategy, JointTraining) else strategy.experience.dataset
    if any(isinstance(plugin, GDumbPlugin) for plugin in strategy.plugins):
        adapted = original  # GDumb trains on its buffer alone.
    elif remembers and len(adapted) != len(original):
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


def _original(strategy: Any) -> Any:
    joint = isinstance(strategy, JointTraining)
    return strategy.adapted_dataset if joint else strategy.experience.dataset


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
