"""Telling that an input is of no known class, without any sample of such an input."""

import math
from typing import Any

import torch
from torch import Tensor

from hdfa_plugins._support.modules import GrowingModule
from hdfa_plugins.geometry._numerics import full_precision
from hdfa_plugins.method.classifier import HyperbolicClassifier
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.moments import by_label
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.tasks.episodic.rejection import check_rate

_FOLDS = 5
_LEFT_OUT = 0.05  # of a class at a time, if that takes no more than _FOLDS refits
_PRIOR_PROBES = 15.0  # The flows' own guess at the threshold counts as this many probes.


class Detector(GrowingModule):
    """The unknown score, and the threshold that rejects a given share of known samples.

    The flows predict how the scores of known samples are distributed. The model's probes correct
    that: each is scored by a model that was refitted without it.
    """

    held_out: Tensor  # (P,): those scores, in the units of the flows' prediction
    shares: Tensor  # (P,): what each counts for. The prediction has the rest of 1.

    def __init__(self, dim: int) -> None:
        super().__init__()
        # The local estimator has no unknown score, so the shipped one reads its statistics.
        self.stand_in = HyperbolicClassifier(dim).requires_grad_(False)
        self.register_buffer("held_out", torch.zeros(0))
        self.register_buffer("shares", torch.zeros(0))
        self.register_load_state_dict_pre_hook(_accept_version_1)

    @classmethod
    def of(cls, model: Model) -> "Detector":
        detector = cls(model.classifier.in_features).to(model.classifier.geometry)
        if model.estimator.bounded:
            (shipped := _with_shipped_flows(model)).refit()
            detector.stand_in = shipped.classifier.requires_grad_(False)
        return detector

    def forward(self, classifier: HyperbolicClassifier, features: Tensor) -> Tensor:
        """(N, d) -> (N,): the log-odds of no known class, were half of all inputs so."""
        reader = self._reader(classifier)
        with full_precision(features.device):
            x = features if reader is classifier else classifier.embedding(features)
            return reader.fitted("likelihood").logits_and_unknown(reader.inputs(x))[1]

    @torch.no_grad()
    def calibrate(self, model: Model) -> None:
        model = _with_shipped_flows(model) if model.estimator.bounded else model
        statistics = model.statistics
        rows = statistics.rows_of(statistics.probe_classes)
        samples = statistics.probes + statistics.mean[rows]
        scores, shares = samples.new_zeros(2, len(samples))
        folds, counts = torch.full_like(rows, -1), statistics.count.tolist()
        groups = {row: own for row, own in by_label(rows).items() if counts[row] > 1}
        needed = (math.ceil(len(own) / (_LEFT_OUT * counts[row])) for row, own in groups.items())
        count = min(_FOLDS, max(needed, default=0))
        for row, own in groups.items():
            folds[own] = (torch.arange(len(own), device=own.device) + row) % count
            # A small class is much changed by leaving a sample out, so its probes say less.
            shares[own] = (counts[row] - 1) / (counts[row] + 1) / len(own) / len(statistics)
        for fold in range(count):
            if (chosen := folds == fold).any():
                rest = model.fork()
                with full_precision(samples.device):
                    rest.statistics = statistics.without_probes(chosen)
                rest.refit()
                readout, embedding = rest.classifier.fitted("likelihood"), rest.classifier.embedding
                assert readout.student is not None
                with full_precision(samples.device):
                    parts = embedding.place(samples[chosen]).split(rest.classifier.chunk())
                    score = torch.cat([readout.logits_and_unknown(part)[1] for part in parts])
                scores[chosen] = (score - readout.student.location[0]) / readout.student.width[0]
        used = int((folds >= 0).sum())
        self.held_out, self.shares = scores, shares * used / (used + _PRIOR_PROBES)

    def threshold(self, classifier: HyperbolicClassifier, false_rejection: float) -> float:
        """The score that this share of known samples exceeds, by bisection."""
        check_rate(false_rejection)
        held_out, shares = self.held_out.cpu().double(), self.shares.cpu().double()
        # Each probe is smoothed, the less the more there are.
        tail = (
            held_out[shares > 0].quantile(held_out.new_tensor([0.5, 0.9])).diff()
            if shares.any()
            else 1
        )
        blur, low, high = 0.3 * float(tail) * (1 + len(held_out)) ** -0.4 + 1e-6, -200.0, 200.0
        for _ in range(40):
            middle = (low + high) / 2
            above = shares @ ((held_out - middle) / blur).sigmoid()
            above += (1 - shares.sum()) / (1 + math.exp(middle))
            low, high = (middle, high) if above > false_rejection else (low, middle)
        student = self._reader(classifier).student.get()
        return float(student.location + student.width * high)

    def _reader(self, classifier: HyperbolicClassifier) -> HyperbolicClassifier:
        for reader in (classifier, self.stand_in):
            if reader.student.get() is not None:
                return reader
        raise ValueError(
            "This predictor has no unknown score: it was taken in the middle of an experience, or "
            "its weights are from a release without one. Take it after strategy.train."
        )


def _with_shipped_flows(model: Model) -> Model:
    """An unfitted model that takes the local one's embedded features as raw ones."""
    classifier = HyperbolicClassifier(model.classifier.in_features).to(model.classifier.geometry)
    shipped = Model(classifier.eval(), Settings())
    shipped.statistics = model.statistics.copy()
    return shipped


def _accept_version_1(module: Detector, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Version 1 had no detector."""
    if not any(key.startswith(prefix) for key in state):
        state.update(Detector(module.stand_in.in_features).state_dict(prefix=prefix))
        module.held_out, module.shares = module.held_out[:0].clone(), module.shares[:0].clone()
