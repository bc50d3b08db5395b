"""Measuring whether a network, as it came, has features that are worth keeping."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from hdfa_plugins._support.modules import NotFinite
from hdfa_plugins.continual.backbone import backbone_parameters, frozen_copy
from hdfa_plugins.continual.samples import Feed, Samples, read_all
from hdfa_plugins.core.statistics import by_label

_SAMPLES, _CLASSES = 256, 16  # the most that each network is judged on
_CONTROLS = 2  # copies with shuffled weights, since one of them may be unlucky
# A network is clearly better than another if it has these odds of a right answer over the other's,
# and if a sign test gives it this many standard errors. Two new networks differ by less.
_ODDS, _ERRORS = 2.0, 2.0


def classifies_well(
    feed: Feed,
    network: nn.Module,
    heads: Sequence[str],
    data: Samples,
    trained: nn.Module | None = None,
) -> bool:
    """Whether `network` classifies `data` clearly better than it would with shuffled weights.

    Shuffling undoes whatever it has learned. It also counts if it is clearly better than `trained`,
    its later self, or if the data has too few classes to learn from.
    """
    assert data.labels is not None
    groups = [rows for rows in by_label(data.labels).values() if len(rows) > 1][:_CLASSES]
    if len(groups) < 2:
        return True
    some = [rows[torch.randperm(len(rows))[: _SAMPLES // len(groups)]] for rows in groups]
    rows = torch.cat(some).tolist()
    own = _answered_rightly(*read_all(feed, [network], data, rows))

    def beats(other: nn.Module) -> bool:
        try:
            return _clearly_better(own, _answered_rightly(*read_all(feed, [other], data, rows)))
        except NotFinite:  # Shuffled weights do not suit the network's normalisation.
            return True

    return all(map(beats, _shuffled(network, heads))) or (trained is not None and beats(trained))


def _shuffled(network: nn.Module, heads: Sequence[str]) -> Iterator[nn.Module]:
    control = frozen_copy(network)
    for _ in range(_CONTROLS):
        for weight in (p for p in backbone_parameters(control, heads) if p.ndim > 1):
            order = torch.randperm(weight.numel(), device=weight.device)
            weight.data = weight.flatten()[order].view(weight.shape)
        yield control


def _answered_rightly(features: Tensor, labels: Tensor) -> Tensor:
    """Whether each of (N, d) features is nearest, by cosine, to the mean of its class's others."""
    x = normalize(features.float() - features.float().median(0).values)
    members = one_hot(places := labels.unique(return_inverse=True)[1]).to(x)
    sums = members.mT @ x
    products = x @ sums.mT
    norms2 = sums.square().sum(1) + members * (1 - 2 * products)
    return ((products - members) * norms2.clamp_min(1e-12).rsqrt()).argmax(1) == places


def _clearly_better(first: Tensor, second: Tensor) -> bool:
    """From which of the same samples each answered rightly."""
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    odds = [(int(right.sum()) + 0.5) / (int((~right).sum()) + 0.5) for right in (first, second)]
    return odds[0] > _ODDS * odds[1] and wins - losses > _ERRORS * math.sqrt(wins + losses)
