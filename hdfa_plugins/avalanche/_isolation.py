"""Keeping Avalanche's evaluation from changing later training."""

from typing import Any

import torch
from avalanche.models import IncrementalClassifier


class EvaluationGuard:
    """Made before an evaluation; `restore` undoes its two side effects.

    Its data loaders draw from the global generator. And it grows incremental heads to the test
    classes, which in mid-training also takes them out of the optimiser.
    """

    def __init__(self, strategy: Any) -> None:
        # GDumb grows the model that it restarts from, too.
        models = [strategy.model, *(getattr(p, "init_model", None) for p in strategy.plugins)]
        self._heads = [
            (module, module.classifier, module.active_units)
            for model in models
            if model is not None
            for module in model.modules()
            if isinstance(module, IncrementalClassifier)
        ]
        self._random_state = torch.get_rng_state()

    def restore(self) -> None:
        torch.set_rng_state(self._random_state)
        for module, classifier, active_units in self._heads:
            module.classifier, module.active_units = classifier, active_units
