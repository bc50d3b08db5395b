"""All that the finished experiences have taught, as one or two models that answer together."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.model import Model

# The present network's part in the answer, while its statistics deserve all trust.
_PRESENT_SHARE = 0.6
_DRIFT_DOUBT = 2.0


class Anchor(NamedTuple):
    """The first network, which never changes, so that its model's statistics stay exact."""

    network: nn.Module
    model: Model
    share: float = 1 - _PRESENT_SHARE  # of the answer

    def after_drift(self, old: Tensor, witnesses: Tensor) -> "Anchor":
        """The other model's `old` classes were carried by samples of the classes `witnesses`.

        One class says nothing of how the network moved where the others lie, and a few say little.
        """
        others = (len(witnesses) - 1) ** 2
        unseen = 1 - float(torch.isin(old, witnesses).float().mean())
        trust = 1 - unseen * _DRIFT_DOUBT / (others + _DRIFT_DOUBT)
        return self._replace(share=1 - (1 - self.share) * trust)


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
        return together(own, self.anchor.model.classifier, features[1], self.anchor.share)


def together(
    own: Tensor, anchor: HyperbolicClassifier, features: Tensor, share: Tensor | float
) -> Tensor:
    """Log-probabilities, from the present network's `own` and the first network's `features`."""
    return (own * (1 - share) + anchor.scores(features) * share).log_softmax(-1)
