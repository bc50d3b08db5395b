"""The paper's way to train a network: its classifier keeps the weights that training gives it."""

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import rows_of
from hdfa_plugins.continual.rehearsal import Rehearsal
from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.core.inner_loop import on_sphere
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.moments import by_label, shuffled_places, within_classes
from hdfa_plugins.core.synthesis import nearest_pairs
from hdfa_plugins.geometry.distances import distance_at

# A network that trains sharpens the logits by itself, and learns less from ones that start sharp.
SCALE_WHILE_MOVING = 0.4
_LEARNING_RATE, _MOMENTUM = 0.012, 0.9
# An old class's weight in the loss, against a new one's. Its exemplars are replayed as well.
_OLD_AGAINST_NEW = 0.5
_DISTILLATION_UNIT = 0.1  # so that one `distillation_weight` suits both ways of training
_RIDGE = 0.01  # of the mean squared norm; centred class means are never independent


@torch.no_grad()
def start_weights(model: Model, features: Tensor, labels: Tensor) -> None:
    """Point the weights of new classes at their means.

    An untrained network's means are nearly in one plane, and weights that start there teach it
    little. So those of the first classes are turned to be as nearly orthogonal as they can.
    """
    head, ids = model.classifier, labels.unique()
    if not head.settled:
        head.embedding.observe(features, memory=0)
    means, _ = within_classes(head.embedding(features), labels)
    if not len(model.statistics):
        left, sizes, right = torch.linalg.svd(means, full_matrices=False)
        means = left * sizes * (sizes**2 + _RIDGE * sizes.square().mean() + 1e-12).rsqrt() @ right
    new = ~torch.isin(ids, model.statistics.classes)
    head.weight[rows_of(head.classes, ids[new])] = head.from_tangent(on_sphere(means[new]))


class PaperRehearsal(Rehearsal):
    """The third stage. Each step estimates the old classes afresh, from a few of their exemplars.

    `exemplars` are their features and labels as the experience begins. If a class has none, the
    classes' statistics are rehearsed instead. `arriving` counts the experience's classes.
    """

    may_drift, distilled_batches = False, slice(-1, None)

    def __init__(
        self, model: Model, owned: bool, exemplars: tuple[Tensor, Tensor] | None, arriving: int
    ) -> None:
        super().__init__(model, owned, arriving)
        self.balance = _OLD_AGAINST_NEW * len(model.statistics) / arriving
        self.synthetic.data = self._on_sphere(self.synthetic.data)
        self._pool: Tensor | None = None
        self._has_exemplars, known = exemplars is not None, model.statistics.classes
        if self._classes is None or exemplars is None or not model.settings.rehearse_from:
            return
        features, labels = exemplars
        if torch.isin(known, labels).all():
            with full_precision(features.device):
                x, rows = model.place(model.embed(features)) @ self._basis, by_label(labels)
            groups = [x[rows[label]] for label in known.tolist()]
            self._pool = nn.utils.rnn.pad_sequence(groups, batch_first=True)
            self._counts = known.new_tensor([[len(group)] for group in groups])
            # Each synthetic weight stays with one pair, whichever exemplars are drawn.
            prototypes = self._classes.prototype[: len(known)]
            self._pairs = nearest_pairs(prototypes, model.settings.pairs)

    def optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, _LEARNING_RATE, _MOMENTUM, fused=True)

    @torch.no_grad()
    def constrain(self) -> None:
        for weights in (self.classifier.weight, self.synthetic, self.targets.weight):
            weights.copy_(self._on_sphere(weights))

    def distilled_rows(self, labels: Tensor) -> slice | Tensor:
        old = torch.isin(labels, self.model.statistics.classes)
        return old if self._has_exemplars and old.any() else slice(None)

    def take(self, features: Tensor) -> Tensor:
        """Only the network's gradient is weighted down: SGD would slow the weights too."""
        if not self.owned:
            return features
        return super().take(features).detach().lerp(features, self.gentleness().to(features))

    def weights(self) -> dict[str, Tensor | float]:
        settings = self.model.settings
        return {
            "cross_entropy": 1.0,
            "augmentation": settings.augmentation_weight * self.balance,
            "distillation": settings.distillation_weight * (1 if self.owned else self.gentleness()),
        }

    def _rehearsed(self, remembered: Classes) -> Classes:
        """The flows may reshape the classes, but not widen them on average.

        Wider ones speed up the inner loop that trained the flows. Here they would crowd out the
        new classes' real samples.
        """
        classes = remembered if self._pool is None else self._from_exemplars(self._pool)
        gain = (self._moments.spectrum.sum() / classes.variance().sum(-1).mean()).clamp_max(1)
        return classes._replace(
            diagonal=classes.diagonal * gain, factor=classes.factor * gain.sqrt()
        )

    @torch.no_grad()
    def _from_exemplars(self, pool: Tensor) -> Classes:
        shots = self.model.settings.rehearse_from
        places = shuffled_places(self._counts, pool.shape[1])[:, :shots]
        with full_precision(places.device):
            drawn = pool.take_along_dim(places[..., None], 1)
            moments = self._moments.from_own(drawn, places < self._counts)
            return self.model.estimator.estimate(moments, self._pairs).all_classes()

    def distillation(self, features: Tensor, previous: Tensor) -> Tensor:
        """The mean squared geodesic distance. Unsquared, its pull never eases near the target."""
        embed = self.classifier.embedding
        with full_precision(features.device):
            gaps = distance_at(embed(features), embed(previous), self.classifier.kappa)
        return _DISTILLATION_UNIT * gaps.square().mean()

    def _on_sphere(self, weights: Tensor) -> Tensor:
        return self.classifier.from_tangent(on_sphere(self.classifier.to_tangent(weights)))
