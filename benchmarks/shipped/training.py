"""Training the shipped flows, in the order in which they depend on each other."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from random import Random
from typing import TypeVar

import torch
from torch import Tensor, nn

from benchmarks.shipped import objectives as o
from benchmarks.shipped.tasks import Task, is_large
from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.core.estimators.flows import SetFlow, SharedFlows

T = TypeVar("T")
_UNAUGMENTED = 0.15  # of the tasks
_LARGEST_SHAPED = 4_000_000  # numbers in a task's factors. The inner loop's gradient is dear.


def train(tasks: Sequence[Task], steps: int, seed: int) -> SharedFlows:
    with seeded(seed):
        flows, random = SharedFlows(), Random(seed)
    for stage in (whitening, shapes, readout, refinement):
        stage(flows, tasks, steps, random)
    return flows


def whitening(flows: SharedFlows, tasks: Sequence[Task], steps: int, random: Random) -> None:
    """The constants that serve without flows, and then the task's flow with a first readout."""
    cases = _cases(flows, tasks, False, random)
    # Tasks differ a hundredfold in their gradients, so each of these is clipped by itself.
    groups, loss = [[flows.task, flows.classes], [flows.unknown]], partial(o.readout_loss, flows)
    _descend(groups, loss, cases, steps // 8, False, random)
    _parts_and_threshold(flows, cases[: 1 + len(cases) // 3], steps // 10, False, random)
    _descend(groups, loss, [case._replace(on=True) for case in cases], steps * 2 // 3, True, random)


def shapes(flows: SharedFlows, tasks: Sequence[Task], steps: int, random: Random) -> None:
    """Its start stays at zero, so that without flows the statistical estimates are augmented."""

    def loss(task: Task) -> Tensor:
        return o.shapes_loss(flows, task, random.random() > _UNAUGMENTED)

    flows.task.requires_grad_(False)
    small = [
        t for t in tasks if t.moments.factor.numel() + 20 * t.moments.mean.numel() < _LARGEST_SHAPED
    ]
    _descend([[flows.shapes]], loss, small, steps // 4, True, random)
    flows.task.requires_grad_(True)


def readout(flows: SharedFlows, tasks: Sequence[Task], steps: int, random: Random) -> None:
    """For the weights that the flows' distributions give."""
    cases = _cases(flows, tasks, True, random)
    groups, loss = [[flows.classes], [flows.unknown]], partial(o.readout_loss, flows)
    _descend(groups, loss, cases, steps * 2 // 3, True, random)
    _parts_and_threshold(flows, cases, steps * 2 // 3, True, random)


def refinement(flows: SharedFlows, tasks: Sequence[Task], steps: int, random: Random) -> None:
    """The whitening with the readout once more, and half of the time on tasks of large classes."""
    large, others = ([t for t in tasks if is_large(t) == wanted] for wanted in (True, False))
    others = random.sample(others, min(len(others), max(len(large) * 2, steps // 8)))
    usual, doubled = (_cases(flows, own, True, random) for own in (others, large))
    groups, loss = [[flows.task, flows.classes], [flows.unknown]], partial(o.readout_loss, flows)
    _descend(groups, loss, usual + 2 * doubled, steps // 3, True, random)
    _parts_and_threshold(flows, usual + doubled, steps // 4, True, random)


def _cases(flows: SharedFlows, tasks: Sequence[Task], on: bool, random: Random) -> list[o.Case]:
    read = progress([task for task in tasks if task.kind != "zero-shot"], "Fitting the weights")
    return [o.case_of(flows, task, on, random.random() > _UNAUGMENTED) for task in read]


def _parts_and_threshold(
    flows: SharedFlows, cases: Sequence[o.Case], steps: int, on: bool, random: Random
) -> None:
    wholes = [o.whole_of(flows, case) for case in cases if case.task.moments.parts]
    _descend(
        [[flows.parts]], partial(o.parts_loss, flows), wholes, steps * bool(wholes), on, random
    )
    known = [o.known_scores(flows, case) for case in cases]
    _descend(
        [[flows.threshold]], partial(o.pinball_loss, flows.threshold), known, steps, on, random
    )


def _descend(
    groups: Iterable[Sequence[SetFlow]],
    loss: Callable[[T], Tensor],
    cases: Sequence[T],
    steps: int,
    on: bool,
    random: Random,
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
        loss(random.choice(cases)).backward(inputs=parameters)
        if all(nn.utils.clip_grad_norm_(part, 1.0).isfinite() for part in parts):
            optimizer.step()
