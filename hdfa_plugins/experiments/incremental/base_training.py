"""Training a base network with the plugin's virtual classes, as a user would in Avalanche."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.avalanche._virtual import VirtualClasses
from hdfa_plugins.experiments.incremental.comparison import without_avalanche_warnings
from hdfa_plugins.experiments.incremental.streams import Stream
from hdfa_plugins.experiments.pixels import Distorted, Still
from hdfa_plugins.experiments.training import Schedule, mixed_precision, resume, save_epoch


def train_with_plugin(
    network: nn.Module,
    stream: Stream,
    schedule: Schedule,
    virtual_classes: VirtualClasses,
    seed: int,
    checkpoint: Path | None = None,
) -> float:
    """Train on the base classes, less the held-out images, and return the seconds that took.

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
