"""All that the finished experiences have taught, as one or two models that answer together.

A network that is frozen after the first experience is a strong baseline (Panos et al., "First
Session Adaptation", ICCV 2023), so the plugin keeps one beside the network that goes on training.
"""

import math
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hdfa_plugins.core.model import Model

# All were chosen on validation classes and held-out training images.
_PRESENT_SHARE = 0.67  # of the answer, while nothing speaks against the present network
_FEW_CLASSES = 16.0  # Trust halves where (the classes that showed the drift − 1)³ is this.
_LARGE_ERROR = 1.8  # Trust falls by e where `error_of_means` is this, and quickly beyond.
_NATS = 4.0  # of held-out loss that the present network is behind, for each e-fold cut of its share
_MOST_LEAD = 2 * _NATS  # so that an early lead cannot hide later harm
_EVEN_TEMPERATURE = 0.75  # of two networks with equal shares


class Drift(NamedTuple):
    """How well the old classes could follow the features from one network to the next."""

    classes: int  # whose samples showed the move
    unseen: float  # the share of old classes that were not among them
    error: float  # as `error_of_means` gives it


class Anchor(NamedTuple):
    """The first network, which never changes, so that its model's statistics stay exact."""

    network: nn.Module
    model: Model
    trust: float = 1.0  # in the statistics that were moved to the present network
    lead: float = 0.0  # of that network over this one on held-out samples, in nats
    without_exemplars: bool = False  # whether the present network's old classes have no exemplars

    @property
    def share(self) -> float:
        """This network's, of the answer."""
        return 1 - _PRESENT_SHARE * self.trust * math.exp(min(0, self.lead) / _NATS)

    @property
    def temperature(self) -> float:
        """Of the joint answer. The mean of two networks' scores is right more often than either.

        It is no surer, though, and classes that were widened by a drift's error make it less so.
        """
        evenness = 4 * self.share * (1 - self.share)
        return _EVEN_TEMPERATURE**evenness if self.without_exemplars else 1.0

    def after_drift(self, drift: Drift) -> "Anchor":
        """Trust falls where classes were moved by samples of other classes alone.

        One class says nothing of how the network moved where the others lie, and a few say little.
        """
        others = (drift.classes - 1) ** 3
        sound = others / (others + _FEW_CLASSES) * math.exp(-((drift.error / _LARGE_ERROR) ** 4))
        return self._replace(trust=self.trust * (1 - drift.unseen * (1 - sound)))

    def after_validation(self, present: Tensor, first: Tensor, labels: Tensor) -> "Anchor":
        """Both networks' scores for held-out samples, which count among those samples' classes.

        Beside the old classes, the network that has just learned these would always seem better.
        """
        ids, places = labels.unique(return_inverse=True)
        theirs, ours = (cross_entropy(x[:, ids], places, reduction="sum") for x in (present, first))
        return self._replace(lead=min(self.lead + float(ours - theirs), _MOST_LEAD))


class Ensemble(NamedTuple):
    model: Model  # of the present network's features
    anchor: Anchor | None = None

    @property
    def models(self) -> list[Model]:
        return [self.model, self.anchor.model] if self.anchor else [self.model]

    def networks(self, present: nn.Module) -> list[nn.Module]:
        """Those that the `models` read."""
        return [present, self.anchor.network] if self.anchor else [present]

    def scores(self, features: list[Tensor]) -> Tensor:
        """From each of the `networks`' features."""
        present = self.model.classifier.scores(features[0])
        if self.anchor is None:
            return present
        first = self.anchor.model.classifier.scores(features[1])
        return together(present, first, self.anchor.share, self.anchor.temperature)


def together(
    present: Tensor, first: Tensor, share: Tensor | float, temperature: Tensor | float
) -> Tensor:
    """Log-probabilities, from both networks' scores and the first one's share."""
    return ((present * (1 - share) + first * share) / temperature).log_softmax(-1)
