"""Telling that an input is of no known class, without any sample of such an input.

The pretrained density gives the score, and its ODE predicts where known samples score. Calibration
samples, each scored by a fit that left it out, correct that prediction. This is cross-conformal
prediction (Vovk, 2015), smoothed so that it serves a handful of samples.
"""

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor

from hdfa_plugins._support.devices import at_once, full_precision, in_float64, like
from hdfa_plugins._support.messages import check_rate
from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.core.batched import column, places_by_class, places_in_class
from hdfa_plugins.core.estimators import PretrainedEstimator
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.statistics import ClassStatistics

_WIDEST = 200.0  # The threshold lies within ± this, in the units of the ODE's prediction.
_LEFT_OUT = 0.05  # of a class at a time, if that takes no more refits than `_MOST_FOLDS`
_MOST_FOLDS = 5
_LEAST_LEFT = 0.02  # of a column's scatter, which is about what a rounded factor can resolve


class Detector(StoredModule):
    """The unknown score, and the threshold that rejects a given share of known samples."""

    held_out: Tensor  # (P,): the calibration samples' scores, in the units of the ODE's prediction
    shares: Tensor  # (P,): what each counts for. The prediction has the rest of 1.

    def __init__(self, dim: int) -> None:
        super().__init__()
        # It scores in place of a classifier that has no unknown score. See `scorer_of`.
        self.stand_in = HyperbolicClassifier(dim).requires_grad_(False)
        self.register_buffer("held_out", torch.zeros(0))
        self.register_buffer("shares", torch.zeros(0))

    @classmethod
    def of(cls, model: Model, scorer: Model, statistics: ClassStatistics) -> "Detector":
        """It takes the scores that the `statistics` hold of their calibration samples."""
        detector = cls(model.classifier.in_features).to(model.classifier.geometry)
        if scorer is not model:
            detector.stand_in = scorer.classifier.requires_grad_(False)
        detector.held_out, weights = statistics.scores.mT.contiguous()
        total, prior = weights.sum().clamp_min(len(statistics)), scorer.classifier.fit.kind.prior
        detector.shares = weights / total * len(weights) / (len(weights) + prior)
        return detector

    def forward(self, classifier: HyperbolicClassifier, features: Tensor) -> Tensor:
        """(N, d) -> (N,): the log-odds of no known class, were half of all inputs so."""
        scorer = self._scorer(classifier)
        with full_precision(features.device):
            x = features if scorer is classifier else classifier.transform(features)
            return scorer.fitted("likelihood").logits_and_unknown(scorer.inputs(x))[1]

    def threshold(self, classifier: HyperbolicClassifier, false_rejection: float) -> float:
        """The score that this share of known samples exceeds."""
        check_rate(false_rejection)
        held_out, shares = (t.cpu().double().numpy() for t in (self.held_out, self.shares))
        # Each score is smoothed by a logistic kernel, the less the more scores there are.
        tail = np.diff(np.quantile(held_out[shares > 0], [0.5, 0.9]))[0] if shares.any() else 1
        bandwidth = 0.3 * tail * (1 + len(held_out)) ** -0.4 + 1e-6

        def excess(level: float) -> float:
            predicted = (1 - shares.sum()) * expit(-level)
            return shares @ expit((held_out - level) / bandwidth) + predicted - false_rejection

        level = _WIDEST if excess(_WIDEST) > 0 else brentq(excess, -_WIDEST, _WIDEST)
        density = self._scorer(classifier).fit.density()
        return float(density.location + density.width * level)

    def _scorer(self, classifier: HyperbolicClassifier) -> HyperbolicClassifier:
        for scorer in (classifier, self.stand_in):
            if hasattr(scorer.fit.kind, "logits_and_unknown"):
                return scorer
        raise ValueError(
            "This predictor has no unknown score: it was taken in the middle of an experience, or "
            "its weights are from a release without one. Take it after strategy.train."
        )


def scorer_of(model: Model) -> Model:
    """The fitted model that gives a model's unknown score.

    Only the pretrained estimator has one. For any other, it is fitted to the same statistics.
    """
    if isinstance(model.estimator, PretrainedEstimator):
        return model
    (scorer := unfitted_scorer(model)).refit()
    return scorer


def unfitted_scorer(model: Model) -> Model:
    """A model with the pretrained estimator, which takes these embedded features as raw ones."""
    scorer = Model.of_width(model.classifier.in_features, Settings(), model.classifier.geometry)
    scorer.statistics = model.statistics.copy()
    return scorer


@torch.no_grad()
def standard_scores(scorer: Model, embedded: Tensor) -> Tensor:
    """Unknown scores (N,), in the units in which the ODE predicts those of known samples."""
    readout, classifier = scorer.classifier.fitted("likelihood"), scorer.classifier
    with full_precision(embedded.device):
        chunks = scorer.standardise(embedded).split(classifier.chunk())
        scores = torch.cat([readout.logits_and_unknown(chunk)[1] for chunk in chunks])
    return (scores - readout.density.location[0]) / readout.density.width[0]


@torch.no_grad()
def scored(scorer: Model) -> ClassStatistics:
    """The statistics with each calibration sample replaced by its score from a fit without it."""
    statistics = scorer.statistics
    folds, scores = _folds(statistics), statistics.mean.new_zeros(len(statistics.calibration))
    for fold in folds[folds >= 0].unique():
        rest, chosen = scorer.fork(), folds == fold
        with full_precision(scores.device):
            rest.statistics = leaving_out(statistics, chosen)
        rest.refit()
        scores[chosen] = standard_scores(rest, calibration_samples(statistics, chosen))
    return _with_scores(statistics, statistics.calibration_classes[folds >= 0], scores[folds >= 0])


