"""Fitting a zero-shot learner to seen classes."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from hdfa_plugins._support.distributed import follow_first_rank
from hdfa_plugins.method.meta_training import History
from hdfa_plugins.tasks.training import Training
from hdfa_plugins.tasks.zero_shot.learner import AttributeLearner
from hdfa_plugins.tasks.zero_shot.regression import Samples


def fit_zero_shot(
    read: Callable[[], tuple[Samples, Samples]],
    steps: Iterator[Sequence[tuple[Tensor, Tensor, Tensor]]],
    training: Training,
) -> tuple[AttributeLearner, History]:
    """Choose the regression on the validation classes, meta-train, and let those classes join.

    `read` gives the training and the validation classes, by the backbone as it then is. `steps`
    gives each training step's episodes, as the arguments of `AttributeLearner.loss`.
    """
    seen, novel = read()
    learner = AttributeLearner(seen.features.shape[1], training.settings).to(seen.features.device)
    held_out = learner.fit_most(seen)
    learner.choose(held_out, novel)

    def loss() -> Tensor:
        return torch.stack([learner.loss(*episode) for episode in next(steps)]).mean()

    def measure_again() -> None:
        nonlocal seen, novel, held_out
        seen, novel = read()
        held_out = learner.fit_most(seen)

    history = training.run(learner, loss, lambda: learner.validate(held_out, novel), measure_again)
    if training.backbone_lr:
        measure_again()
    learner.validate(held_out, novel)  # It sets the penalty of seen classes.
    learner.fit(seen.join(novel))
    follow_first_rank(learner)
    return learner, history
