"""Each part of the paper's procedure, as the plugin runs it."""

import copy

import pytest
import torch
from torch import nn

from hdfa_plugins import HyperbolicClassifier, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.core.estimators import PaperEstimator
from hdfa_plugins.core.inner_loop import WEIGHT_RADIUS
from tests.avalanche.support import DIM, HARD, blobs, classic, learning, mlp, naive, run

OLD_X, OLD_Y = blobs(range(6), seed=1).tensors


def paper(**changes):
    return HDFAPlugin(Settings.paper(**{"meta_steps": 0} | changes))


@pytest.fixture
def estimated(monkeypatch):
    """The moments of every estimate."""
    calls, estimate = [], PaperEstimator.forward

    def watch(self, moments, *pairs):
        calls.append(moments)
        return estimate(self, moments, *pairs)

    monkeypatch.setattr(PaperEstimator, "forward", watch)
    return calls


def test_the_second_stage_splits_each_class_anew_at_each_step(estimated):
    naive(mlp(), paper(meta_steps=3)).train(classic(per_class=80).train_stream[0])
    steps = [m for m in estimated if m.mean.ndim == 3]
    assert [m.count.unique().tolist() for m in steps] == [[16]] * 3
    assert not torch.equal(steps[0].mean, steps[1].mean)


def test_five_exemplars_feed_each_step_and_all_samples_the_statistics(estimated):
    plugin = paper()
    naive(mlp(), plugin).train(classic((6, 4)).train_stream)
    steps = [m for m in estimated if m.count.unique().tolist() == [5]]
    assert [len(m.mean) for m in steps] == [6] * 4
    assert not torch.equal(steps[0].mean, steps[1].mean)
    assert plugin._state.known.model.statistics.count.tolist() == [24] * 10


@pytest.mark.parametrize("head", [nn.Linear, HyperbolicClassifier])
def test_the_weights_keep_one_radius(head):
    plugin = paper()
    naive(mlp(head(16, 10)), plugin, train_epochs=3).train(classic().train_stream)
    classifier = plugin.predictor().classifier
    radii = classifier.to_tangent(classifier.weight).norm(dim=1)
    torch.testing.assert_close(radii, torch.full((10,), WEIGHT_RADIUS))


def test_classes_that_no_step_trained_are_fitted():
    def accuracy(**changes):
        torch.manual_seed(0)
        strategy = naive(nn.Linear(DIM, 10), plugin := paper(**changes), train_epochs=0)
        return run(strategy, classic()), plugin.predictor().classifier.weight

    (score, fitted), (_, means) = accuracy(), accuracy(inner_steps=0)
    assert score > 0.95 and not torch.allclose(fitted, means, atol=1e-3)


def test_distillation_holds_the_exemplars_features():
    def movement(**changes):
        torch.manual_seed(0)
        model, (first, second) = mlp(), classic((6, 4)).train_stream
        strategy = naive(model, paper(**changes), train_epochs=10)
        strategy.train(first)
        before = copy.deepcopy(model[:2])
        strategy.train(second)
        return float((model[:2](OLD_X) - before(OLD_X)).detach().norm())

    assert movement() < 0.8 * movement(distillation_weight=0)


def test_without_exemplars_the_statistics_are_rehearsed():
    def old_loss(**changes):
        torch.manual_seed(0)
        plugin = paper(exemplars=0, **changes)
        learning(mlp(), plugin, rate=0.01).train(classic(**HARD).train_stream)
        x, y = blobs(range(6), seed=1, **HARD).tensors
        return float(nn.functional.cross_entropy(plugin.predictor()(x), y).detach())

    assert old_loss() < 0.8 * old_loss(augmentation_weight=0)
