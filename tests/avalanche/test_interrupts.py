"""After an interrupt or an error, the plugin answers as at the last finished experience."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from torch import nn

from hdfa_plugins import HyperbolicClassifier, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.core.model import Model
from tests.avalanche.support import DIM, accuracy, blobs, classic, mlp, naive

X = 0.3 * blobs(per_class=3, seed=1).tensors[0]  # between the classes, where any change shows


def interrupt(*_, **__):
    raise KeyboardInterrupt


class Stop(SupervisedPlugin):
    def at(self, callback):
        """At the second call from now, or at the first if the callback comes once."""
        calls = iter([callback.endswith("exp"), True])
        setattr(self, callback, lambda *_, **__: next(calls, False) and interrupt())


MODELS = {
    "moving": mlp,
    "frozen": lambda: nn.Linear(DIM, 10),
    "hyperbolic": lambda: mlp(HyperbolicClassifier(16)),
}


@pytest.mark.parametrize(
    "moment", ["before_training_exp", "before_forward", "after_training_epoch", "refit"]
)
@pytest.mark.parametrize(
    ("model", "settings"),
    [*((name, Settings()) for name in MODELS), ("moving", Settings.paper(meta_steps=0))],
    ids=[*MODELS, "paper"],
)
def test_the_last_finished_experience_answers(model, settings, moment, monkeypatch):
    plugin, stop, benchmark = HDFAPlugin(settings), Stop(), classic()
    strategy = naive(model := MODELS[model](), plugin, stop, train_epochs=2)
    strategy.train(benchmark.train_stream[0])
    before, score = plugin.predictor(), accuracy(strategy, benchmark.test_stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if moment == "refit":
            stop.after_training_epoch = lambda *_, **__: patch.setattr(Model, "refit", interrupt)
        else:
            stop.at(moment)
        strategy.train(benchmark.train_stream[1])
    assert torch.equal(plugin.predictor()(X), before(X))
    assert torch.equal(plugin.predictor().unknown_score(X), before.unknown_score(X))
    assert accuracy(strategy, benchmark.test_stream) == score
    assert not any(module._forward_pre_hooks for module in model.modules())
    strategy.plugins.remove(stop)
    strategy.train(benchmark.train_stream[1])
    assert accuracy(strategy, benchmark.test_stream) > score + 0.15


def test_nothing_is_known_after_an_interrupt_in_the_first_experience():
    plugin, stop, benchmark = HDFAPlugin(), Stop(), classic()
    stop.at("before_forward")
    with pytest.raises(KeyboardInterrupt):
        (strategy := naive(mlp(), plugin, stop)).train(benchmark.train_stream[0])
    assert accuracy(strategy, benchmark.test_stream) == pytest.approx(0.1)
    with pytest.raises(ValueError, match="not been trained"):
        plugin.predictor()
