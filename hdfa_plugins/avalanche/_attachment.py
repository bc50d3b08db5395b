"""The procedure, attached to a strategy's model, and the features of the batch in hand."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hdfa_plugins._support.modules import refuse_batch_statistics, seeded
from hdfa_plugins._support.structures import Keys
from hdfa_plugins._support.torch_internals import on_host
from hdfa_plugins.avalanche._feeding import Feeder
from hdfa_plugins.avalanche._head import find_head, unwrap
from hdfa_plugins.avalanche._virtual import VirtualClasses, VirtualSamples
from hdfa_plugins.continual.backbone import FeatureHook, Features, head_of
from hdfa_plugins.continual.paper_stages import PaperProcedure
from hdfa_plugins.continual.procedure import Continual
from hdfa_plugins.continual.samples import Samples, read_all
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.layers.reading import widths_of
from hdfa_plugins.layers.search import Wanted

_LOG = logging.getLogger("hdfa_plugins")


def locate_head(feed: Feeder, network: nn.Module, data: Samples, head: str | None) -> Keys:
    """Tell `feed` where the features are. Returns where the logits are, in the network's output."""
    batch = data.batch(k * (len(data) - 1) // 3 for k in range(4))
    with feed.holding(feed.ready(batch), network) as strategy:
        feed.heads, logits = find_head(network, head, strategy)
    return logits


class Attachment(Continual):
    feed: Feeder
    shows_previous = False  # whether the user reads the previous network's features

    def __init__(
        self, feed: Feeder, data: Samples, settings: Settings, head: str | None, layers: Wanted
    ) -> None:
        network = unwrap(feed.strategy.model)
        refuse_batch_statistics(network)
        with seeded(settings.seed, feed.device):
            self.logits = locate_head(feed, network, data, head)
            self.sliceable = feed.is_sliceable(data)
            answers_itself = isinstance(head_of(network, feed.heads[0]), HyperbolicClassifier)
            if answers_itself and layers and layers != "auto":
                raise ValueError(
                    "A HyperbolicClassifier in the model answers from its own input, so it cannot "
                    "read other layers. Leave layers= out, or end the model in a linear head."
                )
            # The paper's method reads the last layer alone.
            only_last = layers == "auto" and (answers_itself or not settings.refit)
            feed.choose_layers(network, data, () if only_last else layers)
            example, _ = read_all(feed, [network], data, [0, len(data) - 1])
        self.layers, names = feed.layers, [layer.name for layer in feed.layers]
        self.last_width = example.shape[1] - sum(widths_of(self.layers))
        _LOG.info("HDFAPlugin reads the input of %r, and the layers %s.", feed.heads[0], names)
        super().__init__(feed, network, feed.heads, example, settings)
        self.trainer.layer_widths = widths_of(self.layers)

    def attach(self, feed: Feeder) -> None:
        """Take the strategy's present model, which GDumb replaces at each experience."""
        network = unwrap(feed.strategy.model)
        if network is not self.network and feed.strategy.clock is not self.feed.strategy.clock:
            raise ValueError(
                "This HDFAPlugin has learned from another model. Give each model a new one."
            )
        if len(self.trainer.statistics) and self.previous is None:
            self.remember_network()  # It may have been unfrozen since.
        if network is not self.network and not self.owned:
            layer: Any = network.get_submodule(self.heads[0])
            layer.load_state_dict(self.classifier.state_dict())
            self.trainer.classifier = layer
        self.network, self.feed = network, feed
        feed.heads, feed.layers = self.heads, self.layers
        self.follow_device()

    def check_width(self, data: Samples) -> None:
        """Refuse features of another width than the one in which the old classes were learned."""
        with seeded(self.settings.seed, self.feed.device):
            width = read_all(self.feed, [self.network], data, [0, len(data) - 1])[0].shape[1]
        width -= sum(widths_of(self.layers))
        if width != self.last_width:
            raise ValueError(
                f"The features that enter the head now have {width} dimensions, and had "
                f"{self.last_width} in the earlier experiences. HDFAPlugin cannot "
                "follow features that change their width. Give the head's input its final width "
                "from the start, or project it to a fixed width."
            )

    def grow(self, ids: list[int]) -> None:
        strategy, old = self.feed.strategy, self.classifier.weight
        self.classifier.add_classes(ids)
        if self.owned or self.classifier.weight is old:
            return
        if isinstance(strategy.model, DistributedDataParallel):
            raise ValueError(
                "DistributedDataParallel cannot follow a head that grows. Give "
                "HyperbolicClassifier its final num_classes from the start."
            )
        strategy.make_optimizer()


class PaperAttachment(Attachment, PaperProcedure):
    """The same for the paper's three stages."""


class BatchFeatures:
    """Made before a forward pass, and read at any time after it."""

    def __init__(self, state: Attachment, strategy: Any, virtual: VirtualClasses = None) -> None:
        self._state, self._hook = state, FeatureHook(state.network, state.heads, state.layers)
        self._feed = state.feed.of(strategy)
        self._features: Features | None = None
        self._previous: Features | None = None
        self._virtual: VirtualSamples | None = None
        if virtual is not None:
            real = state.classifier.classes
            self._virtual = VirtualSamples(strategy, virtual, real, int(on_host(real).max()) + 1)

    def close(self) -> None:
        if self._virtual is not None:
            self._virtual.withdraw()
        if (found := self._hook.close()) is not None:
            self._features = found

    def features(self) -> Features:
        """Of the strategy's own samples."""
        found, virtual = self._of_all(), self.virtual()
        if virtual is None:
            return found
        return Features(*(x[: len(x) - len(virtual[1])] for x in found))

    def virtual(self) -> tuple[Tensor, Tensor] | None:
        """The features and the labels of any virtual samples that the pass has had."""
        if self._virtual is None or not len(labels := self._virtual.labels):
            return None
        return self._of_all().joined[-len(labels) :], labels

    def previous_features(self) -> Tensor | None:
        state, present = self._state, self.features().last
        if state.previous is None:  # Either there was no earlier network, or it is this one.
            return present.detach() if len(state.trainer.statistics) else None
        state.shows_previous = True
        return self.previous().last

    @torch.no_grad()
    def previous(self) -> Features:
        """The whole batch's, by the previous network."""
        assert self._state.previous is not None
        if self._previous is None:
            self._previous = self._feed.features(self._state.previous, self._feed.strategy.mbatch)
        return self._previous

    def _of_all(self) -> Features:
        self.close()
        if self._features is None:  # A graph that was compiled without hooks runs without them.
            batch = (self._virtual and self._virtual.batch) or self._feed.strategy.mbatch
            self._features = self._feed.features(self._state.network, batch)
        return self._features
