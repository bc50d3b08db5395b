"""All that the finished experiences have taught, as one or two models that answer together."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hdfa_plugins.method.model import Model

_PRESENT_SHARE = 0.6  # of the answer, while nothing speaks against the present network
_DRIFT_DOUBT = 8.0
_NATS = 4.0  # of held-out loss that the present network is behind, for each e-fold cut of its share
_MOST_LEAD = 2 * _NATS  # so that an early lead cannot hide later harm


class Anchor(NamedTuple):
    """The first network, which never changes, so that its model's statistics stay exact."""

    network: nn.Module
    model: Model
    trust: float = 1.0  # in the statistics that were carried to the present network
    lead: float = 0.0  # of that network over this one on held-out samples, in nats

    @property
    def share(self) -> float:
        """This network's, of the answer."""
        return 1 - _PRESENT_SHARE * self.trust * math.exp(min(0, self.lead) / _NATS)

    def after_drift(self, old: Tensor, witnesses: Tensor) -> "Anchor":
        """The other model's `old` classes were carried by samples of the classes `witnesses`.

        One class says nothing of how the network moved where the others lie, and a few say little.
        """
        others = (len(witnesses) - 1) ** 2
        unseen = 1 - float(torch.isin(old, witnesses).float().mean())
        return self._replace(
            trust=self.trust * (1 - unseen * _DRIFT_DOUBT / (others + _DRIFT_DOUBT))
        )

    def after_contest(self, present: Tensor, own: Tensor, labels: Tensor) -> "Anchor":
        """Both networks' scores for held-out samples, which count among those samples' classes.

        Beside the old classes, the network that has just learned these would always seem better.
        """
        ids, places = labels.unique(return_inverse=True)
        theirs, ours = (cross_entropy(x[:, ids], places, reduction="sum") for x in (present, own))
        return self._replace(lead=min(self.lead + float(ours - theirs), _MOST_LEAD))


class Known(NamedTuple):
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
        own = self.model.classifier.scores(features[0])
        if self.anchor is None:
            return own
        return together(own, self.anchor.model.classifier.scores(features[1]), self.anchor.share)


def together(present: Tensor, first: Tensor, share: Tensor | float) -> Tensor:
    """Log-probabilities, from both networks' scores and the first one's share."""
    return (present * (1 - share) + first * share).log_softmax(-1)
