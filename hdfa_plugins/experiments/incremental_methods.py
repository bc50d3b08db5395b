"""Each method of `hdfa cil`, as a real Avalanche strategy."""

from dataclasses import dataclass
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import NCMClassifier, TrainEvalModel
from avalanche.training import ER_ACE, ICaRL, Naive
from avalanche.training.plugins import (
    CurrentDataFeCAMUpdate,
    CurrentDataNCMUpdate,
    EvaluationPlugin,
    ReplayPlugin,
)
from avalanche.training.storage_policy import ClassBalancedBuffer
from torch import Tensor, nn

from hdfa_plugins._support.limits import require_memory
from hdfa_plugins._support.table import Table
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.experiments.backbones import Multiscale
from hdfa_plugins.experiments.incremental_baselines import (
    CalibratedMeans,
    GaussianClassifier,
    RandomRidge,
    RowwiseFeCAM,
    Update,
)
from hdfa_plugins.experiments.training import Schedule, augment
from hdfa_plugins.experiments.variants import VARIANTS, Variant
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.tasks.incremental.stored import pack


@dataclass(frozen=True)
class Setup:
    """What every method starts from. All replay keeps `settings.exemplars` a class."""

    network: Any  # It has a `backbone` and a `head`.
    schedule: Schedule
    changes: dict[str, Any]  # to the settings of every form of HDFA, the seed among them
    device: torch.device
    images: bool
    non_negative: bool  # whether the backbone's features are

    @property
    def settings(self) -> Settings:
        return Settings(**self.changes)

    @property
    def classes(self) -> int:
        return self.network.head.out_features

    @property
    def width(self) -> int:
        return self.network.head.in_features

    def buffer(self) -> ClassBalancedBuffer:
        size = self.settings.exemplars * self.classes
        return ClassBalancedBuffer(size, adaptive_size=False, total_num_classes=self.classes)

    def options(self, *plugins: Any) -> dict[str, Any]:
        return {
            "optimizer": self.schedule.optimizer(self.network),
            "train_mb_size": self.schedule.batch_size,
            "train_epochs": self.schedule.epochs,
            "eval_mb_size": 250 if self.images else 2000,
            "evaluator": EvaluationPlugin(),
            "device": self.device,
            "plugins": [_Rate(self.schedule), *plugins],
        }


class Method:
    """Plain fine-tuning, and what the other methods depart from."""

    trains = True  # whether it learns weights after the base classes
    replays = False
    allows_autocast = True

    def check(self, setup: Setup) -> None:
        """Refuse a run that cannot work, before any method has started."""

    def strategy(self, setup: Setup) -> Any:
        return Naive(model=setup.network, **setup.options())

    def bytes_per_class(self, setup: Setup, strategy: Any) -> int:
        """What a class costs to remember, exemplars aside."""
        return 4 * (setup.width + 1)


class Replay(Method):
    replays = True

    def strategy(self, setup: Setup) -> Any:
        buffer = setup.buffer()
        plugin = ReplayPlugin(buffer.max_size, storage_policy=buffer)
        return Naive(model=setup.network, **setup.options(plugin))


