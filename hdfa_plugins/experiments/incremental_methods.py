"""Each method of `hdfa cil`, as a real Avalanche strategy."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from avalanche.core import SupervisedPlugin
from avalanche.models import NCMClassifier, TrainEvalModel
from avalanche.training import ER_ACE, ICaRL, Naive
from avalanche.training.plugins import (
    CurrentDataFeCAMUpdate,
    CurrentDataNCMUpdate,
    EvaluationPlugin,
    ReplayPlugin,
)
from avalanche.training.storage_policy import ClassBalancedBuffer
from torch import Tensor, nn

from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.core import presets
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.experiments.backbones import Multiscale
from hdfa_plugins.experiments.incremental_baselines import (
    GaussianClassifier,
    GaussianUpdate,
    RowwiseFeCAM,
)
from hdfa_plugins.experiments.training import Schedule

FROZEN = ("ncm", "fecam", "gaussian")  # These learn no weights after the base classes.


def make_strategy(
    method: str,
    network: Any,
    schedule: Schedule,
    settings: Settings,
    *,
    non_negative: bool,
    transform: Callable[[Tensor], Tensor] | None,
    **common: Any,
) -> Any:
    """`network` has a `backbone` and a `head`. All replay keeps `settings.exemplars` a class."""
    classes, size = network.head.out_features, settings.exemplars * network.head.out_features
    common |= {
        "optimizer": schedule.optimizer(network),
        "train_mb_size": schedule.batch_size,
        "train_epochs": schedule.epochs,
        "evaluator": EvaluationPlugin(),
    }
    plugins: list[Any] = [_Rate(schedule)]
    buffer = ClassBalancedBuffer(size, adaptive_size=False, total_num_classes=classes)
    if method == "icarl":
        strategy = ICaRL(
            feature_extractor=network.backbone,
            classifier=network.head,
            memory_size=settings.exemplars,
            buffer_transform=transform,
            fixed_memory=False,
            plugins=plugins,
            **common,
        )
        # Given no means, iCaRL puts every class yet to come at the origin, where it takes any
        # sample whose cosine to its own class is below a half. These are far from all samples.
        icarl = next(p for p in strategy.plugins if hasattr(p, "class_means"))
        icarl.class_means = dict(enumerate(torch.full_like(network.head.weight, 10)))
        return strategy
    if method == "er-ace":
        batch = min(schedule.batch_size, max(1, size // 2))
        strategy = ER_ACE(
            model=network, mem_size=size, batch_size_mem=batch, plugins=plugins, **common
        )
        strategy.storage_policy = buffer
        return strategy
    if method in FROZEN:
        centred = isinstance(network.backbone, Multiscale)
        classifier, update = {
            "ncm": (NCMClassifier(), CurrentDataNCMUpdate()),
            "fecam": (
                RowwiseFeCAM(non_negative and not centred, centred),
                CurrentDataFeCAMUpdate(),
            ),
            "gaussian": (GaussianClassifier(classes), GaussianUpdate()),
        }[method]
        network = TrainEvalModel(network.backbone, network.head, classifier)
        plugins.append(update)
    elif method == "replay":
        plugins.append(ReplayPlugin(size, storage_policy=buffer))
    elif method != "naive":
        plugins.append(HDFAPlugin(replace(settings, **presets.METHODS[method])))
    return Naive(model=network, plugins=plugins, **common)


def bytes_per_class(method: str, strategy: Any, width: int, exemplar_bytes: int) -> int:
    """What a class costs to remember: exemplars, weights, and statistics as they are stored."""
    if method in presets.METHODS:
        state = next(p for p in strategy.plugins if isinstance(p, HDFAPlugin))._state
        assert state is not None
        held = nn.ModuleList([state.learner, state.classifier]).state_dict().values()
        return exemplar_bytes + sum(t.nbytes for t in held) // len(state.learner.statistics)
    floats = {
        "ncm": width,
        "fecam": width * (width + 1),
        "gaussian": width * (width + 1),
        "icarl": 2 * width + 1,
    }
    return 4 * floats.get(method, width + 1) + (
        0 if method in (*FROZEN, "naive") else exemplar_bytes
    )


class _Rate(SupervisedPlugin):
    """Runs the schedule afresh in each experience."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self.schedule = schedule

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        done = strategy.clock.train_exp_iterations / len(strategy.dataloader)
        strategy.optimizer.param_groups[0]["lr"] = self.schedule.rate(
            min(done, self.schedule.epochs)
        )
