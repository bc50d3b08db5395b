"""Fitting the few-shot and the zero-shot learner to base classes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from hdfa_plugins._support.distributed import follow_first_rank
from hdfa_plugins._support.structures import Keys, leaves, with_leaves
from hdfa_plugins.core.meta_training import History, meta_train
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.episodic.attributes import Samples
from hdfa_plugins.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.episodic.zero_shot import AttributeLearner


@dataclass(frozen=True)
class Training:
    """The backbone behind the features is fine-tuned, in place, if `backbone_lr` is above 0."""

    settings: Settings
    backbone: nn.Module
    backbone_lr: float = 0.0
    show_progress: bool = True
    checkpoint: Path | None = None

    def run(
        self,
        learner: nn.Module,
        loss: Callable[..., Tensor],
        validate: Callable[[], float],
        measure_again: Callable[[], None],
        next_inputs: Callable[[], Sequence[Tensor]] | None = None,
    ) -> History:
        """Meta-train. Once the backbone has moved, `measure_again` precedes each validation."""
        moved = False

        def step(*inputs: Tensor) -> Tensor:
            nonlocal moved
            moved = self.backbone_lr > 0
            return loss(*inputs)

        def check() -> float:
            if moved:
                measure_again()
            return validate()

        follow_first_rank(learner)
        history = meta_train(
            learner,
            step,
            check,
            self.settings,
            next_inputs=next_inputs,
            backbone=self.backbone,
            backbone_lr=self.backbone_lr,
            show_progress=self.show_progress,
            checkpoint=self.checkpoint,
        )
        follow_first_rank(learner)
        return history


def measure_base_classes(
    features: Tensor,
    rows: Tensor,
    validation: Sequence[Batch],
    settings: Settings,
    *,
    boost: bool,
    open_set: bool,
) -> EpisodicLearner:
    """A learner of base `features` (N, d) of the classes `rows`, with the metric that validates."""
    learner = EpisodicLearner(features.shape[1], settings).to(features.device)
    learner.metric.fit(features, rows)
    learner.duplicates.fit(features, rows)
    learner.choose_metric(validation, boost)
    if boost:
        learner.choose_prior(features, rows, validation)
    if open_set:
        learner.calibrate_rejection(validation)
    return learner


def meta_train_episodic(
    learner: EpisodicLearner,
    validation: list[Batch],
    read_base: Callable[[], tuple[Tensor, Tensor]],
    read_validation: Callable[[], list[Batch]],
    steps: Iterator[Sequence[Batch]],
    training: Training,
) -> History:
    """Meta-train on the episodes of `steps`, and stop early on `validation`.

    The readers give features by the backbone as it then is: those of the base classes with their
    class rows, and the validation episodes.
    """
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

    return training.run(
        learner, loss, lambda: learner.validate(validation), measure_again, next_inputs
    )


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


def _tensors(batches: Sequence[Batch]) -> dict[Keys, Tensor]:
    return {path: part for path, part in leaves(batches).items() if part is not None}


def _loss(learner: EpisodicLearner, batches: Sequence[Batch]) -> Tensor:
    total = torch.stack([learner.loss(batch) * len(batch.query) for batch in batches])
    return total.sum() / sum(len(batch.query) for batch in batches)


def fit_zero_shot(
    seen: Samples,
    novel: Samples,
    read: Callable[[], tuple[Samples, Samples]],
    steps: Iterator[Sequence[tuple[Tensor, Tensor, Tensor]]],
    training: Training,
) -> tuple[AttributeLearner, History]:
    """Choose the regression on the validation classes, meta-train, and let those classes join.

    `read` gives the `seen` and the `novel` classes again, by the backbone as it then is. `steps`
    gives each training step's episodes, as the arguments of `AttributeLearner.loss`.
    """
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
