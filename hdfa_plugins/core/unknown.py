"""Telling that an input is of no known class, without any sample of such an input."""

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor

from hdfa_plugins._migrations.tensors import detector_hook
from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.messages import check_rate
from hdfa_plugins._support.modules import GrowingModule
from hdfa_plugins.core.classes import ClassStatistics
from hdfa_plugins.core.head import HyperbolicClassifier
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.probes import folds_of, samples_of, with_scores, without_probes
from hdfa_plugins.core.settings import Settings

_WIDEST = 200.0  # threshold, in the units of the flows' prediction
_PRIOR_PROBES = 15.0  # The flows' own guess at the threshold counts as this many probes.


class Detector(GrowingModule):
    """The unknown score, and the threshold that rejects a given share of known samples.

    The flows predict how the scores of known samples are distributed. The scores of held-out
    samples correct that.
    """

    held_out: Tensor  # (P,): those scores, in the units of the flows' prediction
    shares: Tensor  # (P,): what each counts for. The prediction has the rest of 1.

    def __init__(self, dim: int) -> None:
        super().__init__()
        # Where an engine has no unknown score, the default one reads its statistics.
        self.stand_in = HyperbolicClassifier(dim).requires_grad_(False)
        self.register_buffer("held_out", torch.zeros(0))
        self.register_buffer("shares", torch.zeros(0))
        self.register_load_state_dict_pre_hook(detector_hook)

    @classmethod
    def of(cls, model: Model, judge: Model) -> "Detector":
        detector = cls(model.classifier.in_features).to(model.classifier.geometry)
        if judge is not model:
            detector.stand_in = judge.classifier.requires_grad_(False)
        return detector

    def forward(self, classifier: HyperbolicClassifier, features: Tensor) -> Tensor:
        """(N, d) -> (N,): the log-odds of no known class, were half of all inputs so."""
        reader = self._reader(classifier)
        with full_precision(features.device):
            x = features if reader is classifier else classifier.embedding(features)
            return reader.fitted("likelihood").logits_and_unknown(reader.inputs(x))[1]

    def calibrate(self, statistics: ClassStatistics) -> "Detector":
        """Take the statistics' scores, which are of held-out samples."""
        self.held_out, weights = statistics.scores.mT.contiguous()
        total = weights.sum().clamp_min(len(statistics))
        self.shares = weights / total * len(weights) / (len(weights) + _PRIOR_PROBES)
        return self

    def threshold(self, classifier: HyperbolicClassifier, false_rejection: float) -> float:
        """The score that this share of known samples exceeds."""
        check_rate(false_rejection)
        held_out, shares = (t.cpu().double().numpy() for t in (self.held_out, self.shares))
        # Each probe is smoothed, the less the more there are.
        tail = np.diff(np.quantile(held_out[shares > 0], [0.5, 0.9]))[0] if shares.any() else 1
        blur = 0.3 * tail * (1 + len(held_out)) ** -0.4 + 1e-6

        def excess(level: float) -> float:
            predicted = (1 - shares.sum()) * expit(-level)
            return shares @ expit((held_out - level) / blur) + predicted - false_rejection

        level = _WIDEST if excess(_WIDEST) > 0 else brentq(excess, -_WIDEST, _WIDEST)
        density = self._reader(classifier).fit.density()
        return float(density.location + density.width * level)

    def _reader(self, classifier: HyperbolicClassifier) -> HyperbolicClassifier:
        for reader in (classifier, self.stand_in):
            if reader.fit.engine and reader.fit.engine.scores_unknown:
                return reader
        raise ValueError(
            "This predictor has no unknown score: it was taken in the middle of an experience, or "
            "its weights are from a release without one. Take it after strategy.train."
        )


@torch.no_grad()
def standard_scores(judge: Model, embedded: Tensor) -> Tensor:
    """Unknown scores (N,), in the units in which the flows predict those of known samples."""
    readout, classifier = judge.classifier.fitted("likelihood"), judge.classifier
    with full_precision(embedded.device):
        parts = judge.place(embedded).split(classifier.chunk())
        scores = torch.cat([readout.logits_and_unknown(part)[1] for part in parts])
    return (scores - readout.density.location[0]) / readout.density.width[0]


@torch.no_grad()
def scored(judge: Model) -> ClassStatistics:
    """The statistics with each probe's score in its place, from a refit that left it out."""
    statistics = judge.statistics
    folds, scores = folds_of(statistics), statistics.probes.new_zeros(len(statistics.probes))
    for fold in folds[folds >= 0].unique():
        rest, chosen = judge.fork(), folds == fold
        with full_precision(scores.device):
            rest.statistics = without_probes(statistics, chosen)
        rest.refit()
        scores[chosen] = standard_scores(rest, samples_of(statistics, chosen))
    return with_scores(statistics, statistics.probe_classes[folds >= 0], scores[folds >= 0])


def judge_of(model: Model) -> Model:
    """The fitted model that gives another's unknown score: itself, if its engine has one."""
    if model.estimator.scores_unknown:
        return model
    (judge := unfitted_judge(model)).refit()
    return judge


def unfitted_judge(model: Model) -> Model:
    """The default engine, which takes the model's embedded features as raw ones."""
    judge = Model.of_width(model.classifier.in_features, Settings(), model.classifier.geometry)
    judge.statistics = model.statistics.copy()
    return judge
