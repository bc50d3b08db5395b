"""The losses of one training step, while a network learns new classes.

Old classes are rehearsed through their distributions, as in IL2A (Zhu et al., "Class-Incremental
Learning via Dual Augmentation", NeurIPS 2021). The numbers here were chosen on held-out training
images.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import rows_of
from hdfa_plugins.continual.targets import Targets
from hdfa_plugins.core.distributions import ClassNormals
from hdfa_plugins.core.inner_loop import fit_weights, repeatable
from hdfa_plugins.core.losses import LOSSES, augmentation_loss
from hdfa_plugins.core.model import Model
from hdfa_plugins.geometry.distances import distance_at

# The refit after the experience uses every class at full rank; a single step need not.
_RANK = 16
_CLASSES = 48
_LEARNING_RATE = 3e-3  # of Adam, for the weights that the user's optimiser lacks
# Distillation through a map is the stiffer, the more old classes there are for each that arrives.
# It is loose only where a first network guards what that loses.
_STIFFNESS = 0.12
_LOOSEST = 0.3
_STIFFEST = 2.0
_SPREAD = 8.0  # About that of a batch-normalised network's features.


class Rehearsal:
    """The remembered classes' distributions, estimated once and rehearsed at every step.

    Synthetic classes have weights here and not in the classifier, which never predicts them. The
    classifier is `owned` unless it is a layer of the user's network.
    """

    may_drift = True  # whether the weights are refitted afterwards, so that features may move
    distilled_batches = slice(None)  # of the strategy's batch and, if run apart, the exemplars'

    def __init__(self, model: Model, owned: bool, arriving: int) -> None:
        self.model, self.classifier, self.owned = model, model.classifier, owned
        self.synthetic = nn.Parameter(self.classifier.weight.detach()[:0].clone())
        self.targets = Targets(self.classifier)
        self._classes: ClassNormals | None = None
        stiffness = _STIFFNESS * len(model.statistics) / max(1, arriving)
        loosest = _LOOSEST if owned and model.settings.keep_first else 1.0
        self._stiffness = min(_STIFFEST, max(loosest, stiffness))
        self.projector: Tensor | None = None
        if not len(model.statistics):
            return
        if self.may_drift and not model.estimator.in_ball:
            width = self.classifier.in_features
            self.projector = nn.Parameter(self.synthetic.new_zeros(width, width))
        if model.settings.augment:
            with full_precision(self.synthetic.device):
                self._estimate()

    def parameters(self) -> list[Tensor]:
        """Those that the user's optimiser lacks."""
        real = self.classifier.weight if self.owned else None
        virtual = self.targets.weight if len(self.targets.weight) else None
        own = self.synthetic, self.projector, real, virtual
        return [parameter for parameter in own if parameter is not None]

    def optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        """For the `parameters`. It is fused, so that it can skip a step without a wait."""
        return torch.optim.Adam(parameters, _LEARNING_RATE, fused=True)

    def constrain(self) -> None:
        """Follows every update of the weights."""

    def distilled_rows(self, labels: Tensor) -> slice | Tensor:
        """The samples of a batch that the distillation needs."""
        return slice(None, None, 1 if self.projector is None else 2)

    @torch.no_grad()
    def _estimate(self) -> None:
        settings, moments = self.model.settings, self.model.moments()
        assert moments.basis is not None
        distributions = self.model.estimator(moments)
        self._moments, self._basis = moments, moments.basis
        self._classes = distributions.all_classes().with_rank(_RANK)
        if distributions.synthetic is not None:
            with repeatable(settings, moments.mean.device):
                weights = fit_weights(distributions, settings)[len(moments.mean) :]
            self.synthetic = nn.Parameter(self.classifier.from_tangent(weights @ moments.basis.mT))

    def gradient_scale(self) -> Tensor:
        """A weight for all terms, at most 1, that suits them to a rate chosen for a linear head.

        The transform divides by the features' spread, so a small spread magnifies the gradient.
        """
        return (self.classifier.transform.spread() / _SPREAD).clamp(1e-4, 1)

    def take(self, features: Tensor) -> Tensor:
        """A step's features, as its terms are to read them."""
        if self.owned:
            self.classifier.observe(features)
        return features

    def weights(self) -> dict[str, Tensor | float]:
        """Of the terms, by their names."""
        settings, share = self.model.settings, self.gradient_scale() if self.owned else 1.0
        return {
            "cross_entropy": share,
            "augmentation": share * settings.augmentation_weight,
            "distillation": share * settings.distillation_weight,
        }

    def cross_entropy(self, features: Tensor, labels: Sequence[Tensor]) -> Tensor:
        """Over real, synthetic and virtual classes, from the `labels` of each batch."""
        head = self.classifier
        with full_precision(features.device):
            weights = head.to_tangent(torch.cat([head.weight, self.synthetic, self.targets.weight]))
            logits = head.distance_logits(head.transform(features), weights)
            parts = map(self.targets.losses, logits.split(list(map(len, labels))), labels)
            losses, counted = map(torch.cat, zip(*parts, strict=True))
        return losses.sum() / counted.sum().clamp_min(1)

    @property
    def augments(self) -> bool:
        return self._classes is not None and self.model.settings.augmentation_weight > 0

    def augmentation(self) -> Tensor:
        """The infinite-augmentation loss of some remembered and synthetic classes, at random."""
        head, known, settings = self.classifier, self.model.statistics.classes, self.model.settings
        assert self._classes is not None
        classes = self._rehearsed(self._classes)
        # The others' rows come first in this order. A mask would wait for the device.
        old = (head.classes[:, None] == known).any(1).byte()
        others = head.weight[old.argsort(stable=True)[: len(old) - len(known)]]
        weights = torch.cat([head.weight[rows_of(head.classes, known)], self.synthetic])
        order = torch.randperm(len(weights), device=weights.device)
        classes = classes.select(order[:_CLASSES])
        with full_precision(weights.device):
            scale = head.geometry[1] * LOSSES[settings.loss].steepness
            options = {"hard_negatives": settings.rivals, "draws": settings.draws}
            loss = augmentation_loss(settings.loss, classes, head.kappa, scale, **options)
            return loss(head.to_tangent(torch.cat([weights[order], others])) @ self._basis).mean()

    def _rehearsed(self, remembered: ClassNormals) -> ClassNormals:
        return remembered

    def distillation(self, features: Tensor, previous: Tensor) -> Tensor:
        """How far the features are from the previous network's, of the same inputs.

        Where the statistics can follow the drift and the weights are refitted, the features may
        move freely, so long as a learned linear map still recovers the previous ones (Fini et al.,
        "Self-Supervised Models are Continual Learners", CVPR 2022). Otherwise this is the mean
        geodesic distance.
        """
        embed = self.classifier.transform
        with full_precision(features.device):
            x, target = embed(features), embed(previous)
            if self.projector is None:
                return distance_at(x, target, self.classifier.kappa).mean()
            return self._stiffness * (x + x @ self.projector - target).square().sum(-1).mean()
