"""Each part of the plugin, on a stream that needs it: with the part, and with it switched off."""

import copy

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins.avalanche import HDFAPlugin
from tests.avalanche.support import DIM, blobs, classic, learning, mlp, naive, protected, quick, run

pytestmark = pytest.mark.filterwarnings("ignore:HDFA meta-trains")
OLD_X, OLD_Y = blobs(range(6), seed=1).tensors


def old_accuracy(predict):
    return float((predict(OLD_X).argmax(1) == OLD_Y).float().mean())


def on_frozen_features(x, **changes):
    """The accuracy on (4 classes, samples, d) features, which arrive two classes at a time."""
    y = torch.arange(4).repeat_interleave(x.shape[1])
    train, test = (TensorDataset(x.flatten(0, 1)[k::2], y[k::2]) for k in (0, 1))
    benchmark = nc_benchmark(train, test, 2, False, shuffle=False)
    return run(naive(nn.Linear(x.shape[2], 4), quick(**changes), train_mb_size=100), benchmark)


def test_statistics_follow_a_network_that_moves(monkeypatch):
    def after_a_turn():
        torch.manual_seed(0)
        model, plugin = (
            nn.Sequential(nn.Linear(DIM, DIM), nn.Linear(DIM, 10)),
            quick(keep_first=False),
        )
        strategy = naive(model, plugin, optimizer=torch.optim.SGD(model.parameters(), 0.0))
        first, second = classic((6, 4)).train_stream
        strategy.train(first)
        model[0].weight.data = model[0].weight.data.roll(1, 0)
        strategy.train(second)
        return old_accuracy(plugin.predictor())

    assert after_a_turn() > 0.95
    monkeypatch.setattr("hdfa_plugins.continual.procedure.follow_drift", lambda *_: None)
    assert after_a_turn() < 0.5


def test_the_first_networks_features_keep_what_a_later_one_loses():
    def after_a_loss(**changes):
        torch.manual_seed(0)
        model, plugin = nn.Sequential(nn.Linear(DIM, DIM), nn.Linear(DIM, 10)), quick(**changes)
        strategy = naive(model, plugin, optimizer=torch.optim.SGD(model.parameters(), 0.0))
        first, second = classic((6, 4)).train_stream
        strategy.train(first)
        model[0].weight.data[1:] = 0
        strategy.train(second)
        return old_accuracy(plugin.predictor())

    assert after_a_loss() > 0.95
    assert after_a_loss(keep_first=False) < 0.85


def test_without_exemplars_no_sample_is_kept():
    plugin = HDFAPlugin(exemplars=0)
    assert protected(learning(mlp(), plugin))
    assert not len(plugin._state.own.samples) and not len(
        plugin._state.known.model.statistics.calibration
    )


def test_distillation_holds_the_features():
    def movement(**changes):
        torch.manual_seed(0)
        model, (first, second) = mlp(), classic((6, 4)).train_stream
        strategy = naive(model, quick(exemplars=0, **changes), train_epochs=5)
        strategy.train(first)
        before = copy.deepcopy(model[:2])
        strategy.train(second)
        return float((model[:2](OLD_X) - before(OLD_X)).detach().norm())

    stiff, loose, none = movement(keep_first=False), movement(), movement(distillation_weight=0)
    assert stiff < 0.8 * none and stiff < loose < 0.9 * none


def test_exemplars_reach_the_users_own_head():
    def remembered(exemplars):
        torch.manual_seed(0)
        model = nn.Linear(DIM, 10)
        run(naive(model, quick(exemplars=exemplars), train_epochs=20), classic())
        return float(nn.functional.cross_entropy(model(OLD_X), OLD_Y).detach())

    assert remembered(5) < 0.7 * remembered(0)


def test_the_augmentation_loss_rehearses_classes_that_have_no_exemplars():
    def old_loss(weight):
        torch.manual_seed(0)
        changes = {"exemplars": 0, "refit": False, "readout": "distance", "scale": 4.0}
        plugin = quick(augmentation_weight=weight, **changes)
        run(naive(nn.Linear(DIM, 10), plugin, train_epochs=40), classic())
        return float(nn.functional.cross_entropy(plugin.predictor()(OLD_X), OLD_Y).detach())

    assert old_loss(1.0) < 0.8 * old_loss(0.0)


def test_the_refit_by_the_augmentation_loss_parts_long_parallel_classes():
    x = torch.randn(4, 400, 16) * torch.tensor([4.0] + [0.25] * 15)
    x[1::2, :, :2] += torch.tensor([2.0, 1.2])
    x[2:, :, 2] += 5
    options = {"readout": "distance", "inner_steps": 20}
    assert on_frozen_features(x, **options) > 0.88
    assert (
        on_frozen_features(x, augment=False, readout="distance")
        < on_frozen_features(x, **options) - 0.05
    )


def test_the_likelihood_parts_classes_that_differ_in_shape_alone():
    x = torch.randn(4, 400, 16) * (0.2 + 2 * torch.eye(4).repeat_interleave(4, 1))[:, None]
    assert on_frozen_features(x) > 0.9
    assert on_frozen_features(x, readout="distance") < 0.6


@pytest.mark.parametrize("off", [{"flows": False}, {"pairs": 0}])
def test_flows_and_synthetic_classes_reach_the_outer_loss(off):
    def outcome(**changes):
        torch.manual_seed(0)
        plugin = quick(meta_steps=6, meta_lr=0.01, estimator="local", **{"pairs": 3} | changes)
        strategy = naive(nn.Linear(DIM, 10), plugin)
        run(strategy, classic())
        return plugin._state.known.model.history.losses[2]

    assert outcome() == outcome() != pytest.approx(outcome(**off), rel=1e-3)
