"""With GradScaler, the plugin's own weights train as they do without it."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch.testing import assert_close

from hdfa_plugins import Settings
from hdfa_plugins.avalanche import HDFAPlugin
from tests.avalanche.support import classic, mlp, options

pytestmark = pytest.mark.parametrize(
    "settings", [Settings(pairs=2), Settings.paper(meta_steps=0)], ids=["default", "paper"]
)


class Scaled(Naive):
    def backward(self):
        self.scaler.scale(self.loss).backward()

    def optimizer_step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class Watch(SupervisedPlugin):
    """Notes the plugin's own weights before and after each update."""

    def __init__(self, plugin):
        super().__init__()
        self.plugin, self.before, self.after = plugin, [], []

    def weights(self):
        return torch.cat([p.detach().flatten() for p in self.plugin._stepper._own.parameters])

    def after_backward(self, strategy, **_):
        self.before.append(self.weights())

    def after_update(self, strategy, **_):
        self.after.append(self.weights())


def train(settings, scaler, overflows=()):
    torch.manual_seed(0)
    model, watch = mlp(), Watch(plugin := HDFAPlugin(settings, exemplars=4))
    model[0].bias.register_hook(lambda g: g * torch.inf if len(watch.after) in overflows else g)
    strategy = Scaled(model=model, **options(model, [plugin, watch]))
    strategy.scaler = scaler
    strategy.train(classic(per_class=24).train_stream[:2])
    return watch


def test_every_step_is_the_unscaled_one(settings):
    scaled = train(settings, torch.amp.GradScaler("cpu", growth_interval=2))
    plain = train(settings, torch.amp.GradScaler("cpu", enabled=False))
    assert_close(scaled.after, plain.after, atol=1e-5, rtol=1e-4)


def test_a_step_that_overflows_in_the_network_alone_is_skipped(settings):
    watch = train(settings, torch.amp.GradScaler("cpu"), overflows=(0, 3, 6))
    moves = [(a - b).abs().max() for a, b in zip(watch.before, watch.after, strict=True)]
    assert [step for step, move in enumerate(moves) if not move > 1e-6] == [0, 3, 6]
    assert len(moves) == 8 and watch.after[-1].isfinite().all()
