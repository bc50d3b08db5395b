"""What every method of a class-incremental comparison starts from."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.utils import avalanche_model_adaptation
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.storage_policy import ClassBalancedBuffer
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.structures import Keys, leaves
from hdfa_plugins.avalanche._attachment import locate_head
from hdfa_plugins.avalanche._feeding import Feeder
from hdfa_plugins.avalanche._virtual import VirtualClasses
from hdfa_plugins.continual.backbone import (
    backbone_parameters,
    features_can_move,
    features_of,
    head_of,
)
from hdfa_plugins.continual.pretrained import classifies_well
from hdfa_plugins.continual.samples import Samples, read_all, spread_over
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.experiments.incremental.protocol import Protocol
from hdfa_plugins.experiments.training import Schedule
from hdfa_plugins.layers.reading import Layer
from hdfa_plugins.layers.search import Wanted

_EXAMPLES = 256


class Anatomy(NamedTuple):
    """What running a model on some of the first data shows."""

    heads: tuple[str, ...]
    logits: Keys  # where they are in the model's output
    layers: tuple[Layer, ...]  # that the plugin would read
    features: Tensor  # of some samples, with those layers
    untrained: bool  # whether its backbone has yet to learn anything, and can
    partly_frozen: bool  # whether some of its backbone trains and some does not, as with adapters

    @classmethod
    def of(
        cls,
        model: nn.Module,
        experience: Any,
        head: str | None,
        layers: Wanted,
        device: torch.device,
    ) -> "Anatomy":
        with seeded(0, device):
            model, data = copy.deepcopy(model), Samples.of(experience.dataset)
            avalanche_model_adaptation(model, experience)
            optimizer = torch.optim.SGD(model.to(device).parameters())
            options: Any = {"criterion": _reads_all, "evaluator": EvaluationPlugin()}
            feed = Feeder(Naive(model=model, optimizer=optimizer, **options), device)
            logits = locate_head(feed, model, data, head)
            data = feed.labelled(data, torch.tensor(list(map(int, experience.dataset.targets))))
            learns = features_can_move(model, feed.heads)
            feed.choose_layers(model, data, layers)
            untrained = learns and not classifies_well(feed, model, feed.heads, data)
            features, _ = read_all(feed, [model], data, spread_over(len(data), _EXAMPLES))
        trains = {p.requires_grad for p in backbone_parameters(model, feed.heads)}
        return cls(feed.heads, logits, feed.layers, features, untrained, len(trains) == 2)

    @property
    def width(self) -> int:
        """Of the head's input."""
        return self.features.shape[1] - sum(layer.width for layer in self.layers)

    def with_bare_logits(self, model: nn.Module) -> nn.Module:
        """Avalanche's strategies take no tuple or dict, such as Hugging Face's models return."""
        if self.logits:
            model.register_forward_hook(partial(_entry, self.logits))
        return model

    def split(self, model: nn.Module, classes: int) -> Any:
        """`backbone`, then `head`, which is the model's own if that is linear and wide enough."""
        head, shape = head_of(model, self.heads[0]), (classes, self.width)
        if isinstance(head, Tensor):
            head.requires_grad_(False)
        elif not self.heads[0]:
            model = nn.Identity()
        elif not isinstance(head, nn.Conv2d):
            model.set_submodule(self.heads[0], nn.Identity())
        if not (type(head) is nn.Linear and head.weight.shape == shape):
            head = nn.Linear(*shape[::-1]).to(self.features.device)
        return nn.Sequential(OrderedDict(backbone=ToTheHead(model, self.heads), head=head))


def _reads_all(output: Any, labels: Tensor) -> Tensor:
    """A stand-in for a loss, under which any matrix of the output may be the logits."""
    return torch.stack([x.sum() for x in leaves(output).values() if isinstance(x, Tensor)]).sum()


def _entry(path: Keys, model: nn.Module, inputs: Any, output: Any) -> Tensor:
    return leaves(output)[path]


class ToTheHead(nn.Module):
    """Runs a model as far as its head, and gives that one's input, with any `layers`."""

    def __init__(
        self, model: nn.Module, heads: tuple[str, ...], layers: tuple[Layer, ...] = ()
    ) -> None:
        super().__init__()
        self.model, self.heads, self.layers = model, heads, layers

    def forward(self, x: Tensor) -> Tensor:
        return features_of(self.model, self.heads, partial(self.model, x), self.layers).joined


@dataclass(frozen=True)
class Training:
    """Of one experience."""

    schedule: Schedule
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None
    stretches: bool = True  # whether a method may take more epochs, where they have few steps
    bundled_images: bool = False  # They are marked by `pixels`, and may use bfloat16.
    virtual_classes: VirtualClasses = None  # of the plugin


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
    layers: Wanted = "auto"  # of the plugin, and of the baselines that freeze the network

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
        return self.anatomy().width

    @property
    def joined_width(self) -> int:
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
