"""Setting a fitted classifier's temperature and threshold on samples that it has not learned."""

import math
from typing import Any

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

from hdfa_plugins.classifier.inputs import Rows, index_labels, places_of
from hdfa_plugins.classifier.snapshot import Snapshot
from hdfa_plugins.core.unknown import standard_scores

_MOST_SAMPLES = 10_000
_WIDEST = math.log(100)  # The temperature stays within this factor of 1.
_RIDGE = 1.0  # toward 1, in nats per squared log. Samples that are all right would drive it to 0.


def calibrated(now: Snapshot, features: Any, labels: Any) -> Snapshot:
    rows, statistics = Rows(features, now.columns), now.model.statistics.copy()
    names, places = index_labels(labels, len(rows))
    order = torch.randperm(len(rows), generator=torch.Generator(), device="cpu")
    some = order[:_MOST_SAMPLES].numpy()
    x, classifier = rows.take(some, statistics.mean.device), now.model.classifier
    ids = statistics.classes.new_tensor(places_of(names, now.names))[places[some]]

    scores = standard_scores(now.scorer, now.model.embed(x))
    weights = torch.full_like(scores, len(statistics) / len(scores))
    statistics.scores, statistics.score_classes = torch.stack([scores, weights], 1), ids
    statistics.drop_calibration_samples()

    readout, columns = classifier.fitted(classifier.readout), classifier.columns_by_id()
    parts = [readout.logits(classifier.inputs(part)) for part in x.split(classifier.chunk())]
    temperature = _best_temperature(torch.cat(parts)[:, columns], ids, classifier.log_priors)
    new = now.with_statistics(statistics)
    new.model.classifier.temperature = classifier.temperature.new_tensor(temperature)
    return new


def _best_temperature(logits: Tensor, ids: Tensor, log_priors: Tensor) -> float:
    """The one of least cross-entropy. With equal priors, every class counts alike in that."""
    weights = torch.ones_like(logits[:, 0]) if len(log_priors) else 1 / ids.bincount()[ids]
    weights, offset = weights / weights.mean(), log_priors if len(log_priors) else 0

    def loss(log: float) -> float:
        entropy = nn.functional.cross_entropy(
            logits / math.exp(log) + offset, ids, reduction="none"
        )
        return float((weights * entropy).sum()) + _RIDGE * log**2

    return math.exp(minimize_scalar(loss, bounds=(-_WIDEST, _WIDEST), method="bounded").x)