def calibration_samples(statistics: ClassStatistics, chosen: Tensor) -> Tensor:
    rows = statistics.rows_of(statistics.calibration_classes[chosen])
    return statistics.calibration[chosen, 1:] + statistics.mean[rows]


def set_calibration_samples(statistics: ClassStatistics, ids: Tensor, samples: Tensor) -> None:
    """Let these (N, d) samples, which the statistics have taken in, calibrate their classes."""
    stays = ~torch.isin(statistics.calibration_classes, ids)
    deviations = samples - statistics.mean[statistics.rows_of(ids)]
    weighted = torch.cat([torch.ones_like(deviations[:, :1]), deviations], 1)
    statistics.calibration = torch.cat([statistics.calibration[stays], weighted])
    statistics.calibration_classes = torch.cat([statistics.calibration_classes[stays], ids])


def _folds(statistics: ClassStatistics) -> Tensor:
    """The fold in which each calibration sample is left out; −1 where its class cannot spare it."""
    rows = statistics.rows_of(statistics.calibration_classes).cpu().numpy()
    sizes = statistics.size.cpu().double().numpy()[rows]
    needed, can_spare = np.ceil(np.bincount(rows)[rows] / (_LEFT_OUT * sizes)), sizes > 1.9
    count = int(min(_MOST_FOLDS, needed.max(where=can_spare, initial=1)))
    folds = np.where(can_spare, (places_in_class(rows) + rows) % count, -1)
    return statistics.classes.new_tensor(folds)


def leaving_out(statistics: ClassStatistics, chosen: Tensor) -> ClassStatistics:
    """A copy that never saw the `chosen` calibration samples, as nearly as the factors allow.

    It has no subclusters, which the unknown score does not read.
    """
    rest, size, whole = statistics.copy(), statistics.size, statistics.pooled()
    weight, gone = statistics.calibration[chosen].tensor_split([1], 1)
    rows = statistics.rows_of(statistics.calibration_classes[chosen])
    rest.size = size.index_add(0, rows, -weight[:, 0]).clamp_min(1)
    total = torch.zeros_like(statistics.mean).index_add_(0, rows, gone * weight)
    shift, gone = -total / rest.size[:, None], gone * weight.sqrt()
    rest.mean, pooled = statistics.mean + shift, whole - gone.mT @ gone + total.mT @ shift
    # A column that varied in those samples alone would keep a rounding error as its variance.
    pooled.diagonal().clamp_(min=_LEAST_LEFT * whole.diagonal())
    rest.residual = statistics.residual * (rest.size - 1) / (size - 1).clamp_min(1)
    rest.factor, rest.subcluster_share = statistics.factor.clone(), rest.subclusters.share[:, :0]

    changed, owners = np.unique(rows.cpu().numpy(), return_inverse=True)
    places, present = places_by_class(owners)
    gone = gone[places] * column(present, gone)
    gone = torch.cat([gone, (shift * rest.size[:, None].sqrt())[changed, None]], 1)
    most = at_once(gone.device, statistics.factor[0].numel())
    for at in (slice(start, start + most) for start in range(0, len(changed), most)):
        rest.factor[changed[at]] = _without_rows(statistics.factor[changed[at]], gone[at])
    rest.pooled_residual = pooled - rest.factor.flatten(0, 1).mT @ rest.factor.flatten(0, 1)
    return rest


def _without_rows(factor: Tensor, rows: Tensor) -> Tensor:
    """The factor of FᵀF − GᵀG, for `rows` G (..., n, d) that went into F.

    Write G = PᵀF + R, with R outside F's span. Within the span the result is exact: F′ = M^½ F,
    with M = I − PPᵀ. The directions also lean toward R, which taking M^−½ P R off them undoes.
    """
    f, g = in_float64(factor), in_float64(rows)
    p = torch.linalg.pinv(f @ f.mT, rtol=1e-6, hermitian=True) @ f @ g.mT
    taken, axes = torch.linalg.eigh(p @ p.mT)
    # Rounded rows, or ones that have followed a network's drift, may seem to take more than all.
    left, lean = 1 - taken[..., None], axes.mT @ p @ (g - p.mT @ f)
    lean = lean * (left.clamp_min(0.1) * taken[..., None].clamp_min(1)).rsqrt()
    return like(left.clamp_min(0).sqrt() * (axes.mT @ f) - lean, factor)


def _with_scores(statistics: ClassStatistics, ids: Tensor, scores: Tensor) -> ClassStatistics:
    """A copy without calibration samples, which has these scores before its older ones.

    A class's scores count for 1 at most, together. A small class is much changed by leaving a
    sample out, so its scores count for less.
    """
    new, size = statistics.copy(), statistics.size[statistics.rows_of(ids)]
    new.drop_calibration_samples()
    both = torch.cat([torch.stack([scores, (size - 1) / (size + 1)], 1), statistics.scores])
    owners = torch.cat([ids, statistics.score_classes])
    rows, weights = statistics.rows_of(owners).cpu().numpy(), both[:, 1].cpu().numpy()
    fresh = np.bincount(rows[: len(ids)], minlength=len(statistics))
    total = np.bincount(rows[len(ids) :], weights[len(ids) :], len(statistics)).astype(float)
    np.maximum.at(total, rows[: len(ids)], weights[: len(ids)])
    kept = np.flatnonzero(places_in_class(rows) < fresh.clip(statistics.quota())[rows])
    each = column(total[rows[kept]] / np.bincount(rows[kept])[rows[kept]], both)
    new.scores, new.score_classes = torch.cat([both[kept, :1], each], 1), owners[kept]
    return new
