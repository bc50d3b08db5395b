"""The plugin's procedure: what happens before and after a network trains on an experience."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.geometry._numerics import full_precision
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.method.statistics.moments import by_label
from hdfa_plugins.tasks.incremental.carrying import last_columns
from hdfa_plugins.tasks.incremental.consolidation import follow_drift, gather, settle
from hdfa_plugins.tasks.incremental.exemplars import OwnExemplars
from hdfa_plugins.tasks.incremental.predictor import features_can_move
from hdfa_plugins.tasks.incremental.rehearsal import Rehearsal
from hdfa_plugins.tasks.incremental.samples import NO_SAMPLES, Feed, Samples, read_all, spread_over
from hdfa_plugins.tasks.incremental.stages import SCALE_WHILE_MOVING, PaperRehearsal, start_weights

_WARM_START_SAMPLES = 1024
_MOST_EXEMPLARS = 100  # a class, on average, that are read from a strategy's buffer
_WIDEST_PAIR = 4096  # Beyond this many features, the first network's are not kept beside them.


class Known(NamedTuple):
    """A model, and the networks whose features it reads before the present network's."""

    model: Model
    earlier: tuple[nn.Module, ...] = ()


class Continual:
    """The classes, the exemplars, and two earlier copies of the network.

    `trainer` reads the present network's features, and its weights train with the network. Once
    that has moved, `pair` predicts: it also reads the `first` network's, and is only ever replaced.
    `keeps` says that nothing else keeps exemplars.
    """

    def __init__(
        self,
        feed: Feed,
        network: nn.Module,
        heads: tuple[str, ...],
        example: torch.Tensor,
        settings: Settings,
        keeps: bool,
    ) -> None:
        self.feed, self.network, self.heads = feed, network, heads
        layer = network.get_submodule(heads[0])
        self.owned = not isinstance(layer, HyperbolicClassifier)
        if not isinstance(layer, HyperbolicClassifier):
            dtype = torch.promote_types(example.dtype, torch.float32)
            layer = HyperbolicClassifier(example.shape[1]).to(feed.device, dtype).eval()
        if keeps and not settings.exemplars:
            settings = replace(settings, probes=0)  # They are samples too.
        self.settings = _agree(layer, settings)
        if not settings.refit and self.settings.scale == settings.scale:
            layer.geometry[1] *= SCALE_WHILE_MOVING if features_can_move(network, heads) else 1
        self.trainer, self.exemplars = Model(layer, self.settings), NO_SAMPLES
        self.own = OwnExemplars(settings.exemplars) if keeps else None
        self.pair: Known | None = None
        self.first: nn.Module | None = None
        self.previous: nn.Module | None = None
        self.training = False  # from an experience's start to its end

    @property
    def classifier(self) -> HyperbolicClassifier:
        return self.trainer.classifier

    @property
    def known(self) -> Known:
        """All that the finished experiences have taught."""
        return self.pair or Known(self.trainer)

    def follow_device(self) -> None:
        """Go where the network is now."""
        tensor = next(chain(self.network.parameters(), self.network.buffers()), None)
        self.feed.device = self.feed.device if tensor is None else tensor.device
        for part in (self.known.model, self.trainer, self.first, self.previous):
            if part is not None:
                part.to(self.feed.device)

    def begin(self, data: Samples | None, remembered: Samples) -> None:
        """Start an experience. The densities go, as they know nothing of its classes."""
        self.exemplars = remembered if self.own is None else self.own.samples
        classifier, self.training = self.classifier, True
        if data is not None and self.previous is not None and self.settings.refit:
            # Weights that start out fitted spare the backbone the first steps' large gradients.
            fitted = self.trainer.fork()
            with self._repeatable():
                sample = data.subset(spread_over(len(data), _WARM_START_SAMPLES))
                gather(fitted, self.feed, [self.network], sample, None, meta=False)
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
            with self._repeatable():
                start_weights(self.trainer, *read_all(self.feed, [self.network], data, rows))
            distributed.broadcast(self.classifier.state_dict().values())

    def rehearsal(self, arriving: int) -> Rehearsal:
        if self.settings.refit:
            return Rehearsal(self.trainer, self.owned)
        with self._repeatable():
            rows = spread_over(len(self.exemplars), _MOST_EXEMPLARS * len(self.trainer.statistics))
            found = read_all(self.feed, [self.network], self.exemplars, rows) if rows else None
        return PaperRehearsal(self.trainer, self.owned, found, arriving)

    def finish(self, data: Samples, trained: bool) -> None:
        """Take in the experience's data. If that fails, nothing here has changed."""
        distributed.broadcast(self.network.buffers())
        own = copy.copy(self.own)
        model, earlier = known = self.consolidated(data, own, final=True, trained=trained)
        distributed.broadcast(model.state_dict().values())
        if earlier:
            with full_precision(self.feed.device):
                self.pair, model = known, last_columns(model, self.classifier.in_features)
        elif not self.owned:
            self.classifier.load_state_dict(model.classifier.state_dict())
            model.classifier = self.classifier
        self.trainer, self.own, self.exemplars, self.training = model, own, NO_SAMPLES, False
        self.remember_network()

    def consolidated(
        self,
        data: Samples,
        own: OwnExemplars | None = None,
        final: bool = False,
        trained: bool = True,
    ) -> Known:
        """A copy that has taken in `data`, of which `own` keeps some. A `final` one meta-trains.

        If no step has `trained` the weights of its classes, they are fitted in any case.
        """
        model, feed, network = self.known.model.fork(), self.feed, self.network
        earlier = () if self.first is None else (self.first,)
        with self._repeatable():
            settle(model, feed, network, data, features_can_move(network, self.heads))
            if self.previous is not None:
                old, new = [*self.known.earlier, self.previous], [*earlier, network]
                model = follow_drift(model, feed, old, new, self.exemplars, data)
            gather(model, feed, [*earlier, network], data, own, meta=final)
            assert data.labels is not None
            untrained = data.labels[: 0 if trained else None].to(feed.device)
            model.refit(None if self.settings.refit else untrained)
        return Known(model, earlier)

    def remember_network(self) -> None:
        if self.first is None and not features_can_move(self.network, self.heads):
            self.previous = None
            return
        self.previous = copy.deepcopy(self.network).eval().requires_grad_(False)
        settings, fits = self.settings, 2 * self.classifier.in_features <= _WIDEST_PAIR
        # A layer of the user's network has a fixed width, and so have flows trained on this data.
        free = self.owned and settings.refit and self.trainer.estimator.space.keeps_lengths
        if self.first is None and settings.keep_first and free and fits and not settings.meta_steps:
            self.first = self.previous

    @contextmanager
    def _repeatable(self) -> Iterator[None]:
        with seeded(self.settings.seed, self.feed.device), full_precision(self.feed.device):
            yield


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
