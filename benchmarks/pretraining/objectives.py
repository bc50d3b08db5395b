"""What the pretrained ODEs are trained to do, through the code that users predict with."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.pretraining.tasks import Task
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins.core.distributions import Readout
from hdfa_plugins.core.estimators import PretrainedEstimator
from hdfa_plugins.core.inner_loop import fit_weights
from hdfa_plugins.core.meta_training import UNKNOWN

_RATES = torch.tensor([0.2, 0.1, 0.05, 0.02])  # of false rejections, whose thresholds are learned
_INVERSE_TEMPERATURES = torch.logspace(-2, 1.5, 22)
# Cross-entropy alone leaves the logits where they are well calibrated, and a point less accurate.
# So a smoothed error rate is added, whose sigmoid is this share of the mean margin wide.
_ERROR_WEIGHT = 4.0
_MARGIN_SHARE = 0.15
# The weights of the other losses, against that of the logits.
_DISTANCE_WEIGHT = 0.5
_UNKNOWN_WEIGHT = 0.5
_THRESHOLD_WEIGHT = 0.1


def task_loss(estimator: PretrainedEstimator, task: Task, through_weights: bool) -> Tensor:
    """The sum of the losses of the logits, the unknown score and its threshold.

    With `through_weights`, gradients also pass through the inner loop, and the distance readout
    has a loss too. That is the paper's bi-level optimisation, and costs several times as much.
    """
    distributions, known = estimator(task.moments), task.labels != UNKNOWN
    with torch.set_grad_enabled(through_weights and torch.is_grad_enabled()):
        given = distributions if through_weights else _detached(distributions)
        weights = fit_weights(given, estimator.settings)
    scale, kappa = distributions.inner_loop.readout_scale, distributions.kappa
    readout = Readout(weights, weights.shape[-2], kappa, scale, in_ball=False)
    distances, loss = readout.distances(task.queries), torch.zeros(())
    if through_weights:
        by_distance = -scale * distances[..., known, :]
        tempered = _INVERSE_TEMPERATURES.view(-1, *[1] * by_distance.ndim) * by_distance
        loss = _DISTANCE_WEIGHT * _entropy(task, tempered).min()
    if task.kind == "zero-shot":
        return loss

    density = distributions.density.for_weights(weights)
    centred, nearness = task.queries - density.centre, density.nearness(distances)
    q = density.mahalanobis(z := centred * density.classes.whiten)
    whole = density.whole_logits(q, nearness)
    loss = loss + _entropy(task, whole[..., known, :], _ERROR_WEIGHT)
    if density.mixture is not None:
        mixed = density.mixture.logits(centred[known].detach(), whole[known].detach())
        loss = loss + _entropy(task, mixed, _ERROR_WEIGHT)

    # The unknown score reads the classifier, and has no say in it.
    fixed = replace(_detached(density), ood_weights=density.ood_weights)
    score = fixed.unknown(*_detached((z, q, nearness, whole.softmax(-1))))
    shares, softplus = _shares(task.labels[known]), nn.functional.softplus
    detection = (softplus(score[..., known]) @ shares).mean() + softplus(-score[..., ~known]).mean()
    # The pinball loss is least where each threshold is exceeded by its share of the known scores.
    thresholds = density.location - density.width * _RATES.logit()
    above = score[..., known, None].detach() - thresholds
    pinball = (shares @ ((above.relu() - _RATES * above) / _RATES.sqrt())).mean()
    return loss + _UNKNOWN_WEIGHT * detection + _THRESHOLD_WEIGHT * pinball


def _detached(value: Any) -> Any:
    tensors = {keys: t for keys, t in leaves(value).items() if isinstance(t, Tensor)}
    return with_leaves(value, {keys: t.detach() for keys, t in tensors.items()})


def _entropy(task: Task, logits: Tensor, error_weight: float = 0.0) -> Tensor:
    """The cross-entropy of the known queries' logits (..., N, C), balanced over the classes.

    Any dimensions before the task's own are kept.
    """
    labels, count = task.labels[task.labels != UNKNOWN], task.moments.count
    if (predicted := task.moments.predicted) is not None:
        # A penalty that is chosen on validation balances seen classes against unseen ones.
        logits = logits.masked_fill(predicted[labels] != predicted.mT, -1e4)
    # A scarce class counts up to 2.3 times. The best mean accuracy would all but give it up.
    favoured = _shares(labels) * (1 + 1.3 * count[..., labels, 0] ** -0.7)
    log_probabilities = logits.log_softmax(-1)
    entropy = -log_probabilities[..., torch.arange(len(labels)), labels]
    if error_weight:
        is_right = nn.functional.one_hot(labels, logits.shape[-1]).bool()
        margin = -entropy - log_probabilities.masked_fill(is_right, -1e4).amax(-1)
        width = margin.abs().mean(-1, keepdim=True) * _MARGIN_SHARE + 1e-3
        entropy = entropy + error_weight * (-margin / width).sigmoid()
    return (entropy * favoured).flatten(-favoured.ndim).sum(-1) / favoured.sum()


def _shares(labels: Tensor) -> Tensor:
    """A weight for each sample, such that all classes weigh alike."""
    share = 1 / labels.bincount()[labels]
    return share / share.sum()
