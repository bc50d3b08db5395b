"""Samples that the network does not train on, since it is too sure of those that it has fitted.

They are about 150 an experience, or 6 a class where that is more. They set the threshold for
unknown inputs, and the temperature of the probabilities. Without exemplars they leave only their
scores, which cannot be taken again when other classes arrive. After hard training the threshold may
then reject only half of the share that was asked for.
"""

import torch
from scipy.optimize import brentq
from torch import Tensor, nn

from hdfa_plugins.continual.consolidation import read_inliers
from hdfa_plugins.continual.ensemble import Ensemble
from hdfa_plugins.continual.samples import Feed, Samples
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.core.summaries import Block
from hdfa_plugins.core.unknown import set_calibration_samples

_AT_MOST = 10  # one sample in so many, of a class
# The setting `probes` is shared out as if among so many of the one or the other.
_EXPERIENCES, _CLASSES = 4, 100
_MOST_TEMPERING = 100.0  # The temperature lies between this and its inverse.


def held_out_rows(labels: Tensor, probes: int) -> dict[int, int]:
    """The rows to hold out, and for each another of its class, to be trained on in its place."""
    groups, found = by_label(labels), dict[int, int]()
    most = max(probes // _CLASSES, probes // _EXPERIENCES // len(groups))
    for rows in groups.values():
        count, order = min(most, len(rows) // _AT_MOST), rows[torch.randperm(len(rows))].tolist()
        found.update(zip(order[:count], order[count:], strict=False))
    return found


@torch.no_grad()
def check_and_learn(known: Ensemble, feed: Feed, network: nn.Module, held: Samples) -> Ensemble:
    """Weigh and temper the fitted models by the samples, and then let the models learn those."""
    networks, (model, anchor) = known.networks(network), known
    both, labels = read_inliers(feed, networks, held, range(len(held)))
    features, earlier = list(both.chunk(len(networks), 1)), model.classifier.temperature
    for part in known.models:
        part.classifier.temperature = torch.ones_like(earlier)
    if anchor is not None:
        scores = model.classifier.scores(features[0]), anchor.model.classifier.scores(features[1])
        known = Ensemble(model, anchor.after_validation(*scores, labels))
    # The samples speak for their own classes.
    share = _share_of(model, labels)
    measured = _nearest_temperature(known.scores(features), labels)
    temperature = earlier ** (1 - share) * measured**share
    for part, x in zip(known.models, features, strict=True):
        part.classifier.temperature, x = temperature.clone(), part.embed(x)
        part.statistics.add(Block(k, x[rows]) for k, rows in by_label(labels).items())
        if part is model:  # The first network has not trained on this experience at all.
            set_calibration_samples(part.statistics, labels, x)
    return known


def dilute_temperature(known: Ensemble, labels: Tensor) -> None:
    """Classes that arrive without held-out samples count for a temperature of 1."""
    for part in known.models:
        part.classifier.temperature = part.classifier.temperature ** (1 - _share_of(part, labels))


def _share_of(model: Model, labels: Tensor) -> float:
    return float(torch.isin(model.statistics.classes, labels).float().mean())


def _nearest_temperature(scores: Tensor, labels: Tensor) -> float:
    """The nearest to 1 at which the confidence is within a standard error of the accuracy.

    Least cross-entropy would let one or two confident errors decide. Here a lone one never does.
    The allowance also keeps the newest classes, which are often answered a little better than the
    others, from sharpening every answer.
    """
    right, count = int((scores.argmax(1) == labels).sum()), len(labels)

    def excess(temperature: float, side: int) -> float:
        """Of the confidence over the highest accuracy allowed, or with `side` −1 the lowest."""
        accuracy = (right + (side > 0)) / (count + 1)
        allowed = accuracy + side * (accuracy * (1 - accuracy) / count) ** 0.5
        return float((scores / temperature).softmax(1).amax(1).mean()) - allowed

    for side in (1, -1):
        if side * excess(1, side) > 0 > side * excess(furthest := _MOST_TEMPERING**side, side):
            return float(brentq(excess, 1, furthest, args=(side,)))
    return 1.0
