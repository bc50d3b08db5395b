"""Strategies that HDFA cannot join, and why."""

from typing import Any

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
