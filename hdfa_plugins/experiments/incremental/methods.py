"""Each method of a class-incremental comparison, as a real Avalanche strategy.

A method on the frozen network first trains it on the first experience, unless it already classifies
that well. Baselines suit themselves to the shots: `gaussian` and `fecam` shrink their covariances
more for small classes, and one that trains takes at least 100 steps an experience.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from avalanche.models import TrainEvalModel
from avalanche.training import ER_ACE, ICaRL, Naive
from avalanche.training.plugins import ReplayPlugin
from torch import Tensor, nn

from hdfa_plugins._support.messages import Table, require_memory
from hdfa_plugins._support.modules import refuse_batch_statistics
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.avalanche._samples import shared_buffer
from hdfa_plugins.classifier.files import pack
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.experiments.incremental.baselines import (
    CalibratedMeans,
    GaussianClassifier,
    NearestMean,
    RandomRidge,
    RowwiseFeCAM,
    Update,
    own_weight,
    shrinkage,
)
from hdfa_plugins.experiments.incremental.protocol import Protocol
from hdfa_plugins.experiments.incremental.setup import Setup
from hdfa_plugins.experiments.incremental.slca import SlowLearner
from hdfa_plugins.experiments.pixels import Mirrored
from hdfa_plugins.experiments.variants import VARIANTS, Variant

# With few shots, a few epochs are a handful of steps, in which a head learns no new class.
LEAST_STEPS = 100


class Method:
    """Plain fine-tuning, and what the other methods depart from."""

    allows_autocast = True
    gives_probabilities = True

    @property
    def needs_head(self) -> bool:
        """Whether it goes on training the base network's linear head."""
        return True

    def check(self, setup: Setup) -> None:
        """Refuse a run that cannot work, before any method has started."""
        setup.anatomy()

    def protocol(self, setup: Setup) -> Protocol:
        return setup.protocol.as_classic()

    def network(self, setup: Setup) -> nn.Module:
        """A copy of the starting network, which returns its logits as a bare tensor."""
        return setup.anatomy().with_bare_logits(copy.deepcopy(setup.network))

    def strategy(self, setup: Setup) -> Any:
        return Naive(model=setup.network, **setup.options(setup.network))

    def epochs(self, setup: Setup, strategy: Any, index: int) -> int:
        """For the experience at `index`."""
        schedule, samples = setup.training.schedule, len(setup.protocol.training[index].dataset)
        if not (index and setup.training.stretches and schedule.epochs):
            return schedule.epochs
        return max(schedule.epochs, LEAST_STEPS // math.ceil(samples / schedule.batch_size))

    def bytes_per_class(self, setup: Setup, strategy: Any, sample: int) -> int:
        """What a class costs to remember, where one input takes `sample` bytes."""
        return 4 * (setup.width + 1) + _remembered(strategy, sample) // setup.count


@dataclass
class Own(Method):
    """A user's strategy. It keeps its own epochs, and only its buffer and HDFA count as memory."""

    make: Callable[[nn.Module], Any]

    def check(self, setup: Setup) -> None:
        pass

    def protocol(self, setup: Setup) -> Protocol:
        return setup.protocol

    def network(self, setup: Setup) -> nn.Module:
        return copy.deepcopy(setup.network)

    def strategy(self, setup: Setup) -> Any:
        strategy = self.make(setup.network)
        if not all(
            hasattr(strategy, name) for name in ("train", "eval", "plugins", "train_epochs")
        ):
            raise ValueError(
                f"Your method must return an Avalanche strategy, not {type(strategy).__name__}."
            )
        self._epochs = strategy.train_epochs
        return strategy

    def epochs(self, setup: Setup, strategy: Any, index: int) -> int:
        return self._epochs

    def bytes_per_class(self, setup: Setup, strategy: Any, sample: int) -> int:
        return _remembered(strategy, sample) // setup.count


class Replay(Method):
    def strategy(self, setup: Setup) -> Any:
        buffer = setup.buffer()
        plugin = ReplayPlugin(buffer.max_size, storage_policy=buffer)
        return Naive(model=setup.network, **setup.options(setup.network, plugin))


class ErAce(Method):
    def strategy(self, setup: Setup) -> Any:
        buffer, options = setup.buffer(), setup.options(setup.network)
        batch = min(options["train_mb_size"], max(1, buffer.max_size // 2))
        strategy = ER_ACE(
            model=setup.network, mem_size=buffer.max_size, batch_size_mem=batch, **options
        )
        strategy.storage_policy = buffer
        return strategy


class Icarl(Method):
    allows_autocast = False  # Its binary cross-entropy refuses it.
    gives_probabilities = False

    def check(self, setup: Setup) -> None:
        super().check(setup)
        if not hasattr(getattr(setup.protocol.training[0], "benchmark", None), "n_classes_per_exp"):
            raise ValueError(
                "Avalanche's iCaRL needs a benchmark from nc_benchmark. Leave icarl out."
            )

    def strategy(self, setup: Setup) -> Any:
        network = setup.split()
        strategy = ICaRL(
            feature_extractor=network.backbone,
            classifier=network.head,
            memory_size=setup.settings.exemplars,
            buffer_transform=_AsPixels(setup.device) if setup.training.bundled_images else None,
            fixed_memory=False,
            **setup.options(network),
        )
        # Given no means, iCaRL puts every class yet to come at the origin, where it takes any
        # sample whose cosine to its own class is below a half. These are far from all samples.
        icarl = next(p for p in strategy.plugins if hasattr(p, "class_means"))
        icarl.class_means = dict(enumerate(torch.full_like(network.head.weight, 10)))
        return strategy

    def bytes_per_class(self, setup: Setup, strategy: Any, sample: int) -> int:
        return super().bytes_per_class(setup, strategy, sample) + 4 * setup.width


@dataclass
class Hdfa(Method):
    variant: Variant

    @property
    def needs_head(self) -> bool:
        return not self.variant.of_paper

    def check(self, setup: Setup) -> None:
        refuse_batch_statistics(setup.network)
        super().check(setup)

    def strategy(self, setup: Setup) -> Any:
        settings = self.variant.settings("incremental", setup.settings.seed, setup.changes)
        network, head, layers = setup.network, setup.head, setup.layers
        if self.variant.of_paper:
            network, head, layers = setup.split(), "head", ()
            network.head = HyperbolicClassifier(setup.width).to(setup.device)
        virtual = setup.training.virtual_classes
        plugin = HDFAPlugin(settings, head=head, layers=layers, virtual_classes=virtual)
        return Naive(model=network, **setup.options(network, plugin))

    def epochs(self, setup: Setup, strategy: Any, index: int) -> int:
        """Weights that are refitted afterwards need no more steps."""
        if self.variant.of_paper:
            return super().epochs(setup, strategy, index)
        return setup.training.schedule.epochs

    def bytes_per_class(self, setup: Setup, strategy: Any, sample: int) -> int:
        return _remembered(strategy, sample) // setup.count


class Ncm(Method):
    """The nearest class mean of a frozen network, which learns the base classes if it is new.

    It and its subclasses read the same layers as the plugin.
    """

    allows_autocast = False  # Its statistics are gathered inside `train`.
    gives_probabilities = False
    needs_head = False

    def check(self, setup: Setup) -> None:
        refuse_batch_statistics(setup.network)
        super().check(setup)

    def classifier(self, setup: Setup) -> nn.Module:
        """It has `learn(features, labels)`, which gets each experience's data."""
        return NearestMean()

    def strategy(self, setup: Setup) -> Any:
        classifier, network = self.classifier(setup), setup.split()
        network.backbone.layers = setup.anatomy().layers
        head = nn.Sequential(_FirstColumns(setup.width), network.head)
        model = TrainEvalModel(network.backbone, head, classifier)
        return Naive(model=model, **setup.options(network, Update()) | {"eval_mb_size": 2000})

    def epochs(self, setup: Setup, strategy: Any, index: int) -> int:
        return setup.training.schedule.epochs * (not index and setup.anatomy().untrained)

    def bytes_per_class(self, setup: Setup, strategy: Any, sample: int) -> int:
        return 4 * setup.joined_width


class Gaussian(Ncm):
    gives_probabilities = True

    def check(self, setup: Setup) -> None:
        super().check(setup)
        # FeCAM holds each covariance three times, and a fourth while it adds classes.
        require_memory(
            16 * setup.count * setup.joined_width**2,
            "A full covariance for each class",
            "Leave fecam and gaussian out of the methods.",
        )

    def classifier(self, setup: Setup) -> nn.Module:
        return GaussianClassifier(setup.classes, own_weight(setup.protocol.shots()))

    def bytes_per_class(self, setup: Setup, strategy: Any, sample: int) -> int:
        return 4 * setup.joined_width * (setup.joined_width + 1)


class Fecam(Gaussian):
    gives_probabilities = False

    def classifier(self, setup: Setup) -> nn.Module:
        x, shrink = setup.anatomy().features, shrinkage(setup.protocol.shots())
        centred = bool(x.mean(1).abs().max() < 1e-2 * x.std())
        return RowwiseFeCAM(bool(x.min() >= 0), centred, shrink)


@dataclass
class Ridge(Ncm):
    ridge: float | None
    balance: float

    def classifier(self, setup: Setup) -> nn.Module:
        return RandomRidge(setup.joined_width, setup.classes, self.ridge, self.balance)

    def bytes_per_class(self, setup: Setup, strategy: Any, sample: int) -> int:
        return sum(t.nbytes for t in strategy.model.eval_classifier.buffers()) // setup.count


class Ranpac(Ridge):
    """It also tunes a pretrained network on the first experience, if only part of that trains."""

    def epochs(self, setup: Setup, strategy: Any, index: int) -> int:
        anatomy = setup.anatomy()
        adapts = anatomy.untrained or anatomy.partly_frozen
        return setup.training.schedule.epochs * (not index and adapts)


@dataclass
class Slca(Method):
    slowness: float  # of the backbone
    slowness_in_part: float  # of one that trains only in part, as with LoRA

    gives_probabilities = False

    def check(self, setup: Setup) -> None:
        super().check(setup)
        needed = 12 * setup.count * setup.width**2
        require_memory(needed, "A full covariance for each class", "Leave slca out of the methods.")

    def strategy(self, setup: Setup) -> Any:
        network, anatomy = setup.split(), setup.anatomy()
        slowness = self.slowness_in_part if anatomy.partly_frozen else self.slowness
        options = setup.options(network.head, SlowLearner(slowness, int(anatomy.untrained)))
        options["optimizer"].add_param_group({"params": list(network.backbone.parameters())})
        return Naive(model=network, **options)

    def bytes_per_class(self, setup: Setup, strategy: Any, sample: int) -> int:
        return 4 * (setup.width + 1) ** 2


@dataclass
class Teen(Ncm):
    own: float
    sharpness: float

    def classifier(self, setup: Setup) -> nn.Module:
        return CalibratedMeans(setup.joined_width, setup.classes, self.own, self.sharpness)


METHODS = Table[Method](
    "method",
    {
        **{name: Hdfa(variant) for name, variant in VARIANTS.items()},
        "naive": Method(),
        "replay": Replay(),
        "er-ace": ErAce(),
        "icarl": Icarl(),
        "slca": Slca(slowness=0.01, slowness_in_part=0.1),
        "ncm": Ncm(),
        "fecam": Fecam(),
        "gaussian": Gaussian(),
        # benchmarks/results/recipes.md has how these were chosen.
        "ranpac": Ranpac(ridge=None, balance=1.0),
        "acil": Ridge(ridge=0.1, balance=1.0),
        "teen": Teen(own=0.7, sharpness=16.0),
    },
)


class _FirstColumns(nn.Module):
    """The head's own input, among multi-layer features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, features: Tensor) -> Tensor:
        return features[:, : self.width]


@dataclass
class _AsPixels:
    """iCaRL stores exemplars as floats, on the CPU."""

    device: torch.device

    def __call__(self, image: Tensor) -> Tensor:
        return Mirrored.mark((image * 64 + 120).round().byte().to(self.device))


def _remembered(strategy: Any, sample: int) -> int:
    """The bytes of a strategy's buffer, and of all that an HDFAPlugin in it keeps."""
    total = sample * len(shared_buffer(strategy) or ())
    for state in (p._state for p in strategy.plugins if isinstance(p, HDFAPlugin) and p._state):
        held = [t for model in state.known.models for t in pack(model).values()]
        held += state.anchor.network.state_dict().values() if state.anchor else ()
        total += sum(t.nbytes for t in held) + sample * len(state.own.samples if state.own else ())
    return total
