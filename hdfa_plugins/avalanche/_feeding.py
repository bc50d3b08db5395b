"""Running any batch through any network the way that the strategy runs its own."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support import distributed
from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import check_finite, evaluating, seeded
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins.avalanche._copying import copied
from hdfa_plugins.continual.backbone import Features, features_of
from hdfa_plugins.continual.samples import Samples, read_all, same_leaves, spread_over
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.layers.harm import do_harm
from hdfa_plugins.layers.reading import Layer
from hdfa_plugins.layers.search import TRIAL_SAMPLES, Wanted, find_layers

_JUDGED_CLASSES = 20  # and samples of each, by which they are checked for harm
_BORROWED = ("mbatch", "mb_output", "model", "device")
_EVAL_CALLBACKS = ("before_eval_iteration", "before_eval_forward")
_TRAINING_CALLBACKS = ("before_training_iteration", "before_forward")


class Feeder:
    """Lends batches to the strategy, whose `mb_x`, `mb_y` and `forward` a user may have changed."""

    copied = staticmethod(copied)

    def __init__(self, strategy: Any, device: torch.device, workers: int = 0) -> None:
        self.strategy, self.device, self.workers = strategy, device, workers
        self.batch_size = max(strategy.train_mb_size, strategy.eval_mb_size, 32)
        self.heads: tuple[str, ...] = ()
        self.layers: tuple[Layer, ...] = ()
        self.editors: list[Any] = []  # other plugins, which change each batch

    def of(self, strategy: Any) -> "Feeder":
        """The same for another strategy, which may evaluate what this one trained."""
        other = copy.copy(self)
        other.strategy = strategy
        return other

    @contextmanager
    def holding(self, batch: Any, network: nn.Module | None = None) -> Iterator[Any]:
        """The strategy, with a `batch` that is `ready`, and with `network` for its model."""
        strategy = self.strategy
        saved = {name: getattr(strategy, name) for name in _BORROWED}
        strategy.mbatch, strategy.device = batch, self.device
        strategy.model = strategy.model if network is None else network
        try:
            yield strategy
        finally:
            for name, value in saved.items():
                setattr(strategy, name, value)

    def ready(self, collated: Any, editors: Sequence[Any] | None = None) -> Any:
        """A collated batch as it would reach the forward pass."""
        with self.holding(collated) as strategy:
            strategy._unpack_minibatch()  # Avalanche has no public name for this step.
            for name in _EVAL_CALLBACKS:
                for editor in self.editors if editors is None else editors:
                    getattr(editor, name)(strategy)
            return strategy.mbatch

    def labels(self, batch: Any) -> Tensor:
        with self.holding(batch) as strategy:
            labels = torch.as_tensor(strategy.mb_y)
        if labels.ndim != 1 or (labels.is_floating_point() and (labels != labels.long()).any()):
            raise ValueError(
                "HDFAPlugin needs one whole-number class id for each sample, but a batch's labels "
                f"are {labels.dtype} of shape {tuple(labels.shape)}. Give class ids."
            )
        return labels.long().to(self.device)

    def features(self, network: nn.Module, batch: Any) -> Features:
        """In the network's present mode, with gradients if they are on."""
        with self.holding(batch, network) as strategy:
            return features_of(network, self.heads, strategy.forward, self.layers)

    def choose_layers(self, network: nn.Module, data: Samples, wanted: Wanted) -> None:
        """Read the `wanted` layers from now on. "auto" takes none where they would do harm."""
        self.layers, batch = (), self.ready(data.batch(spread_over(len(data), TRIAL_SAMPLES)))

        def run() -> Tensor:
            with evaluating(network), seeded(0, self.device):
                return flat(self.features(network, batch).last)

        self.layers = layers = find_layers(network, run, wanted)
        if layers and wanted == "auto":
            features, labels = read_all(self, [network], data, _of_some_classes(data))
            widths = tuple(layer.width for layer in layers)
            with full_precision(self.device):
                layers = () if do_harm(features, labels, widths) else layers
        self.layers = distributed.gather(layers)[0]

    def read(
        self, networks: Sequence[nn.Module], samples: Samples, rows: Sequence[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in map(self.ready, samples.batches(rows, self.batch_size, self.workers)):
            found = []
            for network in networks:
                with evaluating(network):
                    found.append(flat(self.features(network, batch).joined))
            features, remedy = torch.cat(found, 1), "Check the inputs, or lower the learning rate."
            check_finite(features, "The features that enter the head", remedy)
            yield features, self.labels(batch)

    def labelled(self, samples: Samples, targets: Tensor | None) -> Samples:
        """With the labels that training sees, which a transform may have changed."""

        def read(rows: Sequence[int]) -> Tensor:
            batches = samples.batches(rows, self.batch_size, 0)
            return torch.cat([self.labels(self.ready(batch)).cpu() for batch in batches])

        if targets is not None:
            ends = [int(rows[k]) for rows in by_label(targets).values() for k in (0, -1)]
            if torch.equal(read(ends), targets[ends]):
                return replace(samples, labels=targets)
        return replace(samples, labels=read(range(len(samples))))

    def find_editors(self, samples: Samples, ours: object) -> None:
        """Try the user's plugins that act on each batch, as copies, and note those that edit it."""
        strategy, self.editors = self.strategy, []
        for plugin in strategy.plugins:
            if plugin is not ours and all(
                any(_is_users(plugin, name) for name in names)
                for names in (_TRAINING_CALLBACKS, _EVAL_CALLBACKS)
            ):
                double = copy.copy(plugin)
                for name, value in vars(plugin).items():
                    if isinstance(value, list | dict | set):
                        setattr(double, name, copy.copy(value))
                batch = samples.batch([0, len(samples) - 1])
                before, after = (self.ready(copy.deepcopy(batch), e) for e in ([], [double]))
                self.editors += [] if same_leaves(before, after) else [plugin]

    def is_sliceable(self, samples: Samples) -> bool:
        """Whether a batch is only tensors that each have a row for each sample."""
        return all(
            isinstance(leaf, Tensor) and leaf.shape[:1] == (size,)
            for size in (2, 3)
            for leaf in leaves(self.ready(samples.batch([0] * size))).values()
        )


def _of_some_classes(data: Samples) -> list[int]:
    assert data.labels is not None
    groups = list(by_label(data.labels).values())[:_JUDGED_CLASSES]
    return [int(rows[k]) for rows in groups for k in spread_over(len(rows), _JUDGED_CLASSES)]


def joined(first: Any, second: Any) -> Any | None:
    """Two batches as one; None unless they are tensors of like shapes, as padded ones are not."""
    a, b = leaves(first), leaves(second)
    if not all(isinstance(leaf, Tensor) for leaf in (*a.values(), *b.values())):
        return None
    if a.keys() != b.keys() or any(a[key].shape[1:] != b[key].shape[1:] for key in a):
        return None
    return with_leaves(first, {key: torch.cat([a[key], b[key]]) for key in a})


def flat(features: Tensor) -> Tensor:
    if features.ndim != 2:
        raise ValueError(
            f"The head's input has shape {tuple(features.shape)}, not (samples, dimensions). "
            "Flatten or pool before the head, or name another layer with head=."
        )
    return features


def _is_users(plugin: object, callback: str) -> bool:
    home = getattr(getattr(plugin, callback, None), "__module__", None) or "avalanche."
    return not home.startswith("avalanche.")
