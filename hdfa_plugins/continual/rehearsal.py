"""The losses of one training step, while a network learns new classes.

Old classes are rehearsed through their distributions, as in IL2A (Zhu et al., "Class-Incremental
Learning via Dual Augmentation", NeurIPS 2021). The numbers here were chosen on held-out training
images.
"""

import math
import uuid
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.cuda_graphs import replayed_loss
from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import rows_of, seeded
from hdfa_plugins._support.torch_internals import on_host
from hdfa_plugins.continual.targets import Targets
from hdfa_plugins.core.distributions import ClassNormals
from hdfa_plugins.core.inner_loop import fit_weights, repeatable, replays
from hdfa_plugins.core.losses import LOSSES, Objective, augmentation_loss
from hdfa_plugins.core.model import Model
from hdfa_plugins.geometry.distances import distance_at

_TERMS = ("cross_entropy", "augmentation", "distillation")
# The refit after the experience uses every class at full rank; a single step need not.
_RANK = 16
_CLASSES_ON_A_CPU = 48  # at most, in one step
_CLASSES_ON_A_GPU = 256
_LEARNING_RATE = 3e-3  # of Adam, for the weights that the user's optimiser lacks
# Distillation through a map is the stiffer, the more old classes there are for each that arrives.
# It is loose only where a first network guards what that loses.
_STIFFNESS = 0.12
_LOOSEST = 0.3
_STIFFEST = 2.0
_SPREAD = 8.0  # About that of a batch-normalised network's features.


class Distilled(NamedTuple):
    """Some of a step's samples, with their features by the previous network."""

    rows: Tensor  # (K,)
    previous: Tensor  # (K, d)
    counted: Tensor | None = None  # (K,) booleans, if not all count


class Group(NamedTuple):
    """The classes that one step rehearses. The groups take turns."""

    classes: Tensor  # their places among the remembered and the synthetic ones
    weights: Tensor  # the places of their weights, and then of those of all other classes
    loss: Objective | None  # where it is the same at every step


