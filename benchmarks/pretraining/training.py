"""Training the ODEs: first the constant states that serve without them, and then their fields."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from random import Random

import torch
from torch import nn

from benchmarks.pretraining.objectives import task_loss
from benchmarks.pretraining.tasks import Task
from hdfa_plugins import Settings
from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.core.estimators import PretrainedEstimator
from hdfa_plugins.core.estimators.pretrained import PretrainedODEs
from hdfa_plugins.core.settings import EPISODIC_CONSTANTS, INCREMENTAL_CONSTANTS
from hdfa_plugins.episodic.zero_shot import zero_shot_settings

_UNAUGMENTED = 0.1  # of the steps, which train for `augment=False`
_CONSTANT_STEPS = 0.06  # as a share of the fields' steps
# The gradient passes through the inner loop in this share of the incremental tasks that have at
# most so many numbers in their factors and means, and in all episodes.
_THROUGH_SHARE = 0.4
_THROUGH_NUMBERS = 1_000_000


def train(tasks: Sequence[Task], steps: int, seed: int) -> PretrainedODEs:
    with seeded(seed):
        odes, random = PretrainedODEs(), Random(seed)
    descend(odes, tasks, round(_CONSTANT_STEPS * steps), False, random)
    descend(odes, tasks, steps, True, random)
    return odes


def descend(
    odes: PretrainedODEs, tasks: Sequence[Task], steps: int, solve: bool, random: Random
) -> None:
    """Train the fields if the ODEs are to be solved, and otherwise their starting states."""
    groups = [
        [p for name, p in ode.named_parameters() if (name == "start") != solve]
        for ode in odes.children()
    ]
    parameters, rate = [p for group in groups for p in group], 2e-3 if solve else 0.05
    options = {"betas": (0.95, 0.995), "weight_decay": 0.05 * solve, "fused": True}
    optimizer = torch.optim.AdamW(parameters, rate, **options)  # type: ignore[arg-type]
    for step in progress(range(steps), "Training the ODEs" if solve else "Training the constants"):
        done, task, augmented = step / steps, random.choice(tasks), random.random() > _UNAUGMENTED
        optimizer.param_groups[0]["lr"] = rate * min(1, 30 * done + 0.01) * (1 - done)
        optimizer.zero_grad()
        estimator = estimator_with(odes, task.kind, solve, augmented)
        task_loss(estimator, task, _goes_through(task, random)).backward(inputs=parameters)
        # Tasks differ a hundredfold in their gradients, so each ODE's is clipped.
        if sum(nn.utils.clip_grad_norm_(group, 1.0) for group in groups) < torch.inf:
            optimizer.step()


def _goes_through(task: Task, random: Random) -> bool:
    numbers = task.moments.factor.numel() + 20 * task.moments.mean.numel()
    chosen = numbers < _THROUGH_NUMBERS and random.random() < _THROUGH_SHARE
    return chosen or task.kind != "incremental"


@cache
def estimator_with(
    odes: PretrainedODEs, kind: str, solve: bool, augmented: bool
) -> PretrainedEstimator:
    """An estimator with these ODEs, and the default settings of that kind of task."""
    presets: dict[str, Callable[[], Settings]] = {
        "incremental": Settings,
        "episodic": Settings.episodic,
        "zero-shot": zero_shot_settings,
    }
    settings = replace(presets[kind](), flows=solve, augment=augmented, calibrate=False)
    constants = INCREMENTAL_CONSTANTS if kind == "incremental" else EPISODIC_CONSTANTS
    estimator = PretrainedEstimator(1, settings, constants)
    estimator.odes = odes
    return estimator
