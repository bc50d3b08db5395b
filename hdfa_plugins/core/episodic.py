"""The learner for few-shot and open-set episodes, on features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins.core.estimator import Estimator
from hdfa_plugins.core.metric import BaseMetric
from hdfa_plugins.core.rejection import Rejector, auroc, cues_of, ranking_loss
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.geometry._numerics import full_precision

UNKNOWN = -1
SHRINKAGES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0)
_BOOSTS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5)


class Batch(NamedTuple):
    """Episodes of features. The leading dimensions are optional."""

    support: Tensor  # (..., ways, shots, d)
    query: Tensor  # (..., Q, d)
    labels: Tensor  # (..., Q): the way of each query, or UNKNOWN
    kept: Tensor | None = None  # (..., base classes): False for those that are in the episode
    mask: Tensor | None = None  # (..., ways, shots): False where the support is padding


class Scores(NamedTuple):
    logits: Tensor  # (..., Q, ways)
    unknown: Tensor  # (..., Q): higher for a query of no known class


class _Pass(NamedTuple):
    logits: Tensor  # (..., Q, ways + synthetic)
    cues: Tensor
    penalty: Tensor


class EpisodicLearner(nn.Module):
    """Base metric, estimator and unknown score. A query's result depends on no other query.

    Use it in this order: `metric.fit` on base features, `choose_metric` on validation episodes,
    `meta_train` on `loss` and `validate`, and for open sets `calibrate`.
    """

    def __init__(self, dim: int, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.metric = BaseMetric(dim)
        self.estimator = Estimator(dim, settings)
        self.rejector = Rejector()

    def forward(
        self,
        support: Tensor,
        query: Tensor,
        mask: Tensor | None = None,
        trace: list[Tensor] | None = None,
    ) -> Scores:
        result = self._run(support, query, None, mask, trace)
        return Scores(result.logits[..., : support.shape[-3]], self.rejector(result.cues))

    def loss(self, batch: Batch) -> Tensor:
        """Query cross-entropy over real and synthetic classes + β R + a ranking loss for unknowns."""
        result = self._run(batch.support, batch.query, batch.kept, batch.mask)
        entropy = nn.functional.cross_entropy(
            result.logits.flatten(0, -2), batch.labels.flatten(), ignore_index=UNKNOWN
        )
        ranking = ranking_loss(self.rejector(result.cues), batch.labels == UNKNOWN)
        return entropy + ranking + self.settings.hierarchy_weight * result.penalty.mean()

    @torch.no_grad()
    def validate(self, batches: Sequence[Batch]) -> float:
        """Accuracy, plus AUROC where there are unknown queries."""
        return _merit([self(b.support, b.query, b.mask) for b in batches], batches)

    @torch.no_grad()
    def choose_metric(self, batches: Sequence[Batch]) -> None:
        """Set the shrinkage, then the boost, by how the nearest class mean does with each."""

        def merit(shrinkage: float, boost: float) -> float:
            self.metric.adjust(shrinkage, boost)
            return _merit([self._nearest_mean(batch) for batch in batches], batches)

        shrinkage, boost = 1e6, 0.0
        if self.settings.whiten:
            shrinkage = max(SHRINKAGES, key=lambda value: merit(value, 0.0))
            boost = max(_BOOSTS, key=lambda value: merit(shrinkage, value))
        self.metric.adjust(shrinkage, boost)

    @torch.no_grad()
    def calibrate(self, batches: Sequence[Batch], false_rejection: float = 0.05) -> None:
        """Weigh the unknown score's cues and set its threshold, on validation episodes."""
        cues = [self._run(b.support, b.query, None, b.mask).cues for b in batches]
        self.rejector.calibrate(cues, [b.labels == UNKNOWN for b in batches], false_rejection)

    def _embed(self, support: Tensor, query: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor]:
        ways, shots = support.shape[-3:-1]
        both = self.metric(torch.cat([support.flatten(-3, -2), query], -2), kept)
        return both[..., : ways * shots, :].unflatten(-2, (ways, shots)), both[
            ..., ways * shots :, :
        ]

    def _nearest_mean(self, batch: Batch) -> Scores:
        support, query = self._embed(batch.support, batch.query, None)
        means = Moments.from_samples(support, self.metric.spectrum, batch.mask).mean
        logits = query @ nn.functional.normalize(means, dim=-1).mT
        return Scores(logits, -logits.amax(-1))

    def _run(
        self,
        support: Tensor,
        query: Tensor,
        kept: Tensor | None,
        mask: Tensor | None,
        trace: list[Tensor] | None = None,
    ) -> _Pass:
        with full_precision(query.device):
            support, query = self._embed(support, query, kept)
            moments = Moments.from_samples(support, self.metric.spectrum, mask)
            readout, estimate = self.estimator(moments, trace)
            logits = readout.all_logits(query)
            cues = cues_of(
                logits / readout.scale,
                readout.real,
                query,
                moments.mean,
                self.metric.landmarks(kept),
                kept,
            )
            return _Pass(logits, cues, estimate.penalty)


def _merit(scores: Sequence[Scores], batches: Sequence[Batch]) -> float:
    total = 0.0
    for (logits, unknown), batch in zip(scores, batches, strict=True):
        known = batch.labels != UNKNOWN
        total += float((logits.argmax(-1) == batch.labels)[known].float().mean())
        if not known.all():
            total += float(auroc(unknown, ~known).mean())
    return total / len(batches)
