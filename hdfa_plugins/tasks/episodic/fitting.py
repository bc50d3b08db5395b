"""Fitting an episodic learner to base classes."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from hdfa_plugins.method.meta_training import History
from hdfa_plugins.tasks.episodic.learner import BOOSTS, Batch, EpisodicLearner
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
    validation = read_validation()
    learner.choose_metric(validation, BOOSTS if boost else [0.0])
    if boost:
        learner.choose_prior(features, rows, validation)
    if open_set:
        learner.calibrate_rejection(validation)

    # Batches pass as flat tensors, which a CUDA graph can replay.
    def next_inputs() -> list[Tensor]:
        return [part for batch in next(steps) for part in batch if part is not None]

    def loss(*parts: Tensor) -> Tensor:
        batches = [Batch(*parts[start : start + 4]) for start in range(0, len(parts), 4)]
        total = torch.stack([learner.loss(batch) * len(batch.query) for batch in batches])
        return total.sum() / sum(len(batch.query) for batch in batches)

    def measure_again() -> None:
        if not learner.uses_prior:  # A backbone is tuned to the prior as it stands.
            learner.metric.fit(*read_base())
        validation[:] = read_validation()

    history = training.run(
        learner, loss, lambda: learner.validate(validation), measure_again, next_inputs
    )
    return learner, history
