"""HDFA as the loss of an ordinary training loop, with running class statistics."""

import math
import warnings

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import check_finite
from hdfa_plugins.core.distributions import ClassNormals, wrap
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.losses import augmentation_loss
from hdfa_plugins.core.statistics import centred

_KEPT = 32  # features of each class, for its covariance
_MOST_SYNTHETIC = 200  # classes, whose 19,900 pairs each need a logit
_PATIENCE = 100  # steps, after which weights that are still zero get a warning


class HDFALoss(nn.Module):
    """Stands in for a network's last linear layer and its cross-entropy.

    Each feature x of class y counts as infinitely many samples x ⊕ exp₀(v), with v ~ N(0, strength
    · Σ_y), through the geodesic closed form, as ISDA does in flat space (Wang et al., 2019).
    Σ_y is the covariance of the class's wrapped normal,
    from 32 features spread evenly over all that it has had. (With the latest 32, the penalty grows
    as fast as the features separate, and the network underfits.) With `synthetic`, each pair of
    classes has a class of its own, which is never predicted. Its samples are the midpoints of its
    parents' features, and its weight is the midpoint of their weights, so that the parents learn
    from them.

    The loss has parameters: give them to the optimiser. `classifier` gives the logits. In eval
    mode the loss is plain cross-entropy, and the statistics stay as they are.

    The augmentation shortens the weights, so it wants about three times the rate that suits
    `strength=0`. For features of very few dimensions, start from `HDFALoss(4, 100, strength=0,
    curvature=-1, scale=3)`, with SGD at a rate of 1. `synthetic` takes up to 200 classes and needs
    shuffled batches. Each call checks its labels and features, which synchronises with a GPU.

    Args:
        in_features: The width of the features.
        num_classes: Labels run from 0 to one less than this.
        strength: The multiple of a class's covariance that its samples are augmented by.
        synthetic: Whether each pair of classes gets a class between them.
        curvature: Of the ball; negative.
        scale: Of the logits.

    Example:
        >>> criterion = HDFALoss(16, 3)
        >>> features, labels = torch.randn(12, 16), torch.arange(12) % 3
        >>> criterion(features, labels).backward()
        >>> criterion.eval().classifier(features).shape
        torch.Size([12, 3])
    """

    recent: Tensor  # (C, kept, d): an even sample of each class's tangent vectors so far
    seen: Tensor  # (C,)

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        strength: float = 3.0,
        synthetic: bool = False,
        curvature: float = -0.1,
        scale: float = 10.0,
    ) -> None:
        super().__init__()
        if in_features < 1 or num_classes < 2:
            raise ValueError(
                f"HDFALoss needs at least 1 feature and 2 classes, but was given {in_features} and "
                f"{num_classes}."
            )
        if not (math.isfinite(strength) and strength >= 0):
            raise ValueError(f"strength must be zero or more, but it is {strength}.")
        if synthetic and num_classes > _MOST_SYNTHETIC:
            raise ValueError(
                f"Each pair of classes gets a logit, so synthetic=True takes at most "
                f"{_MOST_SYNTHETIC} classes, not {num_classes}. Set synthetic=False."
            )
        self.strength, self._synthetic, self._calls = strength, synthetic, 0
        self.classifier = HyperbolicClassifier(
            in_features, num_classes, curvature=curvature, scale=scale, readout="distance"
        )
        self.register_buffer("recent", torch.zeros(num_classes, _KEPT, in_features))
        self.register_buffer("seen", torch.zeros(num_classes, dtype=torch.long))

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean loss of (N, in_features) features, with (N,) labels that count from 0."""
        self._check(features, labels)
        head, labels = self.classifier, labels.long()
        if not self.training:
            return nn.functional.cross_entropy(head(features), labels)
        self._warn_if_stuck()
        with full_precision(features.device):
            features = features.to(head.weight.dtype)
            head.observe(features)
            weights = head.to_tangent(head.weight)
            if self._synthetic:
                pairs = torch.tril_indices(len(weights), len(weights), -1, device=weights.device)
                weights = torch.cat([weights, weights[pairs].mean(0)])
            losses = [self._augmented(head.transform(features), labels, weights)]
            if self._synthetic:
                losses.append(self._midpoints(features, labels, weights))
            return torch.cat(losses).mean()

    def _augmented(self, x: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Each sample's loss, (N,).

        The closed form pairs row j with weight j. So the batch is dealt into layers that hold one
        sample of each class present, and those classes' weights go first.
        """
        present, column, counts = labels.unique(return_inverse=True, return_counts=True)
        layer = nn.functional.one_hot(column).cumsum(0).gather(1, column[:, None])[:, 0] - 1
        self._remember(x, labels, layer)
        head = self.classifier
        if not self.strength:
            return nn.functional.cross_entropy(
                head.distance_logits(x, weights), labels, reduction="none"
            )
        grid = labels.new_zeros(int(counts.max()), len(present))  # Gaps repeat sample 0, unused.
        grid[layer, column] = torch.arange(len(x), device=x.device)
        absent = labels.new_ones(len(weights)).index_fill(0, present, 0)
        classes = self._normals(present)._replace(prototype=x[grid])
        loss = augmentation_loss("geodesic", classes, head.kappa, head.geometry[1])
        return loss(weights[absent.argsort(stable=True)])[layer, column]

    @torch.no_grad()
    def _remember(self, x: Tensor, labels: Tensor, place: Tensor) -> None:
        """Reservoir sampling (Vitter, 1985). A sample is number `place` of its class in the batch.

        Number n of all takes slot ⌊u (n + 1)⌋, if there is one, with u uniform. The count so far
        seeds u, so that a resumed run draws the same and the user's random state is left alone.
        """
        number = self.seen[labels] + place
        generator = torch.Generator().manual_seed(int(self.seen.sum()))
        u = torch.rand(len(x), generator=generator, device="cpu")
        slot = number.where(number < _KEPT, (u.to(x.device) * (number + 1)).long())
        rows, wanted = torch.arange(len(x), device=x.device), slot < _KEPT
        last = labels.new_full((len(self.seen) * _KEPT,), -1)
        last.scatter_reduce_(0, (labels * _KEPT + slot)[wanted], rows[wanted], "amax")
        self.recent.flatten(0, 1)[last >= 0] = x[last[last >= 0]]
        self.seen += labels.bincount(minlength=len(self.seen))

    def _normals(self, ids: Tensor) -> ClassNormals:
        """The classes' wrapped normals, with μ = 0 and Σ times the strength."""
        filled = torch.arange(_KEPT, device=ids.device) < self.seen[ids, None]
        count, mean, deviations = centred(self.recent[ids], filled)
        factor, zero = deviations * (count - 1).clamp_min(1).rsqrt()[..., None], 0 * mean
        classes = wrap(mean, zero, factor, self.classifier.kappa)
        return classes._replace(mean=zero, factor=classes.factor * self.strength**0.5)

    def _midpoints(self, features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """The loss of each sample's midpoint with the one before it, where their classes differ."""
        low, high = torch.stack([labels, labels.roll(1)]).aminmax(dim=0)
        pair = len(self.seen) + high * (high - 1) // 2 + low
        x = self.classifier.transform((features + features.roll(1, 0)) / 2)
        logits, differ = self.classifier.distance_logits(x, weights), low < high
        return nn.functional.cross_entropy(logits[differ], pair[differ], reduction="none")

    def _check(self, features: Tensor, labels: Tensor) -> None:
        classes, _, dim = self.recent.shape
        if features.shape[1:] != (dim,) or labels.shape != features.shape[:1] or not len(labels):
            raise ValueError(
                f"HDFALoss takes (N, {dim}) features and (N,) labels with N ≥ 1, but got "
                f"{tuple(features.shape)} and {tuple(labels.shape)}. Pass what the last linear "
                "layer took, not the logits."
            )
        if labels.is_floating_point() or int(labels.min()) < 0 or int(labels.max()) >= classes:
            raise ValueError(
                f"Labels must be integers from 0 to {classes - 1}, but these are {labels.dtype} "
                f"from {labels.min().item()} to {labels.max().item()}. Renumber them, or raise "
                "num_classes."
            )
        check_finite(features, "The features", "Check the data, or lower the learning rate.")

    def _warn_if_stuck(self) -> None:
        # Weights that stay at zero pass no gradient to the network either.
        self._calls += 1
        if self._calls == _PATIENCE and not self.classifier.weight.any():
            warnings.warn(
                f"HDFALoss's weights have not moved in {_PATIENCE} steps, so nothing is learned. "
                "Give its parameters() to the optimiser along with the network's.",
                stacklevel=2,
            )
