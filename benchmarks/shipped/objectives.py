"""What each of the shipped flows is trained to do, through the code that users predict with."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.shipped.tasks import Task
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins.core.estimators.density import student, with_unknown
from hdfa_plugins.core.estimators.flows import SetFlow, SharedFlows
from hdfa_plugins.core.estimators.mixture import fit_mixture
from hdfa_plugins.core.estimators.pretrained import ShippedEngine
from hdfa_plugins.core.estimators.student import StudentT
from hdfa_plugins.core.estimators.survey import Survey, survey
from hdfa_plugins.core.meta_training import UNKNOWN
from hdfa_plugins.core.readout import Readout
from hdfa_plugins.core.settings import EPISODIC_CONSTANTS, INCREMENTAL_CONSTANTS, Settings

_RATES = torch.tensor([0.2, 0.1, 0.05, 0.02])  # of false rejections, whose thresholds are learned
_FACTORS = torch.logspace(-2, 1.5, 22)  # on logits, of which a loss may take the best
# Cross-entropy alone leaves the readout where it is well calibrated, and a point less accurate.
_ERRORS, _MARGIN_SHARE = 4.0, 0.15
_AS_CLASSIFIER, _AS_DENSITY = 0.25, 0.3  # the weights of the distributions' own two losses


class Case(NamedTuple):
    """A task with the weights in the ball that some flows have fitted to it."""

    task: Task
    on: bool
    augmented: bool
    weights: Tensor
    distances: Tensor  # from its queries to those


@torch.no_grad()
def case_of(flows: SharedFlows, task: Task, on: bool, augmented: bool) -> Case:
    readout, _ = _engine(flows, task.kind, on, augmented)(task.moments)
    return Case(task, on, augmented, readout.weights, readout.distances(task.queries))


def shapes_loss(flows: SharedFlows, task: Task, augmented: bool) -> Tensor:
    """The distance readout's cross-entropy, through the inner loop.

    Two more terms keep the distributions estimates of the classes, and so worth sampling: their
    cross-entropy as Gaussian classifiers, and the queries' log-likelihood under their diagonals.
    """
    readout: Readout
    readout, estimate = _engine(flows, task.kind, True, augmented)(task.moments)
    known, real = task.labels != UNKNOWN, estimate.real
    x, labels = task.queries[..., known, :], task.labels[known]
    mean, variance = (
        (real.prototype + real.mean) / estimate.gain,
        real.variance() / estimate.gain**2,
    )
    precision = 1 / (variance.mean(-2, keepdim=True) + 0.3 * variance.mean((-2, -1), keepdim=True))
    gaussian = x @ (mean * precision).mT - (mean.square() * precision).sum(-1).unsqueeze(-2) / 2
    own = variance[..., labels, :]
    far = ((x - mean[..., labels, :]).square() / own).mean(-1)
    surprise = (own.log().mean(-1) + 5 * (far / 4).log1p()) / 2
    by_distance, by_density = (_best_entropy(task, z) for z in (readout.logits(x), gaussian))
    return (
        by_distance
        + _AS_CLASSIFIER * by_density
        + _AS_DENSITY * (surprise @ _shares(labels)).mean()
    )


def readout_loss(flows: SharedFlows, case: Case) -> Tensor:
    """Class-balanced cross-entropy among the classes, and between known and unknown."""
    known, softplus = case.task.labels != UNKNOWN, nn.functional.softplus
    logits, score = _answers(flows, case)
    of_known = (softplus(score[..., known]) @ _shares(case.task.labels[known])).mean()
    return (
        _entropy(case.task, logits[..., known, :], _ERRORS)
        + of_known
        + softplus(-score[..., ~known]).mean()
    )


class Whole(NamedTuple):
    """What the flow `parts` is given, and the whole classes' logits of the known queries."""

    case: Case
    found: Survey
    mean: Tensor
    logits: Tensor


@torch.no_grad()
def whole_of(flows: SharedFlows, case: Case) -> Whole:
    (found, density), known = _density(flows, case), case.task.labels != UNKNOWN
    logits = density.terms(case.task.queries, density.nearness(case.distances)).logits
    return Whole(case, found, density.mean / density.whiten, logits[known])


