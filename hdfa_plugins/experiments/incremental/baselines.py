"""The classifiers of frozen features that HDFA is measured against."""

from functools import partial
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import FeCAMClassifier, NCMClassifier
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader

from hdfa_plugins._support.devices import full_precision, identity_like, in_float64, like
from hdfa_plugins._support.modules import evaluating
from hdfa_plugins.core.statistics import by_label

_MANY_SHOTS = 100  # From so many samples a class, the settings for full classes apply.


def own_weight(shots: int) -> float:
    """Of a class's own covariance in `GaussianClassifier`."""
    return 0.2 * min(1, shots / _MANY_SHOTS)


def shrinkage(shots: int) -> float:
    """FeCAM's: 1 for full classes, as in its paper. For five shots, 10 validates above its 100."""
    return min(10, max(1, _MANY_SHOTS / shots))


class ClassMoments(dict[int, tuple[int, Tensor, Tensor]]):
    """Each class's count, mean and scatter, over all the experiences in which it has come."""

    def add(self, features: Tensor, labels: Tensor) -> list[int]:
        """Take in (N, d) features by the update of Chan et al. (1979), and give their classes."""
        groups = by_label(labels)
        for label, rows in groups.items():
            count, mean = len(rows), features[rows].mean(0)
            scatter = (features[rows] - mean).mT @ (features[rows] - mean)
            if label in self:
                earlier, earlier_mean, earlier_scatter = self[label]
                step, share = mean - earlier_mean, count / (count + earlier)
                scatter += earlier_scatter + earlier * share * step.outer(step)
                count, mean = count + earlier, earlier_mean + share * step
            self[label] = count, mean, scatter
        return list(groups)


class NearestMean(NCMClassifier):
    """Avalanche's classifier. Its own update would give two returning samples half of the mean."""

    def __init__(self) -> None:
        super().__init__()
        self.sums: dict[int, Tensor] = {}

    def learn(self, features: Tensor, labels: Tensor) -> None:
        for label, rows in by_label(labels).items():
            self.sums[label] = self.sums.get(label, 0) + normalize(features[rows]).sum(0)
        means = {label: normalize(total, dim=0) for label, total in self.sums.items()}
        self.update_class_means_dict(means, momentum=1)


class RowwiseFeCAM(FeCAMClassifier):
    """Avalanche's FeCAM with the same scores, without its samples × samples matrix.

    `tukey` is for features that are never negative. Others may have a nearly constant sum, and
    FeCAM's off-diagonal shrinkage would make their covariance singular, so they get none.
    `centred` features sum to zero. FeCAM's unit norm moves their means far, and is left out.
    """

    def __init__(self, tukey: bool = True, centred: bool = False, shrink: float = 1.0) -> None:
        super().__init__(tukey=tukey, shrink1=shrink, shrink2=float(tukey))
        self.centred, self.moments = centred, ClassMoments()

    def learn(self, features: Tensor, labels: Tensor) -> None:
        ids = self.moments.add(self.apply_transforms(features), labels)
        covariances = {k: self.moments[k][2] / (self.moments[k][0] - 1) for k in ids}
        self.replace_class_means_dict(self.class_means_dict | {k: self.moments[k][1] for k in ids})
        self.replace_class_cov_dict(self.class_cov_dict | self.apply_cov_transforms(covariances))

    def apply_transforms(self, features: Tensor) -> Tensor:
        return features.clamp_min(0) ** self.tukey1 if self.tukey else features

    @torch.no_grad()
    def forward(self, features: Tensor) -> Tensor:
        x, identity = self.apply_transforms(features), identity_like(features.shape[1], features)
        place = (lambda vectors: vectors) if self.centred else partial(normalize, dim=-1)
        scores = x.new_full((len(x), self.max_class + 1), -torch.inf)
        for label, mean in self.class_means_dict.items():
            offsets, cov = place(x) - place(mean), self.class_cov_dict[label]
            # A constant feature, or a class of one sample, leaves NaN where Avalanche divides.
            precision = torch.linalg.inv(torch.where(cov.isfinite(), cov, identity))
            scores[:, label] = -(offsets @ precision * offsets).sum(1)
        return scores


class GaussianClassifier(nn.Module):
    """A full-covariance Gaussian per class, in flat space, on centred unit-norm features.

    Σ = own · Σ_class + (1 − own) · Σ_pooled + ridge · mean eigenvalue · I. The defaults, with
    the log-determinant's weight, were chosen on the held-out data that chose HDFA's.
    """

    def __init__(
        self, classes: int, own: float = 0.2, ridge: float = 0.2, log_det: float = 0.0
    ) -> None:
        super().__init__()
        self.classes, self.own, self.ridge, self.log_det = classes, own, ridge, log_det
        self.centre: Tensor | None = None
        self.moments = ClassMoments()

    def learn(self, features: Tensor, labels: Tensor) -> None:
        if self.centre is None:
            self.centre = features.mean(0)
        self.moments.add(normalize(features - self.centre), labels)

    def forward(self, features: Tensor) -> Tensor:
        assert self.centre is not None
        x = normalize(features - self.centre)
        counts, _, scatters = zip(*self.moments.values(), strict=True)
        pooled = sum(scatters[1:], scatters[0]) / max(1, sum(counts) - len(counts))
        floor = (self.ridge * pooled.diagonal().mean() + 1e-8) * identity_like(len(pooled), x)
        scores = x.new_full((len(x), self.classes), -torch.inf)
        for label, (count, mean, scatter) in self.moments.items():
            root = torch.linalg.cholesky(
                self.own * scatter / max(1, count - 1) + (1 - self.own) * pooled + floor
            )
            white = torch.linalg.solve_triangular(root.mT, x - mean, upper=True, left=False)
            scores[:, label] = (
                -white.square().sum(1) / 2 - self.log_det * root.diagonal().log().sum()
            )
        return scores.log_softmax(1).clamp_min(-1000)


