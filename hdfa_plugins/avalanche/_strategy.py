"""Joining a strategy: refusing those that HDFA cannot join, and mending gaps in the callbacks.

Avalanche has no callback for two moments that the plugin needs, whatever the order of plugins. A
stand-in serves each, and takes itself away again as soon as it is used.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from avalanche.models import IncrementalClassifier

# By class name, so that strategies with optional dependencies need not be imported.
_REFUSED = {
    "SCR": "it trains on two views of each sample and has no logits in training",
    "StreamingLDA": "it takes no gradient steps, so no added loss can act",
    "FeatureReplay": "it rewraps the model and replays features past the backbone",
    "BiCPlugin": "it rescales every added loss and rewrites the logits in evaluation",
    "CoPEPlugin": "it has no classifier layer and rewrites the predictions in evaluation",
    "AR1": "it replays latent activations, so a batch's features do not match its inputs",
    "MER": "it updates the weights in a meta-step that never calls before_backward",
    "LaMAML": "it updates the weights in a meta-step that never calls before_backward",
}


def check_strategy(strategy: Any, plugin: object) -> None:
    if sum(isinstance(other, type(plugin)) for other in strategy.plugins) > 1:
        raise ValueError("The strategy has HDFAPlugin twice. Keep one.")
    for part in (strategy, *strategy.plugins):
        for kind in type(part).__mro__:
            if kind.__name__ in _REFUSED and kind.__module__.startswith("avalanche."):
                raise ValueError(
                    f"HDFAPlugin cannot work with {kind.__name__}: {_REFUSED[kind.__name__]}. "
                    "Use a strategy such as Naive, Replay or ER_ACE."
                )


class BeforeTheLoader:
    """Calls `act` once every plugin has adapted the training data, and none has yet read it."""

    def __init__(self, strategy: Any, act: Callable[[Any], None]) -> None:
        self._strategy, self._act = strategy, act
        self._own = vars(strategy).get("make_train_dataloader")
        strategy.make_train_dataloader = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        del self._strategy.make_train_dataloader
        if self._own is not None:
            self._strategy.make_train_dataloader = self._own
        self._act(self._strategy)
        return self._strategy.make_train_dataloader(*args, **kwargs)


class EditedLoader:
    """Passes one epoch's batches through `edit`, before any plugin sees them."""

    def __init__(self, strategy: Any, edit: Callable[[Any, Any], Any]) -> None:
        self._strategy, self._edit, self._loader = strategy, edit, strategy.dataloader
        strategy.dataloader = self

    def __iter__(self) -> Iterator[Any]:
        if self._strategy.dataloader is self:
            self._strategy.dataloader = self._loader
        return (self._edit(self._strategy, batch) for batch in self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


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
