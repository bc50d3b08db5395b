"""Samples that the network does not train on, since it is too sure of those that it has fitted."""

import torch
from torch import Tensor, nn

from hdfa_plugins.method.statistics.classes import Block
from hdfa_plugins.method.statistics.moments import by_label
from hdfa_plugins.method.statistics.probes import put_probes
from hdfa_plugins.tasks.incremental.calibration import best_temperature
from hdfa_plugins.tasks.incremental.known import Known
from hdfa_plugins.tasks.incremental.samples import Feed, Samples, read_all

_AT_MOST = 10  # one sample in so many, of a class
_EXPERIENCES, _CLASSES = (
    4,
    100,
)  # `probes` is shared out as if among so many of the one or the other.
_INERTIA = 0.5  # of the temperature, in nats per squared log, for each class that is known already


def stand_ins(labels: Tensor, probes: int) -> dict[int, int]:
    """The rows to hold out, and for each another of its class, to be trained on in its place."""
    groups, found = by_label(labels), {}
    most = max(probes // _CLASSES, probes // _EXPERIENCES // len(groups))
    for rows in groups.values():
        count, order = min(most, len(rows) // _AT_MOST), rows[torch.randperm(len(rows))].tolist()
        found.update(zip(order[:count], order[count:], strict=False))
    return found


def check_and_learn(known: Known, feed: Feed, network: nn.Module, held: Samples) -> None:
    """Set the fitted models' temperature by the samples, which then join them, as their probes."""
    networks = known.networks(network)
    both, labels = read_all(feed, networks, held, range(len(held)))
    features, classifier = list(both.chunk(len(networks), 1)), known.model.classifier
    earlier = int((~torch.isin(known.model.statistics.classes, labels)).sum())
    pull = 1 + _INERTIA * earlier
    change = best_temperature(known.scores(features), labels, classifier.log_priors, pull)
    temperature = classifier.temperature * change
    for model, x in zip(known.models, features, strict=True):
        model.classifier.temperature, x = temperature.clone(), model.embed(x)
        model.statistics.add(Block(k, x[rows]) for k, rows in by_label(labels).items())
        if model is known.model:  # The first network has not trained on this experience at all.
            put_probes(model.statistics, labels, x)
