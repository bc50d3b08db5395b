"""What the plugin carries from one experience to the next."""

import copy
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche._consolidation import follow_drift, gather, settle
from hdfa_plugins.avalanche._feeding import Feeder
from hdfa_plugins.avalanche._head import features_can_move, find_head, unwrap
from hdfa_plugins.avalanche._memory import OwnExemplars, shared_buffer
from hdfa_plugins.avalanche._samples import NO_SAMPLES, Samples, spread_over
from hdfa_plugins.geometry._numerics import full_precision
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.method.statistics.moments import by_label
from hdfa_plugins.tasks.incremental.carrying import last_columns
from hdfa_plugins.tasks.incremental.rehearsal import Rehearsal
from hdfa_plugins.tasks.incremental.stages import SCALE_WHILE_MOVING, PaperRehearsal, start_weights

_WARM_START_SAMPLES = 1024
_MOST_EXEMPLARS = 100  # a class, on average, that are read from a strategy's buffer
_WIDEST_PAIR = 4096  # Beyond this many features, the first network's are not kept beside them.


class State:
    """The model, the exemplars, and two earlier copies of the network.

    `model` predicts. Once a network has moved, it reads the `first` network's features beside the
    present one's. `trainer` reads only the present ones; until then the two are one object.
    """

    def __init__(self, feeder: Feeder, data: Samples, settings: Settings, head: str | None) -> None:
        self.feeder, self.network = feeder, unwrap(feeder.strategy.model)
        with seeded(settings.seed, feeder.device):
            rows = [k * (len(data) - 1) // 3 for k in range(4)]
            with feeder.holding(feeder.ready(data.batch(rows)), self.network) as strategy:
                self.heads, self.logits = find_head(self.network, head, strategy)
            feeder.heads, self.sliceable = self.heads, feeder.is_sliceable(data)
            (features,), _ = next(feeder.read([self.network], data, rows))
        dim, dtype = features.shape[1], torch.promote_types(features.dtype, torch.float32)
        layer = self.network.get_submodule(self.heads[0])
        self.owned = not isinstance(layer, HyperbolicClassifier)
        if not isinstance(layer, HyperbolicClassifier):
            layer = HyperbolicClassifier(dim).to(feeder.device, dtype).eval()
        keeps = shared_buffer(feeder.strategy) is None
        if keeps and not settings.exemplars:
            settings = replace(settings, probes=0)  # They are samples too.
        self.settings = _agree(layer, settings)
        if not settings.refit and self.settings.scale == settings.scale:
            moves = features_can_move(self.network, self.heads)
            layer.geometry[1] *= SCALE_WHILE_MOVING if moves else 1
        self.model = self.trainer = Model(layer, self.settings)
        self.own = OwnExemplars(settings.exemplars) if keeps else None
        self.exemplars = NO_SAMPLES
        self.first: nn.Module | None = None
        self.previous: nn.Module | None = None
        self.training = False  # from an experience's start to its end

    @property
    def classifier(self) -> HyperbolicClassifier:
        return self.trainer.classifier

    def attach(self, feeder: Feeder) -> None:
        """Take the strategy's present model, which GDumb replaces at each experience."""
        network = unwrap(feeder.strategy.model)
        if network is not self.network and feeder.strategy.clock is not self.feeder.strategy.clock:
            raise ValueError(
                "This HDFAPlugin has learned from another model. Give each model a new one."
            )
        if len(self.model.statistics) and self.previous is None:
            self._remember_network()  # It may have been unfrozen since.
        if network is not self.network and not self.owned:
            layer: Any = network.get_submodule(self.heads[0])
            layer.load_state_dict(self.classifier.state_dict())
            self.model.classifier = layer
        self.network, self.feeder, feeder.heads = network, feeder, self.heads
        self.follow_device()

    def follow_device(self) -> None:
        """Go where the network is now."""
        tensor = next(chain(self.network.parameters(), self.network.buffers()), None)
        self.feeder.device = self.feeder.device if tensor is None else tensor.device
        for part in (self.model, self.trainer, self.first, self.previous):
            if part is not None:
                part.to(self.feeder.device)

    def grow(self, ids: list[int]) -> None:
        strategy, old = self.feeder.strategy, self.classifier.weight
        self.classifier.add_classes(ids)
        if self.owned or self.classifier.weight is old:
            return
        if isinstance(strategy.model, DistributedDataParallel):
            raise ValueError(
                "DistributedDataParallel cannot follow a head that grows. Give "
                "HyperbolicClassifier its final num_classes from the start."
            )
        strategy.make_optimizer()

    def begin(self, data: Samples | None, changed: bool) -> None:
        """Start an experience. The densities go, as they know nothing of its classes.

        If a plugin has `changed` the transforms, a strategy's own buffer lacks those changes.
        """
        if self.own is None:
            buffer = shared_buffer(self.feeder.strategy)
            self.exemplars = NO_SAMPLES if changed else Samples.of(buffer)
        else:
            self.exemplars = self.own.samples
        classifier, self.training = self.classifier, True
        if data is not None and self.previous is not None and self.settings.refit:
            # Weights that start out fitted spare the backbone the first steps' large gradients.
            fitted = self.trainer.fork()
            with seeded(self.settings.seed, self.feeder.device), full_precision(self.feeder.device):
                sample = data.subset(spread_over(len(data), _WARM_START_SAMPLES))
                gather(fitted, self.feeder, [self.network], sample, None, meta=False)
                fitted.refit()
            classifier.embedding.load_state_dict(fitted.classifier.embedding.state_dict())
            classifier.geometry = fitted.classifier.geometry
            classifier.weight.data = fitted.classifier.weight.data
        classifier.fit.forget()

    def start_classes(self, data: Samples, ids: list[int]) -> None:
        """Where training's weights are kept, give the classes `ids`, which are new, their first."""
        if ids and not self.settings.refit:
            assert data.labels is not None
            groups = by_label(data.labels)
            rows = torch.cat([groups[k][:_MOST_EXEMPLARS] for k in ids]).tolist()
            with seeded(self.settings.seed, self.feeder.device), full_precision(self.feeder.device):
                start_weights(self.trainer, *self._features(data, rows))
            distributed.broadcast(self.classifier.state_dict().values())

    def rehearsal(self, arriving: int) -> Rehearsal:
        if self.settings.refit:
            return Rehearsal(self.trainer)
        most = _MOST_EXEMPLARS * len(self.trainer.statistics)
        with seeded(self.settings.seed, self.feeder.device), full_precision(self.feeder.device):
            rows = spread_over(len(self.exemplars), most)
            found = self._features(self.exemplars, rows) if rows else None
        return PaperRehearsal(self.trainer, found, arriving)

    def _features(self, samples: Samples, rows: list[int]) -> tuple[Tensor, Tensor]:
        read = [(x, labels) for (x,), labels in self.feeder.read([self.network], samples, rows)]
        features, labels = map(torch.cat, zip(*read, strict=True))
        return features, labels

    def finish(self, data: Samples, trained: bool) -> None:
        """Take in the experience's data. If that fails, nothing here has changed."""
        distributed.broadcast(self.network.buffers())
        model, own = self.consolidated(data, final=True, trained=trained)
        distributed.broadcast(model.state_dict().values())
        if model.classifier.in_features > self.classifier.in_features:
            self.model, self.trainer = model, last_columns(model, self.classifier.in_features)
        else:
            # Loaded in place, because the classifier may be a layer of the user's network.
            self.model.load_state_dict(model.state_dict())
            self.model.history = model.history
        self.own, self.exemplars, self.training = own, NO_SAMPLES, False
        self._remember_network()

    def consolidated(
        self, data: Samples, final: bool, trained: bool = True
    ) -> tuple[Model, OwnExemplars | None]:
        """Copies that have taken in `data`. Only `final` ones meta-train and keep exemplars.

        If no step has `trained` the weights of its classes, they are fitted in any case.
        """
        model, own = self.model.fork(), copy.copy(self.own) if final else None
        feeder, networks = self.feeder, [self.network]
        with seeded(self.settings.seed, feeder.device), full_precision(feeder.device):
            settle(model, feeder, self.network, data, features_can_move(self.network, self.heads))
            if self.previous is not None:
                old = self.networks(model, self.previous)
                networks = networks if self.first is None else [self.first, self.network]
                model = follow_drift(model, feeder, old, networks, self.exemplars, data)
            gather(model, feeder, networks, data, own, meta=final)
            assert data.labels is not None
            untrained = data.labels[: 0 if trained else None].to(feeder.device)
            model.refit(None if self.settings.refit else untrained)
        return model, own

    def networks(self, model: Model, last: nn.Module) -> list[nn.Module]:
        """Those whose features `model` reads."""
        paired = model.classifier.in_features > self.classifier.in_features
        return [self.first, last] if paired and self.first is not None else [last]

    def _remember_network(self) -> None:
        if self.first is None and not features_can_move(self.network, self.heads):
            self.previous = None
            return
        self.previous = copy.deepcopy(self.network).eval().requires_grad_(False)
        settings, fits = self.settings, 2 * self.classifier.in_features <= _WIDEST_PAIR
        # A layer of the user's network has a fixed width, and so have flows trained on this data.
        free = self.owned and settings.refit and not self.model.estimator.space.in_ball
        if self.first is None and settings.keep_first and free and fits and not settings.meta_steps:
            self.first = self.previous


def _agree(layer: HyperbolicClassifier, settings: Settings) -> Settings:
    """Give the layer and the settings one geometry. What was set on the layer comes first."""
    default = HyperbolicClassifier(1).to(layer.geometry)
    chosen: dict[str, Any] = {
        name: getattr(layer, name)
        for name in ("curvature", "scale", "readout")
        if getattr(layer, name) != getattr(default, name)
    }
    settings = replace(settings, **chosen)
    layer.geometry = layer.geometry.new_tensor([-settings.curvature, settings.scale])
    layer.readout = settings.readout
    return settings
