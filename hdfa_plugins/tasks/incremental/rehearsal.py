"""The losses of one training step, while a network learns new classes."""

from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import rows_of
from hdfa_plugins.geometry import distance
from hdfa_plugins.geometry._numerics import full_precision
from hdfa_plugins.method.ball.distributions import Classes
from hdfa_plugins.method.model import Model

# The refit after the experience uses every class at full rank; a single step need not.
_RANK = 16
_CLASSES = 48
_LEARNING_RATE = 3e-3
_SPREAD = 8.0  # About that of a batch-normalised network's features.


class Rehearsal:
    """The remembered classes' distributions, estimated once and rehearsed at every step.

    Synthetic classes have weights here and not in the classifier, which never predicts them.
    """

    may_drift = True  # whether the weights are refitted afterwards, so that features may move
    balance = 1.0  # a factor on the augmentation loss

    def __init__(self, model: Model) -> None:
        self.model, self.classifier = model, model.classifier
        self.synthetic = nn.Parameter(self.classifier.weight.detach()[:0].clone())
        self._classes: Classes | None = None
        self.projector: Tensor | None = None
        if len(model.statistics) and self.may_drift and not model.estimator.space.in_ball:
            self.projector = nn.Parameter(
                self.synthetic.new_zeros([self.classifier.in_features] * 2)
            )
        if len(model.statistics) and model.settings.augment:
            with full_precision(self.synthetic.device):
                self._estimate()

    def parameters(self) -> list[Tensor]:
        return [p for p in (self.synthetic, self.projector) if p is not None]

    def optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, _LEARNING_RATE)

    def constrain(self) -> None:
        """Follows every update of the weights."""

    def distilled_rows(self, labels: Tensor) -> slice | Tensor:
        """The samples of a batch that the distillation needs."""
        return slice(None, None, 1 if self.projector is None else 2)

    @torch.no_grad()
    def _estimate(self) -> None:
        estimator, moments = self.model.estimator, self.model.moments()
        assert moments.basis is not None
        estimate = estimator.estimate(moments)
        self._basis, self._classes = moments.basis, estimate.all_classes().with_rank(_RANK)
        if estimate.synthetic is not None:
            with estimator.repeatable(moments.mean.device):
                weights = estimator.fit(moments, estimate)[len(moments.mean) :] @ moments.basis.mT
            self.synthetic = nn.Parameter(self.classifier.from_tangent(weights))

    def gentleness(self) -> Tensor:
        """A weight for all terms, at most 1, that suits them to a rate chosen for a linear head.

        The embedding divides by the features' spread, so a small spread magnifies the gradient.
        """
        return (self.classifier.embedding.spread() / _SPREAD).clamp(1e-4, 1)

    def gently(self, features: Tensor) -> tuple[Tensor, Tensor | float]:
        """The features for the terms, and the weight of their sum, beside a user's own head."""
        return features, self.gentleness()

    def cross_entropy(self, features: Tensor, labels: Tensor) -> Tensor:
        """Over real and synthetic classes."""
        head = self.classifier
        with full_precision(features.device):
            weights = head.to_tangent(torch.cat([head.weight, self.synthetic]))
            logits = head.distance_logits(head.embedding(features), weights)
            return nn.functional.cross_entropy(logits, rows_of(head.classes, labels))

    def augmentation(self) -> Tensor | None:
        """The infinite-augmentation loss of some remembered and synthetic classes, at random."""
        return None if self._classes is None else self._augmented(self._classes)

    def _augmented(self, classes: Classes) -> Tensor:
        head, known = self.classifier, self.model.statistics.classes
        others = head.weight[~torch.isin(head.classes, known)]
        weights = torch.cat([head.weight[rows_of(head.classes, known)], self.synthetic])
        order = torch.randperm(len(weights), device=weights.device)
        classes = classes.select(order[:_CLASSES])
        with full_precision(weights.device):
            estimator = self.model.estimator
            start: Any = estimator.knobs.start
            scale = head.geometry[1] * (start.scale / start.readout_scale)
            loss = estimator.objective(classes, head.kappa, scale)
            return loss(head.to_tangent(torch.cat([weights[order], others])) @ self._basis).mean()

    def distillation(self, features: Tensor, previous: Tensor) -> Tensor:
        """How far the features are from the previous network's, of the same inputs.

        Where the statistics can be carried along and the weights refitted, the features may move
        freely, so long as a learned linear map still recovers the previous ones. Otherwise this is
        the mean geodesic distance.
        """
        embed = self.classifier.embedding
        with full_precision(features.device):
            x, target = embed(features), embed(previous)
            if self.projector is None:
                return distance(x, target, -self.classifier.geometry[0]).mean()
            return (x + x @ self.projector - target).square().sum(-1).mean()