class RandomRidge(nn.Module):
    """Ridge regression to one-hot labels, from a fixed random ReLU layer. It never forgets.

    This is the head of RanPAC (McDonnell et al., 2023) and of ACIL (Zhuang et al., 2022), whose
    recursion gives the same weights. ACIL fixes the `ridge`, here in units of the Gram matrix's
    mean diagonal. Without one, it is chosen as RanPAC does, anew on a held-out fifth of each
    experience, unless its classes are too small for that.
    A class of n samples counts n^(1 − balance): without that, scarce classes are never predicted.
    Samples of a class that returns weigh as their share of all its samples so far.
    """

    RIDGES = (1e-3, 1e-2, 0.1, 1.0, 10.0)

    def __init__(
        self, dim: int, classes: int, ridge: float | None, balance: float, width: int = 4096
    ) -> None:
        super().__init__()
        self.ridge, self.balance, width = ridge, balance, min(width, 64 * dim)
        self.projection = nn.Buffer(torch.randn(dim, width) / dim**0.5)
        self.gram, self.targets = (
            nn.Buffer(torch.zeros(width, width)),
            nn.Buffer(torch.zeros(width, classes)),
        )
        self.counts = nn.Buffer(torch.zeros(classes))
        self.weight: Tensor | None = None
        self._chooses = ridge is None

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.counts.add_(labels.bincount(minlength=len(self.counts)))
        weights = self.counts[labels] ** -self.balance
        self._add(self.gram, self.targets, features, labels, weights)
        if self._chooses and (self.ridge is None or labels.bincount()[labels].median() >= 10):
            self.ridge = self._best_ridge(features, labels, weights)
        assert self.ridge is not None
        self.weight = self.solve(self.ridge)

    def _best_ridge(self, features: Tensor, labels: Tensor, weights: Tensor) -> float:
        """From this experience alone."""
        held = torch.arange(len(labels), device=labels.device) % 5 == 4
        gram, targets = torch.zeros_like(self.gram), torch.zeros_like(self.targets)
        self._add(gram, targets, features[~held], labels[~held], weights[~held])
        hidden = (features[held] @ self.projection).relu()
        wanted = nn.functional.one_hot(labels[held], targets.shape[1])
        errors = {r: (hidden @ _solved(gram, targets, r) - wanted).norm() for r in self.RIDGES}
        return min(errors, key=errors.__getitem__) * float(gram.trace() / self.gram.trace())

    def solve(self, ridge: float) -> Tensor:
        return _solved(self.gram, self.targets, ridge)

    def forward(self, features: Tensor) -> Tensor:
        assert self.weight is not None
        scores = (features @ self.projection).relu() @ self.weight
        return scores.masked_fill(~self.targets.any(0), -1000)

    def _add(
        self, gram: Tensor, targets: Tensor, features: Tensor, labels: Tensor, weights: Tensor
    ) -> None:
        for x, y, w in zip(*(t.split(4096) for t in (features, labels, weights)), strict=True):
            hidden = (x @ self.projection).relu()
            gram.addmm_(hidden.mT, hidden * w[:, None])
            targets.index_add_(1, y, hidden.mT * w)


def _solved(gram: Tensor, targets: Tensor, ridge: float) -> Tensor:
    gram = in_float64(gram).clone()
    gram.diagonal().add_(ridge * gram.diagonal().mean() + 1e-12)
    return like(torch.cholesky_solve(in_float64(targets), torch.linalg.cholesky(gram)), targets)


class CalibratedMeans(nn.Module):
    """TEEN (Wang et al., 2023): the cosine to class means, with new ones drawn to the base ones.

    A new mean p becomes own · p + (1 − own) u, for the unit vector u along
    Σ_b softmax_b(sharpness · cos(p, p_b)) p_b.
    """

    def __init__(self, dim: int, classes: int, own: float, sharpness: float) -> None:
        super().__init__()
        self.own, self.sharpness = own, sharpness
        self.sums, self.means = (nn.Buffer(torch.zeros(classes, dim)) for _ in range(2))
        self.base: Tensor | None = None  # the ids of the first experience's classes

    def learn(self, features: Tensor, labels: Tensor) -> None:
        self.base = labels.unique() if self.base is None else self.base
        means = normalize(self.sums.index_add_(0, labels, features))
        base = means[self.base]
        drawn = normalize((self.sharpness * means @ base.mT).softmax(1) @ base)
        self.means[:] = normalize(self.own * means + (1 - self.own) * drawn) * means.any(1, True)
        self.means[self.base] = base

    def forward(self, features: Tensor) -> Tensor:
        scores = normalize(features) @ self.means.mT
        return scores.masked_fill(~self.means.any(1), -1000)


class Update(SupervisedPlugin):
    """Gives each experience's features to the classifier's `learn`."""

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        features, labels = experience_features(strategy, strategy.model.feature_extractor)
        with full_precision(features.device):
            strategy.model.eval_classifier.learn(features, labels)


def experience_features(strategy: Any, backbone: nn.Module) -> tuple[Tensor, Tensor]:
    """The features and labels of the strategy's present experience, without augmentation."""
    device, loader = strategy.device, DataLoader(strategy.experience.dataset.eval(), 256)
    with evaluating(backbone):
        rows = [(backbone(x.to(device)).float(), y.to(device)) for x, y, *_ in loader]
    features, labels = map(torch.cat, zip(*rows, strict=True))
    return features, labels