class ErAce(Replay):
    def strategy(self, setup: Setup) -> Any:
        buffer = setup.buffer()
        batch = min(setup.schedule.batch_size, max(1, buffer.max_size // 2))
        strategy = ER_ACE(
            model=setup.network, mem_size=buffer.max_size, batch_size_mem=batch, **setup.options()
        )
        strategy.storage_policy = buffer
        return strategy


class Icarl(Replay):
    allows_autocast = False  # Its binary cross-entropy refuses it.

    def strategy(self, setup: Setup) -> Any:
        strategy = ICaRL(
            feature_extractor=setup.network.backbone,
            classifier=setup.network.head,
            memory_size=setup.settings.exemplars,
            buffer_transform=_augment_again if setup.images else None,
            fixed_memory=False,
            **setup.options(),
        )
        # Given no means, iCaRL puts every class yet to come at the origin, where it takes any
        # sample whose cosine to its own class is below a half. These are far from all samples.
        icarl = next(p for p in strategy.plugins if hasattr(p, "class_means"))
        icarl.class_means = dict(enumerate(torch.full_like(setup.network.head.weight, 10)))
        return strategy

    def bytes_per_class(self, setup: Setup, strategy: Any) -> int:
        return 4 * (2 * setup.width + 1)


@dataclass
class Hdfa(Replay):
    variant: Variant

    def strategy(self, setup: Setup) -> Any:
        settings = self.variant.settings("incremental", setup.settings.seed, setup.changes)
        if self.variant.of_paper:
            setup.network.head = HyperbolicClassifier(setup.width).to(setup.device)
        return Naive(model=setup.network, **setup.options(HDFAPlugin(settings)))

    def bytes_per_class(self, setup: Setup, strategy: Any) -> int:
        state = next(p for p in strategy.plugins if isinstance(p, HDFAPlugin))._state
        assert state is not None
        held = [
            *pack(state.known.model).values(),
            *(state.first.state_dict().values() if state.first else ()),
        ]
        return sum(t.nbytes for t in held) // len(state.known.model.statistics)


class Ncm(Method):
    """The nearest class mean of the frozen base network's features."""

    trains = False

    def parts(self, setup: Setup) -> tuple[nn.Module, Any]:
        """The classifier, and the plugin that updates it."""
        return NCMClassifier(), CurrentDataNCMUpdate()

    def strategy(self, setup: Setup) -> Any:
        classifier, update = self.parts(setup)
        model = TrainEvalModel(setup.network.backbone, setup.network.head, classifier)
        return Naive(model=model, **setup.options(update) | {"eval_mb_size": 2000})

    def bytes_per_class(self, setup: Setup, strategy: Any) -> int:
        return 4 * setup.width


class Gaussian(Ncm):
    def check(self, setup: Setup) -> None:
        # FeCAM holds each covariance twice, and a third time while it adds classes.
        require_memory(
            12 * setup.classes * setup.width**2,
            "A full covariance for each class",
            "Leave fecam and gaussian out of --methods.",
        )

    def parts(self, setup: Setup) -> tuple[nn.Module, Any]:
        return GaussianClassifier(setup.classes), Update()

    def bytes_per_class(self, setup: Setup, strategy: Any) -> int:
        return 4 * setup.width * (setup.width + 1)


class Fecam(Gaussian):
    def parts(self, setup: Setup) -> tuple[nn.Module, Any]:
        centred = isinstance(setup.network.backbone, Multiscale)
        return RowwiseFeCAM(setup.non_negative and not centred, centred), CurrentDataFeCAMUpdate()


@dataclass
class Ridge(Ncm):
    ridge: float | None
    balance: float

    def parts(self, setup: Setup) -> tuple[nn.Module, Any]:
        return RandomRidge(setup.width, setup.classes, self.ridge, self.balance), Update()

    def bytes_per_class(self, setup: Setup, strategy: Any) -> int:
        return sum(t.nbytes for t in strategy.model.eval_classifier.buffers()) // setup.classes


@dataclass
class Teen(Ncm):
    own: float
    sharpness: float

    def parts(self, setup: Setup) -> tuple[nn.Module, Any]:
        return CalibratedMeans(setup.width, setup.classes, self.own, self.sharpness), Update()


METHODS = Table[Method](
    "method",
    {
        **{name: Hdfa(variant) for name, variant in VARIANTS.items()},
        "naive": Method(),
        "replay": Replay(),
        "er-ace": ErAce(),
        "icarl": Icarl(),
        "ncm": Ncm(),
        "fecam": Fecam(),
        "gaussian": Gaussian(),
        # benchmarks/results/baseline_settings.md has how these were chosen.
        "ranpac": Ridge(ridge=None, balance=1.0),
        "acil": Ridge(ridge=0.1, balance=1.0),
        "teen": Teen(own=0.7, sharpness=16.0),
    },
)


def _augment_again(image: Tensor) -> Tensor:
    """iCaRL stores exemplars as floats."""
    return augment(image * 64 + 120)


class _Rate(SupervisedPlugin):
    """Runs the schedule afresh in each experience."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self.schedule = schedule

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        done = strategy.clock.train_exp_iterations / len(strategy.dataloader)
        strategy.optimizer.param_groups[0]["lr"] = self.schedule.rate(
            min(done, self.schedule.epochs)
        )
