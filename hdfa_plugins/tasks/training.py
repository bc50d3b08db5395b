"""What the episodic fitting procedures are told about the run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from hdfa_plugins._support.distributed import follow_first_rank
from hdfa_plugins.method.meta_training import History, meta_train
from hdfa_plugins.method.settings import Settings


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
