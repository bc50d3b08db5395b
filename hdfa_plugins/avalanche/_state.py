"""What the plugin carries from one experience to the next."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche._consolidation import Reader, follow_drift, gather, settle
from hdfa_plugins.avalanche._head import features_can_move, find_heads, unwrap
from hdfa_plugins.avalanche._memory import OwnExemplars, shared_buffer
from hdfa_plugins.avalanche._samples import collate, spread_over, without_augmentation
from hdfa_plugins.geometry._numerics import full_precision
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.tasks.incremental.predictor import features_of

_WARM_START_SAMPLES = 1024


class State:
    """The model, the exemplars and the previous network."""

    def __init__(self, strategy: Any, data: Any, settings: Settings, head: str | None) -> None:
        self.network, self.device = unwrap(strategy.model), strategy.device
        self._clock, self._workers = strategy.clock, 0
        self._batch_size = max(strategy.train_mb_size, strategy.eval_mb_size, 32)
        with seeded(settings.seed, self.device):
            sample = collate(without_augmentation(data), [0, 0])[0].to(self.device)
            self.heads = find_heads(self.network, head, sample)
            features = self.reader(self.network).features(sample)
        dim, dtype = features.shape[1], torch.promote_types(features.dtype, torch.float32)
        layer = self.network.get_submodule(self.heads[0])
        self.owned = not isinstance(layer, HyperbolicClassifier)
        if not isinstance(layer, HyperbolicClassifier):
            layer = HyperbolicClassifier(dim).to(self.device, dtype).eval()
        settings = _agree(layer, settings)
        if features_can_move(self.network, self.heads):
            # Meta-training's queries are samples that the network has been trained on. Shrinkage
            # and scales that suit those cost a point on unseen images and classes.
            settings = replace(settings, calibrate=False)
        self.settings = settings
        self.model = Model(layer, settings)
        self.own = OwnExemplars(settings.exemplars) if shared_buffer(strategy) is None else None
        self.exemplars: Any = ()
        self.previous: nn.Module | None = None

    @property
    def classifier(self) -> HyperbolicClassifier:
        return self.model.classifier

    def reader(self, network: nn.Module) -> Reader:
        return Reader(network, self.heads, self.device, self._batch_size, self._workers)

    def features(self, x: Tensor) -> Tensor:
        """In the network's present mode, with gradients if they are on."""
        return features_of(self.network, self.heads, x)

    def attach(self, strategy: Any, workers: int) -> None:
        """Take the strategy's present model, which GDumb replaces at each experience."""
        network = unwrap(strategy.model)
        if network is not self.network and strategy.clock is not self._clock:
            raise ValueError(
                "This HDFAPlugin has learned from another model. Give each model a new one."
            )
        if len(self.model.statistics) and self.previous is None:
            self._remember_network()  # It may have been unfrozen since.
        if network is not self.network and not self.owned:
            layer: Any = network.get_submodule(self.heads[0])
            layer.load_state_dict(self.classifier.state_dict())
            self.model.classifier = layer
        self.network, self._clock, self._workers = network, strategy.clock, workers

    def grow(self, strategy: Any, ids: list[int]) -> None:
        old = self.classifier.weight
        self.classifier.add_classes(ids)
        if self.owned or self.classifier.weight is old:
            return
        if isinstance(strategy.model, DistributedDataParallel):
            raise ValueError(
                "DistributedDataParallel cannot follow a head that grows. Give "
                "HyperbolicClassifier its final num_classes from the start."
            )
        if strategy.optimized_param_id is None:
            # Avalanche follows replaced parameters by name, but only once it has seen the names.
            for group in strategy.optimizer.param_groups:
                group["params"] = [
                    self.classifier.weight if p is old else p for p in group["params"]
                ]

    def begin(self, strategy: Any, data: Any | None) -> None:
        """Start an experience. The densities go, as they know nothing of its classes."""
        self.exemplars = self.own.dataset if self.own else shared_buffer(strategy)
        classifier = self.classifier
        if data is not None and self.previous is not None and self.settings.refit:
            # Weights that start out fitted spare the backbone the first steps' large gradients.
            with seeded(self.settings.seed):
                sample = data.subset(spread_over(len(data), _WARM_START_SAMPLES))
            fitted = self.preview(sample, follow=False)
            classifier.geometry, classifier.weight.data = fitted.geometry, fitted.weight.data
        classifier.density.clear()

    def finish(self, data: Any) -> None:
        """Take in the experience's data. If that fails, nothing here has changed."""
        distributed.broadcast(self.network.buffers())
        model, own = self._consolidated(data, follow=True, final=True)
        # Loaded in place, because the classifier may be a layer of the user's network.
        self.model.load_state_dict(model.state_dict())
        self.model.history = model.history
        distributed.broadcast(self.model.state_dict().values())
        self.own, self.exemplars = own, ()
        self._remember_network()

    def preview(self, data: Any, follow: bool) -> HyperbolicClassifier:
        """The classifier as it would be after `data`."""
        return self._consolidated(data, follow, final=False)[0].classifier

    def _consolidated(
        self, data: Any, follow: bool, final: bool
    ) -> tuple[Model, OwnExemplars | None]:
        """Copies that have taken in `data`. Only `final` ones meta-train and keep exemplars."""
        model = copy.deepcopy(self.model)
        reader, own = self.reader(self.network), copy.copy(self.own) if final else None
        with seeded(self.settings.seed, self.device), full_precision(self.device):
            settle(model, reader, data)
            if follow and self.previous is not None:
                readers = self.reader(self.previous), reader
                follow_drift(model, readers, self.exemplars, data)
            gather(model, reader, data, own, meta=final)
            model.refit(self.settings.refit)
        return model, own

    def _remember_network(self) -> None:
        self.previous = None
        if features_can_move(self.network, self.heads):
            self.previous = copy.deepcopy(self.network).eval().requires_grad_(False)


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
