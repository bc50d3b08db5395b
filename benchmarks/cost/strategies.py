"""Avalanche strategies on generated data, which can be run one step at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn
from torch.utils.data import Dataset

from hdfa_plugins.experiments.incremental.comparison import without_avalanche_warnings


class Blobs(Dataset):
    """Samples that are made when asked for, so that the data set itself takes no memory."""

    def __init__(self, classes: range, per_class: int, centres: Tensor, noise: Tensor) -> None:
        self.targets = [k for k in classes for _ in range(per_class)]
        self.centres, self.noise = centres, noise

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = self.targets[index]
        return self.centres[label] + self.noise[index % len(self.noise)], label


def stream(groups: list[tuple[range, int]], *shape: int) -> Any:
    centres, noise = torch.randn(groups[-1][0].stop, *shape), 2 * torch.randn(2003, *shape)
    parts = [as_classification_dataset(Blobs(*group, centres, noise)) for group in groups]
    return benchmark_from_datasets(train=parts).train_stream


def naive(model: nn.Module, batch: int, device: str, *plugins: Any) -> Any:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    return Naive(
        model=model,
        optimizer=optimizer,
        train_mb_size=batch,
        device=device,
        plugins=plugins,
        evaluator=EvaluationPlugin(),
    )


class _Ready(Exception):
    pass


class _Pause(SupervisedPlugin):
    """Breaks off once the experience is set up, so that the strategies' steps can alternate."""

    def before_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        if strategy.clock.train_exp_counter:
            raise _Ready


def one_step(strategy: Any, experiences: Any) -> Callable[[], object]:
    """Trains on the first experience. What it returns repeats a step of the second."""
    strategy.plugins.append(_Pause())
    with without_avalanche_warnings(), suppress(_Ready):
        strategy.train(experiences)
    strategy.dataloader = [next(iter(strategy.dataloader))]
    for _ in range(8):  # In an experience's first steps, the plugin also reads the batch's labels.
        strategy.training_epoch()
    return strategy.training_epoch
