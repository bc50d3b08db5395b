"""Beside the user's own plugins, in any order, and what the plugin offers them."""

import copy
from functools import partial

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from torch.nn.functional import cross_entropy, one_hot

from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.continual.rehearsal import Rehearsal
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.settings import Settings
from tests.avalanche.support import (
    ENOUGH,
    HARD,
    blobs,
    classic,
    learning,
    mlp,
    modern,
    naive,
    plugins_cross_entropy,
    protected,
    quick,
    same_state,
)
from tests.avalanche.test_zoo import OnData, shift


class SoftMixup(SupervisedPlugin):
    def before_training_iteration(self, strategy, **_):
        x, y = strategy.mb_x, one_hot(strategy.mb_y, 10).float()
        strategy.mbatch[:2] = x.lerp(x.flip(0), 0.2), y.lerp(y.flip(0), 0.2)


class PairedMixup(SupervisedPlugin):
    def before_training_iteration(self, strategy, **_):
        self.others = strategy.mb_y.flip(0)
        strategy.mbatch[0] = strategy.mb_x.lerp(strategy.mb_x.flip(0), 0.2)

    def before_backward(self, strategy, **_):
        strategy.loss = strategy.loss + cross_entropy(strategy.mb_output, self.others) / 4


class Restore(SupervisedPlugin):
    def after_training_epoch(self, strategy, **_):
        if strategy.clock.train_exp_epochs == 0:
            self.best = copy.deepcopy(strategy.model.state_dict())

    def after_training_exp(self, strategy, **_):
        strategy.model.load_state_dict(self.best)


@pytest.mark.parametrize("other", [SoftMixup, PairedMixup, Restore])
def test_the_order_of_plugins_does_not_matter(other):
    (x, y), predictors = blobs(seed=1, **HARD).tensors, []
    for order in (1, -1):
        torch.manual_seed(0)
        plugins = [other(), plugin := quick()][::order]
        strategy = learning(
            mlp(),
            *plugins,
            train_mb_size=8 if other is Restore else 24,
            evaluator=EvaluationPlugin(),
        )
        strategy.train(classic(**HARD).train_stream)
        predictors.append(plugin.predictor())
    torch.testing.assert_close(*(own(x).exp() for own in predictors), atol=1e-3, rtol=0)
    assert (predictors[0](x).argmax(1) == y).float().mean() > ENOUGH


def test_soft_labels_weigh_the_cross_entropies_of_their_classes():
    model, x = Model.of_width(4, Settings()), torch.randn(5, 4)
    model.classifier.add_classes([3, 1])
    model.classifier.weight.data.normal_()
    loss = partial(plugins_cross_entropy, Rehearsal(model, owned=True, arriving=2))
    soft = torch.tensor([0, 0.25, 0, 0.75]).expand(5, 4)
    one, three = (loss(x, [torch.full((5,), k)]) for k in (1, 3))
    torch.testing.assert_close(loss(x, [soft]), one / 4 + 3 * three / 4)


def test_exemplars_that_run_apart_get_soft_labels_too(monkeypatch):
    monkeypatch.setattr("hdfa_plugins.avalanche._step.joined", lambda *_: None)
    shapes = []

    def criterion(logits, labels):
        shapes.append(labels.ndim)
        return cross_entropy(logits, labels)

    strategy = naive(mlp(), SoftMixup(), quick(), criterion=criterion, evaluator=EvaluationPlugin())
    strategy.train(classic().train_stream)
    assert set(shapes) == {2} and len(shapes) > strategy.clock.train_iterations


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("callback", ["after_forward", "before_backward"])
def test_a_users_plugin_reads_the_features_of_both_networks(order, callback):
    model, plugin, other, earlier, checked = mlp(), quick(), SupervisedPlugin(), [None], []

    def check(strategy, **_):
        torch.testing.assert_close(plugin.features, model[:2](strategy.mb_x))
        assert plugin.features.requires_grad
        expected = earlier[-1] and earlier[-1](strategy.mb_x)
        torch.testing.assert_close(plugin.previous_features, expected)
        checked.append(expected is not None)

    setattr(other, callback, check)
    strategy = naive(model, *[other, plugin][::order])
    for experience in classic().train_stream:
        strategy.train(experience)
        earlier.append(copy.deepcopy(model[:2]))
    assert set(checked) == {False, True}
    with pytest.raises(ValueError, match="no batch in training"):
        _ = plugin.features


def test_samples_lie_where_the_present_network_puts_their_classes():
    model, plugin, (x, y) = mlp(), quick(), blobs(seed=1).tensors
    with pytest.raises(ValueError, match="not been trained"):
        plugin.sample(5)
    strategy, (first, *later) = naive(model, plugin), classic(shuffle=True).train_stream
    strategy.train(first)
    model[0].weight.data, model[0].bias.data = (p.data.roll(1, 0) for p in model[0].parameters())
    strategy.train(later)
    before, state = plugin.predictor(), torch.get_rng_state()
    features, labels = plugin.sample(50)
    means = torch.stack([model[:2](x[y == k]).mean(0) for k in range(10)])
    assert features.shape == (500, 16) and labels.bincount().tolist() == [50] * 10
    assert (torch.cdist(features, means).argmin(1) == labels).float().mean() > 0.9
    assert torch.equal(state, torch.get_rng_state()) and same_state(before, plugin.predictor())
    assert not torch.equal(plugin.sample(50, seed=1)[0], features)


def test_the_plugin_keeps_exemplars_where_the_buffer_lacks_a_transform():
    plugin = HDFAPlugin()
    strategy = learning(mlp(), OnData((shift, None)), ReplayPlugin(50), plugin)
    assert protected(strategy, modern(**HARD))
    (x, y), seen = plugin._state.own.samples.training[0], blobs(**HARD).tensors
    assert (shift(seen[0][seen[1] == y]) == x).all(1).any()