class Rehearsal:
    """The remembered classes' distributions, estimated once and rehearsed at every step.

    Synthetic classes have weights here and not in the classifier, which never predicts them. The
    classifier is `owned` unless it is a layer of the user's network. `basis` is its last fit's.
    """

    may_drift = True  # whether the weights are refitted afterwards, so that features may move
    distilled_batches = slice(None)  # of the strategy's batch and, if run apart, the exemplars'

    def __init__(
        self, model: Model, owned: bool, arriving: int, basis: Tensor | None = None
    ) -> None:
        self.model, self.classifier, self.owned = model, model.classifier, owned
        self.synthetic = nn.Parameter(self.classifier.weight.detach()[:0].clone())
        self.targets, self._name = Targets(self.classifier), uuid.uuid4()
        self._classes: ClassNormals | None = None
        self._groups: list[Group] = []
        self._weight_vectors: dict[tuple[str, ...], Tensor] = {}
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
                self._estimate(basis)

    def __getstate__(self) -> dict[str, object]:
        """The groups' losses are functions, which a copy makes anew."""
        return vars(self) | {"_groups": []}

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

    def distilled_rows(self, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The samples of a batch that the distillation needs, and which count if not all do."""
        stride = 1 if self.projector is None else 2
        return torch.arange(0, len(labels), stride, device=labels.device), None

    def losses(
        self,
        step: int,
        seed: int,
        features: Tensor,
        labels: Sequence[Tensor],
        distilled: Distilled | None,
    ) -> tuple[list[str], Tensor]:
        """The terms' names, and a vector of their weighted sum followed by each term alone.

        There is a cross-entropy if there are `labels`, which are those of each batch among the
        `features`. `seed` serves whatever this `step` draws.
        """
        head, wanted = self.classifier, (bool(labels), self.augments, distilled is not None)
        if not (names := list(compress(_TERMS, wanted))):
            return names, features.new_zeros(0)
        with full_precision(features.device):
            features, settled = self.take(features), bool(on_host(head.settled))
            # Until it settles, the transform's tensors are new at every step, and no graph's.
            features = features if settled else head.transform(features)
            turn = step % len(self._grouped()) if self.augments else None
            stored = torch.cat([head.weight, self.synthetic, self.targets.weight])
            changing = features, tuple(labels), distilled, stored, self.projector, self._draw(seed)
            inputs = self._weight_vector(tuple(names), settled), *changing
            terms = partial(self._terms, turn, settled, seed)
            if not replays(self.model.settings, features):
                return names, terms(*inputs)
            fixed = head.buffers() if settled else [head.geometry]
            reads = *fixed, *self.targets.tensors()
            return names, replayed_loss((self._name, turn, settled), terms, *inputs, reads=reads)

    def _terms(
        self,
        turn: int | None,
        embeds: bool,
        seed: int,
        term_weights: Tensor,
        features: Tensor,
        labels: Sequence[Tensor],
        distilled: Distilled | None,
        stored: Tensor,
        projector: Tensor | None,
        drawn: Tensor | None,
    ) -> Tensor:
        """All that changes between steps comes in as an argument, so a CUDA graph can replay it."""
        head, terms = self.classifier, []
        weights, previous = head.to_tangent(stored), None
        if distilled is not None:
            both = head.transform(torch.cat([features, distilled.previous]))
            x, previous = both[: len(features)], both[len(features) :].detach()
        else:
            x = head.transform(features) if embeds else features
        if labels:
            terms.append(self.cross_entropy(x, weights, labels))
        if turn is not None:
            terms.append(self._augmentation(self._groups[turn], weights, drawn, seed))
        if distilled is not None and previous is not None:
            gaps = self._distillation(x.index_select(0, distilled.rows), previous, projector)
            counted = distilled.counted
            terms.append(gaps.mean() if counted is None else (gaps * counted).sum() / counted.sum())
        values = torch.stack(terms)
        return torch.cat([(values @ term_weights)[None], values.detach()])

    @torch.no_grad()
    def _estimate(self, basis: Tensor | None) -> None:
        settings, moments = self.model.settings, self.model.moments(basis=basis)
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

    def _weight_vector(self, names: tuple[str, ...], settled: bool) -> Tensor:
        if not settled or names not in self._weight_vectors:
            weights, one = self.weights(), torch.ones_like(self.classifier.temperature)
            self._weight_vectors[names] = torch.stack([one * weights[name] for name in names])
        return self._weight_vectors[names]

    def cross_entropy(self, x: Tensor, weights: Tensor, labels: Sequence[Tensor]) -> Tensor:
        """Of transformed features, against the real, synthetic and virtual classes' weights."""
        logits = self.classifier.distance_logits(x, weights)
        parts = map(self.targets.losses, logits.split(list(map(len, labels))), labels)
        losses, counted = map(torch.cat, zip(*parts, strict=True))
        return losses.sum() / counted.sum().clamp_min(1)

    @property
    def augments(self) -> bool:
        return self._classes is not None and self.model.settings.augmentation_weight > 0

    def _augmentation(
        self, group: Group, weights: Tensor, drawn: Tensor | None, seed: int
    ) -> Tensor:
        """The infinite-augmentation loss of a group of remembered and synthetic classes."""
        if self.model.settings.loss == "sampled":
            with seeded(seed, weights.device):
                loss = self._bound(group.classes, drawn)
        else:
            loss = group.loss or self._bound(group.classes, drawn)
        return loss(weights.index_select(0, group.weights) @ self._basis).mean()

    def _bound(self, places: Tensor, drawn: Tensor | None) -> Objective:
        head, settings = self.classifier, self.model.settings
        classes = self._rehearsed(drawn).select(places)
        scale = head.geometry[1] * LOSSES[settings.loss].steepness
        options = {"hard_negatives": settings.rivals, "draws": settings.draws}
        return augmentation_loss(settings.loss, classes, head.kappa, scale, **options)

    @torch.no_grad()
    def _grouped(self) -> list[Group]:
        """Every class meets all weights, so it does not matter which classes share a group."""
        head, known = self.classifier, self.model.statistics.classes
        every = torch.arange(len(head.classes) + len(self.synthetic), device=known.device)
        if self._groups and len(self._groups[0].weights) == len(every):
            return self._groups
        of_classes = torch.cat([rows_of(head.classes, known), every[len(head.classes) :]])
        most = _CLASSES_ON_A_CPU if known.is_cpu else _CLASSES_ON_A_GPU
        count, self._groups = math.ceil(len(of_classes) / most), []
        is_fixed = self._draw(0) is None and self.model.settings.loss != "sampled"
        for places in (every[start : len(of_classes) : count] for start in range(count)):
            own = of_classes[places]
            order = torch.cat([own, every[~torch.isin(every, own)]])
            self._groups.append(
                Group(places, order, self._bound(places, None) if is_fixed else None)
            )
        return self._groups

    def _draw(self, seed: int) -> Tensor | None:
        """Whatever a step draws for `_rehearsed`."""
        return None

    def _rehearsed(self, drawn: Tensor | None) -> ClassNormals:
        assert self._classes is not None
        return self._classes

    def _distillation(self, x: Tensor, previous: Tensor, projector: Tensor | None) -> Tensor:
        """How far each transformed feature is from the previous network's, of the same input.

        Where the statistics can follow the drift and the weights are refitted, the features may
        move freely, so long as a learned linear map still recovers the previous ones (Fini et al.,
        "Self-Supervised Models are Continual Learners", CVPR 2022). Otherwise this is the geodesic
        distance.
        """
        if projector is None:
            return distance_at(x, previous, self.classifier.kappa)
        return self._stiffness * torch.addmm(x - previous, x, projector).square().sum(-1)
