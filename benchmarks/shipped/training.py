"""Training the shipped flows, through the readout that users predict with."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.shipped.tasks import Task
from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.progress import progress
from hdfa_plugins.method.ball.readout import Readout
from hdfa_plugins.method.meta_training import UNKNOWN
from hdfa_plugins.method.shipped.density import student as fit_student
from hdfa_plugins.method.shipped.flows import SetFlow, SharedFlows
from hdfa_plugins.method.shipped.student import StudentT
from hdfa_plugins.method.statistics.spaces import Raw

COUNT_CUES = {
    *("classes", "freedom", "no_freedom", "mean_count", "from_base", "from_nothing", "augmented"),
    *("log_count", "inverse_count", "relative_log_count", "relative_inverse_count"),
}
_RATES = torch.tensor([0.2, 0.1, 0.05, 0.02])  # of false rejections, whose thresholds are learned
_UNAUGMENTED = 0.15  # of the steps


def train(tasks: Sequence[Task], steps: int, seed: int, counts_only: bool = False) -> SharedFlows:
    """First the constant states, which serve without flows; then the flows; then the threshold."""
    with seeded(seed):
        flows, random = SharedFlows(), Random(seed)
    for flow in flows.children() if counts_only else ():
        assert isinstance(flow, SetFlow)
        seen = torch.tensor([name in COUNT_CUES for name in flow.cues])
        flow.read_cues.weight.data *= seen
        flow.read_cues.weight.register_hook(lambda gradient, seen=seen: gradient * seen)

    def loss(on: bool) -> Tensor:
        augmented = random.random() > (_UNAUGMENTED if on else 0.4)
        return task_loss(flows, random.choice(tasks), on, augmented)

    # Tasks differ a hundredfold in their gradients, so each of these is clipped by itself.
    groups = [[flows.task, flows.classes], [flows.unknown]]
    _descend(groups, lambda: loss(on=False), steps // 8, on=False)
    _descend(groups, lambda: loss(on=True), steps, on=True)

    some = random.sample(tasks, min(len(tasks), steps // 4))
    for on in (False, True):
        cases = [
            _known_scores(flows, task, on, random.random() > _UNAUGMENTED)
            for task in some[: None if on else 1 + len(some) // 6]
        ]
        pinball = partial(_pinball, flows.threshold, cases, random)
        _descend([[flows.threshold]], pinball, steps // (2 if on else 10), on)
    return flows


def task_loss(flows: SharedFlows, task: Task, on: bool, augmented: bool) -> Tensor:
    """Class-balanced cross-entropy among the classes, and between known and unknown."""
    labels, known = task.labels[task.labels != UNKNOWN], task.labels != UNKNOWN
    logits, score = _answers(flows, task, on, augmented)
    share, softplus = _shares(labels), nn.functional.softplus
    # A class of one sample counts double. The best mean accuracy would all but give it up.
    favoured = share * (1 + task.moments.count[..., labels, 0] ** -1.25)
    chances = logits[..., known, :].log_softmax(-1)
    entropy = -chances.gather(-1, labels[:, None].expand(*chances.shape[:-1], 1)).squeeze(-1)
    separation = (softplus(score[..., known]) @ share).mean() + softplus(-score[..., ~known]).mean()
    return (entropy * favoured).sum() / favoured.sum() + separation


def _answers(flows: SharedFlows, task: Task, on: bool, augmented: bool) -> tuple[Tensor, Tensor]:
    weights, one = task.weights[augmented], torch.ones(())
    student = fit_student(flows, task.moments, weights, on=on, augmented=augmented)
    readout = Readout(weights, weights.shape[-2], task.kappa, one, space=Raw())
    nearness = student.nearness(readout.distances(task.queries))
    terms = student.terms(task.queries, nearness)
    fixed = StudentT(*(t.detach() for t in student))._replace(signs=student.signs)
    return terms.logits, fixed.unknown(type(terms)(*(t.detach() for t in terms)), nearness)


@torch.no_grad()
def _known_scores(flows: SharedFlows, task: Task, on: bool, augmented: bool) -> tuple[Any, ...]:
    """What the threshold's flow is given, the known queries' scores, and their shares."""
    given, known = [], task.labels != UNKNOWN
    with flows.threshold.register_forward_pre_hook(lambda _, args: given.append(args)):
        score = _answers(flows, task, on, augmented)[1]
    return given[0], score[..., known], _shares(task.labels[known])


def _pinball(flow: SetFlow, cases: Sequence[tuple[Any, ...]], random: Random) -> Tensor:
    """It is least where each threshold is exceeded by its share of the scores."""
    given, score, share = random.choice(cases)
    location, width = (value.mean(-2, keepdim=True) for value in flow(*given).values())
    above = score.unsqueeze(-1) - (location - width.exp() * _RATES.logit())
    return (share @ ((above.relu() - _RATES * above) / _RATES.sqrt())).mean()


def _shares(labels: Tensor) -> Tensor:
    share = 1 / labels.bincount()[labels]
    return share / share.sum()


def _descend(
    groups: Iterable[Sequence[SetFlow]], loss: Callable[[], Tensor], steps: int, on: bool
) -> None:
    """Train the flows' weights if they are `on`, and otherwise their starting states."""
    parts = [
        [p for flow in group for p in flow.parameters() if (p is not flow.start) == on]
        for group in groups
    ]
    parameters, rate = [p for part in parts for p in part], 2e-3 if on else 0.05
    optimizer = torch.optim.AdamW(
        parameters, rate, (0.95, 0.995), weight_decay=0.05 * on, fused=True
    )
    for step in progress(range(steps), "Training the flows" if on else "Training the constants"):
        done = step / steps
        optimizer.param_groups[0]["lr"] = rate * min(1, 30 * done + 0.01) * (1 - done)
        optimizer.zero_grad()
        loss().backward(inputs=parameters)
        if all(nn.utils.clip_grad_norm_(part, 1.0).isfinite() for part in parts):
            optimizer.step()
