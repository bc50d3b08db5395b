"""What every method of a class-incremental comparison starts from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.storage_policy import ClassBalancedBuffer
from torch import nn

from hdfa_plugins.experiments.incremental_networks import Anatomy
from hdfa_plugins.experiments.incremental_protocol import Protocol
from hdfa_plugins.experiments.training import Schedule
from hdfa_plugins.method.settings import Settings


@dataclass(frozen=True)
class Training:
    """Of one experience."""

    schedule: Schedule
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None
    stretches: bool = True  # whether a method may take more epochs, where they have few steps
    bundled_images: bool = False  # They are marked by `pixels`, and may use bfloat16.


@dataclass(frozen=True)
class Setup:
    """All replay keeps `settings.exemplars` a class."""

    network: Any
    anatomy: Callable[[], Anatomy]
    protocol: Protocol
    training: Training
    changes: dict[str, Any]  # to the settings of every form of HDFA, the seed among them
    device: torch.device
    head: str | None = None

    @property
    def settings(self) -> Settings:
        return Settings(**self.changes)

    @property
    def classes(self) -> int:
        """The columns of the logits."""
        return 1 + max(k for ids in self.protocol.arrivals() for k in ids)

    @property
    def count(self) -> int:
        """The classes that there are."""
        return sum(map(len, self.protocol.arrivals()))

    @property
    def width(self) -> int:
        return self.anatomy().features.shape[1]

    def split(self) -> Any:
        return self.anatomy().split(self.network, self.classes).to(self.device)

    def buffer(self) -> ClassBalancedBuffer:
        size = self.settings.exemplars * self.count
        return ClassBalancedBuffer(size, adaptive_size=False, total_num_classes=self.count)

    def options(self, network: nn.Module, *plugins: Any) -> dict[str, Any]:
        schedule, own = self.training.schedule, self.training.optimizer
        vectors = torch.as_tensor(self.protocol.training[0].dataset.eval()[0][0]).ndim == 1
        return {
            "optimizer": own(network.parameters()) if own else schedule.optimizer(network),
            "train_mb_size": schedule.batch_size,
            "train_epochs": schedule.epochs,
            "eval_mb_size": 2000 if vectors else max(250, schedule.batch_size),
            "evaluator": EvaluationPlugin(),
            "device": self.device,
            "plugins": [*([] if own else [_Rate(schedule)]), *plugins],
        }


class _Rate(SupervisedPlugin):
    """Runs the schedule afresh in each experience."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self.schedule = schedule

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        schedule = replace(self.schedule, epochs=strategy.train_epochs)
        done = strategy.clock.train_exp_iterations / len(strategy.dataloader)
        strategy.optimizer.param_groups[0]["lr"] = schedule.rate(min(done, schedule.epochs))
