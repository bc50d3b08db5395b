"""Fitting an episodic learner to base classes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hdfa_plugins._support.structures import Path, leaves, with_leaves
from hdfa_plugins.method.meta_training import History
from hdfa_plugins.tasks.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.tasks.training import Training


def fit_episodic(
    read_base: Callable[[], tuple[Tensor, Tensor]],
    read_validation: Callable[[], list[Batch]],
    steps: Iterator[Sequence[Batch]],
    training: Training,
    *,
    boost: bool,
    open_set: bool,
) -> tuple[EpisodicLearner, History]:
    """Measure the base classes, choose the metric on validation episodes, and meta-train.

    The readers give features by the backbone as it then is: those of the base classes with their
    class rows, and the validation episodes. `steps` gives each training step's episodes.
    """
    features, rows = read_base()
    learner = EpisodicLearner(features.shape[1], training.settings).to(features.device)
    learner.metric.fit(features, rows)
    learner.duplicates.fit(features, rows)
    validation = read_validation()
    learner.choose_metric(validation, boost)
    if boost:
        learner.choose_prior(features, rows, validation)
    if open_set:
        learner.calibrate_rejection(validation)

    batches: list[Batch] = []  # of the step in hand

    def loss(*parts: Tensor) -> Tensor:
        return _loss(
            learner, with_leaves(batches, dict(zip(_tensors(batches), parts, strict=True)))
        )

    # Batches pass as flat tensors, which a CUDA graph can replay.
    def next_inputs() -> list[Tensor]:
        batches[:] = next(steps)
        return list(_tensors(batches).values())

    def measure_again() -> None:
        if not learner.uses_prior:  # A backbone is tuned to the prior as it stands.
            learner.metric.fit(*read_base())
        validation[:] = read_validation()

    history = training.run(
        learner, loss, lambda: learner.validate(validation), measure_again, next_inputs
    )
    return learner, history


def train_backbone(
    read_validation: Callable[[], list[Batch]], steps: Iterator[Sequence[Batch]], training: Training
) -> History:
    """Train the backbone alone, through a learner that knows no base classes.

    Any measure of those would go stale at the first step, and the backbone would learn to suit it.
    """
    settings, support = replace(training.settings, meta_steps=0), read_validation()[0].support
    learner = EpisodicLearner(support.shape[-1], settings).to(support.device).requires_grad_(False)

    def loss() -> Tensor:
        return _loss(learner, [batch._replace(kept=None) for batch in next(steps)])

    return training.run(learner, loss, lambda: learner.validate(read_validation()), lambda: None)


def _tensors(batches: Sequence[Batch]) -> dict[Path, Tensor]:
    return {path: part for path, part in leaves(batches).items() if part is not None}


def _loss(learner: EpisodicLearner, batches: Sequence[Batch]) -> Tensor:
    total = torch.stack([learner.loss(batch) * len(batch.query) for batch in batches])
    return total.sum() / sum(len(batch.query) for batch in batches)
