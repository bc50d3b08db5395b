"""The learner for few-shot and open-set episodes, on features."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.core.distributions import ClassDistributions, Readout
from hdfa_plugins.core.estimators import ESTIMATORS, PretrainedEstimator
from hdfa_plugins.core.inner_loop import fit_readout
from hdfa_plugins.core.meta_training import UNKNOWN, outer_loss
from hdfa_plugins.core.settings import EPISODIC_CONSTANTS, Settings
from hdfa_plugins.core.statistics import Moments, centred
from hdfa_plugins.episodic.base_classes import (
    NO_WHITENING,
    SHRINKAGES,
    BaseMetric,
    ClassPrior,
    PrototypeCalibration,
    ascend,
)
from hdfa_plugins.episodic.domain import Domain, DomainShift
from hdfa_plugins.episodic.rejection import Rejector, auroc, ood_features, ranking_loss
from hdfa_plugins.episodic.support import NearDuplicates, SupportFrame
from hdfa_plugins.episodic.transduction import transduce

# The grid of the metric's boost, from which validation episodes choose.
BOOSTS = (0.0, 0.25, 0.5, 1.0, 1.5, 2.5)
# Validation classes are few, so a small gain on them says nothing about other classes.
_MARGIN = 0.005
_CALIBRATION_WEIGHT = 0.5  # of prototype calibration, chosen on validation classes


class Batch(NamedTuple):
    """Episodes of features. The leading dimensions are optional."""

    support: Tensor  # (..., ways, shots, d)
    query: Tensor  # (..., Q, d)
    labels: Tensor  # (..., Q): the way of each query, or UNKNOWN
    kept: Tensor | None = None  # (..., base classes): False for those that are in the episode
    mask: Tensor | None = None  # (..., ways, shots): False at padding, where shots differ


class Scores(NamedTuple):
    logits: Tensor  # (..., Q, ways)
    unknown: Tensor  # (..., Q): higher for a query of no known class


class Fitted(NamedTuple):
    """All that is needed of a support set to score queries."""

    readout: Readout
    distributions: ClassDistributions
    frame: SupportFrame | None = None  # in place of the metric, where that is not used
    expected: tuple[Tensor, Tensor] | None = None  # by the prior, where that is used
    placed: tuple[Tensor, Tensor | None] | None = None  # the support and its mask, if transductive
    domain: Domain | None = None  # how far the support is from the base classes' domain


Method = Callable[[Tensor, Tensor, Tensor | None], Scores]  # of a support, queries and a mask


class EpisodicLearner(StoredModule):
    """Base metric, estimator and unknown score.

    A query's result depends on no other query, unless the settings are transductive. Its unknown
    score never does, so that the threshold holds.
    `fitting.measure_base_classes` makes one.
    """

    def __init__(self, dim: int, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.metric, self.shift = BaseMetric(dim), DomainShift()
        self.prototype_calibration = PrototypeCalibration()
        self.duplicates = NearDuplicates()
        self.estimator = ESTIMATORS[settings.estimator](dim, settings, EPISODIC_CONSTANTS)
        self.rejector = Rejector(self.reads_unknown)
        self.prior = None if self.estimator.in_ball else ClassPrior(dim)

    @property
    def uses_prior(self) -> bool:
        """Whether the base classes act as a prior on plain features, and not through the metric."""
        return self.prior is not None and self.prior.is_set()

    @property
    def reads_unknown(self) -> bool:
        """Whether the readout has an unknown score of its own, which the rejector then reads."""
        pretrained = isinstance(self.estimator, PretrainedEstimator)
        return pretrained and self.settings.readout == "likelihood"

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Scores:
        return self.score(self.fit(support, mask), query)

    def shots(self, support: Tensor, mask: Tensor | None) -> Tensor:
        """(..., ways): how many samples each class of a support counts for."""
        with full_precision(support.device):
            return centred(*self.duplicates(support, mask))[0][..., 0]

    def fit(
        self,
        support: Tensor,
        mask: Tensor | None = None,
        kept: Tensor | None = None,
        trace: list[Tensor] | None = None,
    ) -> Fitted:
        """Fit (..., ways, shots, d) features; `mask` (..., ways, shots) is False at padding."""
        with full_precision(support.device):
            support, mask = self.duplicates(support, mask)
            domain = self.shift(self.metric, support, mask)
            if self.prior is not None and (self.uses_prior or not len(self.metric.class_means)):
                support = support.to(self.metric.gain.dtype)
                frame, moments = SupportFrame.of(support, mask, may_normalise=not self.uses_prior)
                expected = self.prior.expect(support, mask) if self.uses_prior else None
            else:
                samples = self._by_metric(support.flatten(-3, -2), kept, domain).view(support.shape)
                moments = Moments.from_samples(samples, self.metric.spectrum, mask)
                directions = self.metric.base_directions(kept)
                mean = self.prototype_calibration(moments.mean, moments.count, directions, kept)
                mean = mean if domain is None else moments.mean.lerp(mean, domain.trust)
                frame, expected, moments = None, None, moments._replace(mean=mean)
            distributions = self.estimator(moments)
            readout = fit_readout(distributions, self.settings, trace)
            fitted = Fitted(readout, distributions, frame, expected, domain=domain)
            if not self.settings.transductive:
                return fitted
            placed = self._place(fitted, support.flatten(-3, -2), kept).view(support.shape)
            return fitted._replace(placed=(placed, mask))

    def score(self, fitted: Fitted, query: Tensor) -> Scores:
        logits, ood = self._read(fitted, query)
        with full_precision(query.device):
            return Scores(self._together(fitted, logits, query), self.rejector(ood))

    def logits(self, fitted: Fitted, query: Tensor) -> Tensor:
        """Those of `score`, without the work of the unknown score."""
        with full_precision(query.device):
            logits = fitted.readout.all_logits(self._place(fitted, query))
            return self._together(fitted, self._with_prior(fitted, logits, query), query)

    def alone(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Scores:
        """Each query by itself, whatever the settings."""
        return self.score(self.fit(support, mask)._replace(placed=None), query)

    def loss(self, batch: Batch) -> Tensor:
        """Cross-entropy over real and synthetic classes + β R + a ranking loss for unknowns."""
        fitted = self.fit(batch.support, batch.mask, batch.kept)
        logits, ood = self._read(fitted, batch.query, batch.kept)
        ranking = ranking_loss(self.rejector(ood), batch.labels == UNKNOWN)
        return (
            outer_loss(logits, batch.labels, fitted.distributions.penalty, self.settings) + ranking
        )

    def validate(self, batches: Sequence[Batch]) -> float:
        return merit(self.alone, map(_thinned, batches))

    @torch.no_grad()
    def choose_metric(self, batches: Sequence[Batch], boost: bool) -> None:
        """Without `boost`, the base classes' means neither stretch the space nor calibrate."""
        if self.settings.whiten:
            choose_metric(self.metric, batches, BOOSTS if boost else [0.0])
            self.prototype_calibration.weight.fill_(_CALIBRATION_WEIGHT * boost)
            if boost:
                self.shift.fit(self.metric, ((batch.support, batch.mask) for batch in batches))
        else:
            self.metric.adjust(NO_WHITENING, 0.0)

    @torch.no_grad()
    def choose_prior(self, features: Tensor, rows: Tensor, batches: Sequence[Batch]) -> None:
        """Take these base features as a prior, in place of the metric, if that is clearly better.

        It is for a backbone that was trained on episodes, whose features' lengths matter.
        """
        if self.prior is not None and self.reads_unknown and self.settings.whiten:
            with_metric = self.validate(batches)
            self.prior.fit(features, rows)
            if not self.validate(batches) >= with_metric + _MARGIN:
                self.prior.clear()

    @torch.no_grad()
    def calibrate_rejection(self, batches: Sequence[Batch], false_rejection: float = 0.05) -> None:
        """Weigh the OOD features and set its threshold, on validation episodes."""
        ood = [self._read(self.fit(b.support, b.mask), b.query)[1] for b in batches]
        self.rejector.fit(ood, [b.labels == UNKNOWN for b in batches], false_rejection)

    def calibrate_shapes(self, features: Tensor, rows: Tensor, false_rejection: float) -> None:
        """Find the threshold for any ways and shots, from (N, d) validation features."""

        def score(support: Tensor, mask: Tensor, query: Tensor) -> Tensor:
            return self.alone(support, query, mask).unknown

        self.rejector.thresholds.fit(score, features, rows, false_rejection)

    def _place(self, fitted: Fitted, features: Tensor, kept: Tensor | None = None) -> Tensor:
        if fitted.frame is not None:
            return fitted.frame(features)
        return self._by_metric(features, kept, fitted.domain)

    def _by_metric(self, features: Tensor, kept: Tensor | None, domain: Domain | None) -> Tensor:
        if domain is None:
            return self.metric(features, kept)
        gain = self.metric.gain
        whitened = self.metric.rotate(features) * gain - domain.centre
        # The whitening is undone as far as it is not trusted, and each feature keeps its length.
        direction = nn.functional.normalize(whitened * gain ** (domain.trust - 1), dim=-1)
        placed = direction * whitened.norm(dim=-1, keepdim=True)
        return self.metric.boosted(placed, kept, domain.trust)

    def _with_prior(self, fitted: Fitted, logits: Tensor, query: Tensor) -> Tensor:
        if self.prior is None or fitted.expected is None:
            return logits
        trust = 1.0 if fitted.domain is None else fitted.domain.trust
        return (logits + trust * self.prior.logits(query, *fitted.expected)) / (1 + trust)

    def _together(self, fitted: Fitted, logits: Tensor, query: Tensor) -> Tensor:
        """The real classes' logits, after any transduction."""
        logits = logits[..., : fitted.readout.real]
        if fitted.placed is None or not query.shape[-2]:
            return logits
        return transduce(logits, fitted.placed[0], self._place(fitted, query), fitted.placed[1])

    def _read(
        self, fitted: Fitted, query: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits over real and synthetic classes, and the OOD features."""
        readout, means = fitted.readout, fitted.distributions.real.prototype
        with full_precision(query.device):
            plain, query = query, self._place(fitted, query, kept)
            if self.reads_unknown:
                distances = readout.distances(query)
                logits, unknown = readout.density.logits_and_unknown(query, distances)
                closeness = -distances[..., : readout.real]
            else:
                logits, unknown = readout.all_logits(query), None
                closeness = logits[..., : readout.real] / readout.scale
            logits = self._with_prior(fitted, logits, plain)
            directions = self.metric.base_directions(kept)
            if fitted.frame is not None:
                directions, kept = directions[..., :0, :], None
            return logits, ood_features(closeness, query, means, directions, kept, unknown)


def nearest_mean(
    embed: Callable[[Tensor], Tensor], support: Tensor, query: Tensor, mask: Tensor | None = None
) -> Scores:
    """The cosine between embedded queries and the mean of each class's embedded support."""
    unit = nn.functional.normalize
    means = unit(centred(unit(embed(support), dim=-1), mask)[1], dim=-1)
    query = embed(query)
    logits = query @ means.mT / query.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    return Scores(logits, -logits.amax(-1))


@torch.no_grad()
def choose_metric(metric: BaseMetric, batches: Sequence[Batch], boosts: Sequence[float]) -> float:
    """Set the shrinkage and boost at which the nearest class mean does best, and give its merit."""
    rotate = metric.rotate
    rotated = [
        b._replace(support=rotate(b.support), query=rotate(b.query)) for b in map(_thinned, batches)
    ]

    def merit_at(shrinkage: float, boost: float) -> float:
        metric.adjust(shrinkage, boost)
        return merit(partial(nearest_mean, metric.stretch), rotated)

    return merit_at(*ascend(merit_at, SHRINKAGES, boosts))


def _thinned(batch: Batch) -> Batch:
    """About five queries a class. Episodes vary far more than queries do, so more add little."""
    stride = max(1, int((batch.labels != UNKNOWN).sum(-1).min()) // (5 * batch.support.shape[-3]))
    return batch._replace(query=batch.query[..., ::stride, :], labels=batch.labels[..., ::stride])


def measure(scores: Scores, labels: Tensor) -> Tensor:
    """Each episode's accuracy on its known queries and its AUROC, NaN if all are known."""
    known = labels != UNKNOWN
    accuracy = (scores.logits.argmax(-1) == labels).sum(-1) / known.sum(-1)
    separation = accuracy * torch.nan if known.all() else auroc(scores.unknown, ~known)
    return torch.stack([accuracy, separation], -1)


@torch.no_grad()
def merit(method: Method, batches: Iterable[Batch]) -> float:
    """Mean accuracy, plus AUROC where there are unknown queries."""
    rows = [measure(method(b.support, b.query, b.mask), b.labels).view(-1, 2) for b in batches]
    return float(torch.cat(rows).nansum(-1).mean())
