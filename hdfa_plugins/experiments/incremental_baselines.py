"""The classifiers of frozen features that HDFA is measured against."""

from functools import partial
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import FeCAMClassifier
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader

from hdfa_plugins._support.modules import evaluating
from hdfa_plugins.method.classifier import ABSENT


class RowwiseFeCAM(FeCAMClassifier):
    """Avalanche's FeCAM with the same scores, without its samples × samples matrix.

    `centred` features sum to zero. FeCAM's off-diagonal shrinkage makes their covariance singular,
    and its unit norm moves their means far, so both are left out for them.
    """

    def __init__(self, tukey: bool = True, centred: bool = False) -> None:
        super().__init__(tukey=tukey, shrink2=0.0 if centred else 1.0)
        self.centred = centred

    def apply_transforms(self, features: Tensor) -> Tensor:
        return features.clamp_min(0) ** self.tukey1 if self.tukey else features

    @torch.no_grad()
    def forward(self, features: Tensor) -> Tensor:
        x, identity = self.apply_transforms(features), torch.eye(features.shape[1]).to(features)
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
        self.moments: dict[int, tuple[int, Tensor, Tensor]] = {}

    def learn(self, features: Tensor, labels: Tensor) -> None:
        if self.centre is None:
            self.centre = features.mean(0)
        for label in labels.unique().tolist():
            x = normalize(features[labels == label] - self.centre)
            self.moments[label] = len(x), x.mean(0), (x - x.mean(0)).mT @ (x - x.mean(0))

    def forward(self, features: Tensor) -> Tensor:
        assert self.centre is not None
        x = normalize(features - self.centre)
        counts, _, scatters = zip(*self.moments.values(), strict=True)
        pooled = sum(scatters[1:], scatters[0]) / max(1, sum(counts) - len(counts))
        floor = (self.ridge * pooled.diagonal().mean() + 1e-8) * torch.eye(len(pooled)).to(x)
        scores = x.new_full((len(x), self.classes), -torch.inf)
        for label, (count, mean, scatter) in self.moments.items():
            root = torch.linalg.cholesky(
                self.own * scatter / max(1, count - 1) + (1 - self.own) * pooled + floor
            )
            white = torch.linalg.solve_triangular(root.mT, x - mean, upper=True, left=False)
            scores[:, label] = (
                -white.square().sum(1) / 2 - self.log_det * root.diagonal().log().sum()
            )
        return scores.log_softmax(1).clamp_min(ABSENT)


class GaussianUpdate(SupervisedPlugin):
    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        model, loader = strategy.model, DataLoader(strategy.experience.dataset.eval(), 256)
        with evaluating(model):
            rows = [
                (model.feature_extractor(x.to(strategy.device)), y.to(strategy.device))
                for x, y, *_ in loader
            ]
        model.eval_classifier.learn(*(torch.cat(column) for column in zip(*rows, strict=True)))
