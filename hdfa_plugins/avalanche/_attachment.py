"""The procedure, attached to a strategy's model, and the features of the batch in hand."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hdfa_plugins._support.modules import refuse_batch_statistics, seeded
from hdfa_plugins._support.structures import Keys
from hdfa_plugins.avalanche._feeding import Feeder
from hdfa_plugins.avalanche._head import find_head, unwrap
from hdfa_plugins.continual.backbone import FeatureHook
from hdfa_plugins.continual.paper_stages import PaperProcedure
from hdfa_plugins.continual.procedure import Continual
from hdfa_plugins.continual.samples import Samples, read_all
from hdfa_plugins.core.settings import Settings


def locate_head(feed: Feeder, network: nn.Module, data: Samples, head: str | None) -> Keys:
    """Tell `feed` where the features are. Returns where the logits are, in the network's output."""
    batch = data.batch(k * (len(data) - 1) // 3 for k in range(4))
    with feed.holding(feed.ready(batch), network) as strategy:
        feed.heads, logits = find_head(network, head, strategy)
    return logits


class Attachment(Continual):
    feed: Feeder

    def __init__(self, feed: Feeder, data: Samples, settings: Settings, head: str | None) -> None:
        network = unwrap(feed.strategy.model)
        refuse_batch_statistics(network)
        with seeded(settings.seed, feed.device):
            self.logits = locate_head(feed, network, data, head)
            self.sliceable = feed.is_sliceable(data)
            example, _ = read_all(feed, [network], data, [0, len(data) - 1])
        super().__init__(feed, network, feed.heads, example, settings)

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
        self.network, self.feed, feed.heads = network, feed, self.heads
        self.follow_device()

    def check_width(self, data: Samples) -> None:
        """Refuse features of another width than the one in which the old classes were learned."""
        with seeded(self.settings.seed, self.feed.device):
            width = read_all(self.feed, [self.network], data, [0, len(data) - 1])[0].shape[1]
        if width != self.classifier.in_features:
            raise ValueError(
                f"The features that enter the head now have {width} dimensions, and had "
                f"{self.classifier.in_features} in the earlier experiences. HDFAPlugin cannot "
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

    def __init__(self, state: Attachment, strategy: Any) -> None:
        self._state, self._tap = state, FeatureHook(state.network, state.heads)
        self._feed = state.feed.of(strategy)
        self._features: Tensor | None = None
        self._previous: Tensor | None = None

    def close(self) -> None:
        if (found := self._tap.close()) is not None:
            self._features = found

    def features(self) -> Tensor:
        self.close()
        if self._features is None:  # A graph that was compiled without hooks runs without them.
            self._features = self._feed.features(self._state.network, self._feed.strategy.mbatch)
        return self._features

    def previous_features(self) -> Tensor | None:
        state, present = self._state, self.features()
        if state.previous is None:  # Either there was no earlier network, or it is this one.
            return present.detach() if len(state.trainer.statistics) else None
        if self._previous is None:
            with torch.no_grad():
                self._previous = self._feed.features(state.previous, self._feed.strategy.mbatch)
        return self._previous
