"""The paper's three stages, in which the classifier keeps the weights that training gives it.

`Settings(refit=False)` chooses them. The first stage trains on the base classes, the second
meta-trains the ODEs (see `core.learning`), and the third trains on each later experience.
"""

import torch
from torch import Tensor, nn

from hdfa_plugins._support import distributed
from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import rows_of, seeded
from hdfa_plugins.continual.consolidation import follow_drift
from hdfa_plugins.continual.ensemble import Drift
from hdfa_plugins.continual.procedure import Continual
from hdfa_plugins.continual.rehearsal import Rehearsal
from hdfa_plugins.continual.samples import Feed, Samples, read_all, spread_over
from hdfa_plugins.core.distributions import ClassNormals
from hdfa_plugins.core.estimators.paper import nearest_pairs
from hdfa_plugins.core.inner_loop import on_sphere
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.statistics import by_label, shuffled_places, within_classes
from hdfa_plugins.geometry.distances import distance_at

# A network that trains sharpens the logits by itself, and learns less from ones that start sharp.
_SCALE_WHILE_MOVING = 0.4
# The classifier's own SGD. These and the next two were chosen on held-out training samples.
_LEARNING_RATE = 0.012
_MOMENTUM = 0.9
# An old class's weight in the loss, against a new one's. Its exemplars are replayed as well.
_OLD_AGAINST_NEW = 0.5
_DISTILLATION_UNIT = 0.1  # so that one `distillation_weight` suits both ways of training
_RIDGE = 0.01  # of the mean squared norm; centred class means are never independent
_MOST_EXEMPLARS = 100  # a class, on average, that are read from a strategy's buffer


class PaperProcedure(Continual):
    """Trained weights depend on the feature transform, so it stays as training left it."""

    def __init__(
        self,
        feed: Feed,
        network: nn.Module,
        heads: tuple[str, ...],
        example: Tensor,
        settings: Settings,
    ) -> None:
        super().__init__(feed, network, heads, example, settings)
        if self.moves and self.settings.scale == settings.scale:  # unless the user's layer set it
            self.classifier.geometry[1] *= _SCALE_WHILE_MOVING

    def start_classes(self, data: Samples, ids: list[int]) -> None:
        if not ids:
            return
        assert data.labels is not None
        groups = by_label(data.labels)
        rows = torch.cat([groups[k][:_MOST_EXEMPLARS] for k in ids]).tolist()
        with self._repeatable():
            start_weights(self.trainer, *read_all(self.feed, [self.network], data, rows))
        distributed.broadcast(self.classifier.state_dict().values())

    def rehearsal(self, arriving: int) -> Rehearsal:
        with self._repeatable():
            rows = spread_over(len(self.exemplars), _MOST_EXEMPLARS * len(self.trainer.statistics))
            found = read_all(self.feed, [self.network], self.exemplars, rows) if rows else None
        return PaperRehearsal(self.trainer, self.owned, found, arriving)

    def _warm_start(self, data: Samples) -> None:
        """The old weights stay, and `start_classes` has set the new ones."""

    def _settle(self, model: Model, features: Tensor, is_trainer: bool) -> None:
        model.settle(features)

    def _follow(self, model: Model, before: Tensor, after: Tensor, labels: Tensor) -> Drift:
        return follow_drift(model, before, after, labels, recentre=False)

    def _refit(self, model: Model, untrained: Tensor) -> None:
        model.refit(only=untrained)

    @property
    def _keeps_first(self) -> bool:
        return False


@torch.no_grad()
def start_weights(model: Model, features: Tensor, labels: Tensor) -> None:
    """Point the weights of new classes at their means.

    An untrained network's means are nearly in one plane, and weights that start there teach it
    little. So those of the first classes are turned to be as nearly orthogonal as they can.
    """
    head, ids = model.classifier, labels.unique()
    if not head.settled:
        head.transform.observe(features, memory=0)
    means, _ = within_classes(head.transform(features), labels)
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
                x, rows = model.standardise(model.embed(features)) @ self._basis, by_label(labels)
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

    def distilled_rows(self, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """The old classes' samples, up to half of the batch. Counting them would wait for a GPU."""
        if not self._has_exemplars:
            return super().distilled_rows(labels)
        is_new = ~(labels[:, None] == self.model.statistics.classes).any(1)
        rows = is_new.byte().argsort(stable=True)[: (len(labels) + 1) // 2]
        return rows, is_new[rows] == is_new[rows[:1]]

    def take(self, features: Tensor) -> Tensor:
        """Only the network's gradient is weighted down: SGD would slow the weights too."""
        if not self.owned:
            return features
        return super().take(features).detach().lerp(features, self.gradient_scale().to(features))

    def weights(self) -> dict[str, Tensor | float]:
        settings = self.model.settings
        return {
            "cross_entropy": 1.0,
            "augmentation": settings.augmentation_weight * self.balance,
            "distillation": settings.distillation_weight
            * (1 if self.owned else self.gradient_scale()),
        }

    def _draw(self, seed: int) -> Tensor | None:
        """The places of a few exemplars of each class."""
        if self._pool is None:
            return None
        with seeded(seed, self._pool.device):
            places = shuffled_places(self._counts, self._pool.shape[1])
        return places[:, : self.model.settings.rehearse_from]

    @torch.no_grad()
    def _rehearsed(self, drawn: Tensor | None) -> ClassNormals:
        """The ODEs may reshape the classes, but not widen them on average.

        Wider ones speed up the inner loop that trained the ODEs. Here they would crowd out the
        new classes' real samples.
        """
        classes = super()._rehearsed(drawn)
        if self._pool is not None and drawn is not None:
            samples = self._pool.take_along_dim(drawn[..., None], 1)
            moments = self._moments.with_samples(samples, drawn < self._counts)
            classes = self.model.estimator(moments, self._pairs).all_classes()
        gain = (self._moments.spectrum.sum() / classes.variance().sum(-1).mean()).clamp_max(1)
        return classes._replace(
            diagonal=classes.diagonal * gain, factor=classes.factor * gain.sqrt()
        )

    def _distillation(self, x: Tensor, previous: Tensor, projector: Tensor | None) -> Tensor:
        """The squared geodesic distance. Unsquared, it is as steep near the target."""
        return _DISTILLATION_UNIT * distance_at(x, previous, self.classifier.kappa).square()

    def _on_sphere(self, weights: Tensor) -> Tensor:
        return self.classifier.from_tangent(on_sphere(self.classifier.to_tangent(weights)))