def parts_loss(flows: SharedFlows, whole: Whole) -> Tensor:
    (task, on, augmented, *_), found = whole.case, whole.found
    mixture = fit_mixture(flows, task.moments, found, whole.mean, on, augmented)
    x = task.queries[task.labels != UNKNOWN] - found.spread.centre
    return _entropy(task, mixture.logits(x, whole.logits), _ERRORS)


class KnownScores(NamedTuple):
    given: tuple[object, ...]  # to the threshold's flow
    scores: Tensor
    shares: Tensor


@torch.no_grad()
def known_scores(flows: SharedFlows, case: Case) -> KnownScores:
    given, known = [], case.task.labels != UNKNOWN
    with flows.threshold.register_forward_pre_hook(lambda _, args: given.append(args)):
        score = _answers(flows, case)[1]
    return KnownScores(given[0], score[..., known], _shares(case.task.labels[known]))


def pinball_loss(flow: SetFlow, known: KnownScores) -> Tensor:
    """It is least where each threshold is exceeded by its share of the scores."""
    location, width = (value.mean(-2, keepdim=True) for value in flow(*known.given).values())
    above = known.scores.unsqueeze(-1) - (location - width.exp() * _RATES.logit())
    return (known.shares @ ((above.relu() - _RATES * above) / _RATES.sqrt())).mean()


@cache
def _engine(flows: SharedFlows, kind: str, on: bool, augmented: bool) -> ShippedEngine:
    incremental = kind == "incremental"
    settings = Settings() if incremental else Settings.episodic()
    settings = replace(settings, flows=on, augment=augmented, readout="distance", calibrate=False)
    engine = ShippedEngine(
        1, settings, INCREMENTAL_CONSTANTS if incremental else EPISODIC_CONSTANTS
    )
    engine.shared = flows
    return engine


def _density(flows: SharedFlows, case: Case) -> tuple[Survey, StudentT]:
    moments = case.task.moments._replace(parts=None)
    found = survey(flows, moments, on=case.on, augmented=case.augmented)
    switches = {"on": case.on, "augmented": case.augmented}
    return found, student(flows, moments, found, case.weights, {}, **switches)


def _answers(flows: SharedFlows, case: Case) -> tuple[Tensor, Tensor]:
    found, bare = _density(flows, case)
    density = with_unknown(flows, bare, found, case.weights, on=case.on, augmented=case.augmented)
    terms = density.terms(case.task.queries, nearness := density.nearness(case.distances))
    tensors = {path: t for path, t in leaves((density, terms)).items() if isinstance(t, Tensor)}
    fixed, read = with_leaves((density, terms), {path: t.detach() for path, t in tensors.items()})
    return terms.logits, fixed._replace(signs=density.signs).unknown(read, nearness)


def _entropy(task: Task, logits: Tensor, errors: float = 0.0) -> Tensor:
    """Of the known queries' logits (..., N, C). Any dimensions before the task's own are kept.

    `errors` weighs a smooth error rate beside it, which no temperature can change.
    """
    labels, count = task.labels[task.labels != UNKNOWN], task.moments.count
    if (predicted := task.moments.predicted) is not None:
        # A penalty that is chosen on validation balances seen classes against unseen ones.
        logits = logits.masked_fill(predicted[labels] != predicted.mT, -1e4)
    # A scarce class counts up to 2.3 times. The best mean accuracy would all but give it up.
    favoured = _shares(labels) * (1 + 1.3 * count[..., labels, 0] ** -0.7)
    chances = logits.log_softmax(-1)
    entropy = -chances.gather(-1, labels[:, None].expand(*chances.shape[:-1], 1)).squeeze(-1)
    if errors:
        own = nn.functional.one_hot(labels, logits.shape[-1]).bool()
        margin = -entropy - chances.masked_fill(own, -1e4).amax(-1)
        width = margin.abs().mean(-1, keepdim=True) * _MARGIN_SHARE + 1e-3
        entropy = entropy + errors * (-margin / width).sigmoid()
    return (entropy * favoured).flatten(-favoured.ndim).sum(-1) / favoured.sum()


def _best_entropy(task: Task, logits: Tensor) -> Tensor:
    return _entropy(task, _FACTORS.view(-1, *[1] * logits.ndim) * logits).min()


def _shares(labels: Tensor) -> Tensor:
    share = 1 / labels.bincount()[labels]
    return share / share.sum()
