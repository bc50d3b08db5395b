"""Training a network on the base classes: plainly, or with the plugin's virtual classes."""

import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn

from hdfa_plugins._support.atomic import one_writer
from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.avalanche._virtual import VirtualClasses
from hdfa_plugins.experiments.fingerprints import code_digest
from hdfa_plugins.experiments.incremental.comparison import without_avalanche_warnings
from hdfa_plugins.experiments.incremental.streams import Stream
from hdfa_plugins.experiments.pixels import Distorted, Still
from hdfa_plugins.experiments.training import (
    Schedule,
    mixed_precision,
    network_name,
    resume,
    save_epoch,
    train,
)


def train_base(
    network: nn.Module,
    stream: Stream,
    schedule: Schedule,
    virtual_classes: VirtualClasses,
    seed: int,
    cache: Path | None,
) -> float:
    """Train in place, and return the seconds that took. A network under `cache` is reused.

    The network never sees the held-out tenth, so that it serves validation and test alike.
    """
    rows, device = stream.base & ~stream.held_out, next(network.parameters()).device
    pixels, labels = stream.inputs[rows], stream.labels[rows]
    how = [*network.state_dict().values(), schedule, seed]
    if virtual_classes:  # All of the plugin's code then has a part in the network.
        how += virtual_classes, code_digest()
    name = network_name(__file__, device, pixels, labels, *how)
    checkpoint = cache and cache / f"base-{name}.safetensors"

    def loss(images: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(network(images)[:, : stream.sizes[0]], targets)

    # A process that needs the same network waits for this one, and then finds it trained.
    with one_writer(checkpoint) if checkpoint else nullcontext():
        if virtual_classes:
            return _train_with_plugin(network, stream, schedule, virtual_classes, seed, checkpoint)
        return train(network, loss, pixels, labels, schedule, seed, checkpoint)


def _train_with_plugin(
    network: nn.Module,
    stream: Stream,
    schedule: Schedule,
    virtual_classes: VirtualClasses,
    seed: int,
    checkpoint: Path | None,
) -> float:
    """As a user would in Avalanche, and on distorted images.

    A run goes on from its `checkpoint`. The plugin's own weights then start afresh, so the result
    is like an unbroken run's, but not the same.
    """
    device, optimizer = next(network.parameters()).device, schedule.optimizer(network)
    done, seconds = resume(checkpoint, network, optimizer)
    if done == schedule.epochs:
        return seconds
    base = replace(stream, inputs=stream.inputs.to(device), train=stream.train & ~stream.held_out)
    epochs = _Epochs(schedule, done, seconds, checkpoint)
    # Each method will summarise the classes for itself, so this plugin keeps next to nothing.
    kept: Any = {"layers": [], "exemplars": 0, "probes": 0, "keep_first": False}
    plugin = HDFAPlugin(virtual_classes=virtual_classes, seed=seed, **kept)
    with without_avalanche_warnings(), seeded(seed + done, device), mixed_precision(device):
        Naive(
            model=network,
            optimizer=optimizer,
            train_mb_size=schedule.batch_size,
            train_epochs=schedule.epochs - done,
            device=device,
            plugins=[epochs, plugin],
            evaluator=EvaluationPlugin(),
        ).train(base.first(1).benchmark(Distorted.mark, Still.mark).train_stream, pin_memory=False)
    optimizer.zero_grad()
    return epochs.seconds


class _Epochs(SupervisedPlugin):
    """Follows the schedule from the epochs that are `done`, and saves after each."""

    def __init__(
        self, schedule: Schedule, done: int, seconds: float, checkpoint: Path | None
    ) -> None:
        super().__init__()
        self.schedule, self.done, self.seconds = schedule, done, seconds
        self.checkpoint, self._start = checkpoint, time.perf_counter() - seconds
        self._bar = iter(progress(range(done, schedule.epochs), "Training the network"))

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        next(self._bar)

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        done = self.done + strategy.clock.train_epoch_iterations / len(strategy.dataloader)
        strategy.optimizer.param_groups[0]["lr"] = self.schedule.rate(done)

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        self.done, self.seconds = self.done + 1, time.perf_counter() - self._start
        save_epoch(self.checkpoint, strategy.model, strategy.optimizer, self.done, self.seconds)

    def after_training(self, strategy: Any, **kwargs: Any) -> None:
        next(self._bar, None)
