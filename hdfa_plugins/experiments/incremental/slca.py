"""SLCA: Zhang et al., "Slow Learner with Classifier Alignment", ICCV 2023.

The backbone learns far more slowly than the head, and each experience trains only its own classes'
logits. Afterwards the head is trained again, on draws from a Gaussian for each class.
"""

from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision, identity_like
from hdfa_plugins.experiments.incremental.baselines import ClassMoments, experience_features

# The alignment's numbers are those of the authors' code.
_EPOCHS = 5
_DRAWS = 256  # a class and epoch, and also the size of a batch
_RATE = 0.01
_TEMPERATURE = 0.1  # of the logits, once they are scaled to unit length
_RIDGE = 1e-4  # of a covariance, in its mean eigenvalues
_MASKED = -1e4


class SlowLearner(SupervisedPlugin):
    """For a model of a `backbone` and a linear `head`, which are its optimiser's two groups.

    The backbone's rate is `slowness` times the head's, from the experience `slow_from` on.
    """

    def __init__(self, slowness: float, slow_from: int) -> None:
        super().__init__()
        self.slowness, self.slow_from, self.moments = slowness, slow_from, ClassMoments()

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        head, backbone = strategy.optimizer.param_groups
        is_slow = strategy.clock.train_exp_counter >= self.slow_from
        backbone["lr"] = head["lr"] * (self.slowness if is_slow else 1)

    def after_forward(self, strategy: Any, **kwargs: Any) -> None:
        present = strategy.experience.classes_in_this_experience
        strategy.mb_output = _only(strategy.mb_output, present)

    def after_eval_forward(self, strategy: Any, **kwargs: Any) -> None:
        strategy.mb_output = _only(strategy.mb_output, list(self.moments))

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        features, labels = experience_features(strategy, strategy.model.backbone)
        with full_precision(features.device):
            self.moments.add(features, labels)
            align(strategy.model.head, self.moments)


def align(head: nn.Module, moments: ClassMoments) -> None:
    """Train a linear head on draws of all classes. Normalised logits keep it from overfitting."""
    ids, means, roots = list(moments), [], []
    for count, mean, scatter in moments.values():
        covariance = scatter / max(1, count - 1)
        ridge = (_RIDGE * covariance.diagonal().mean() + 1e-8) * identity_like(len(mean), mean)
        means.append(mean)
        roots.append(torch.linalg.cholesky(covariance + ridge))
    optimizer = torch.optim.SGD(head.parameters(), _RATE, 0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCHS)
    centres, lower = torch.stack(means)[:, None], torch.stack(roots)
    for _ in range(_EPOCHS):
        noise = torch.randn_like(centres.expand(-1, _DRAWS, -1))
        draws = (centres + noise @ lower.mT).flatten(0, 1)
        for rows in torch.randperm(len(draws), device=draws.device).split(_DRAWS):
            logits = nn.functional.normalize(head(draws[rows])[:, ids]) / _TEMPERATURE
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, rows // _DRAWS).backward()
            optimizer.step()
        schedule.step()
    optimizer.zero_grad()


def _only(logits: Tensor, ids: list[int]) -> Tensor:
    others = torch.ones_like(logits[0], dtype=torch.bool)
    others[ids] = False
    return logits.masked_fill(others, _MASKED)
