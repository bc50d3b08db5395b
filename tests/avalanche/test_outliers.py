"""A row of fill values is left out, as the stand-alone classifier leaves it out."""

import warnings

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.continual.consolidation import inliers
from hdfa_plugins.continual.held_out import held_out_rows
from tests.avalanche.support import naive

X, Y = map(torch.tensor, load_digits(return_X_y=True))
X = X.float() / 16


def trained(model, x, rate):
    data, plugin = TensorDataset(x, Y[::2]), HDFAPlugin()
    strategy = naive(model, plugin, optimizer=torch.optim.SGD(model.parameters(), rate))
    strategy.train(nc_benchmark(data, data, 2, False, shuffle=False).train_stream)
    predictor = plugin.predictor()
    right, rejected = predictor(X[1::2]).argmax(1) == Y[1::2], predictor.is_unknown(X[1::2])
    return float(right.float().mean()), float(rejected.float().mean()), plugin._state


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@pytest.mark.parametrize("label", [2, 7], ids=["first experience", "second"])
@pytest.mark.parametrize("moves", [False, True], ids=["cached features", "a network that trains"])
@pytest.mark.parametrize("held_out", [False, True])
def test_a_filled_row_does_no_harm(held_out, moves, label, monkeypatch):
    def with_the_row(labels, probes):
        found, rows = held_out_rows(labels, probes), (labels == label).nonzero()[:, 0].tolist()
        found.pop(rows[0], None) if rows else None
        return found | ({rows[0]: rows[1]} if rows and held_out else {})

    monkeypatch.setattr("hdfa_plugins.avalanche._samples.held_out_rows", with_the_row)
    make, x = network if moves else lambda: nn.Linear(64, 10), X[::2].clone()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "HDFA leaves out")
        clean, usual, _ = trained(make(), x, 1e-4)
    x[(Y[::2] == label).nonzero()[0]] = -999
    with pytest.warns(UserWarning, match=f"outliers of class {label}"):
        accuracy, rejected, state = trained(make(), x, 1e-4)
    assert accuracy > clean - 0.015 and rejected < usual + 0.05
    assert state.trainer.statistics.count.sum() == len(x) - 1
    assert all(sample.min() >= 0 for sample, *_ in state.own.samples.plain)


@pytest.mark.parametrize("squash", [torch.tanh, torch.sigmoid, lambda x: (x - 9).relu()])
def test_saturated_and_silent_units_lose_no_sample(squash):
    features = squash(6 * torch.randn(48, 16) + 4 * torch.randn(16))
    assert inliers(features, torch.arange(48) % 4, whole_classes=True).all()


def test_batch_statistics_in_evaluation_are_refused():
    model = nn.Sequential(nn.BatchNorm1d(64, track_running_stats=False), nn.Linear(64, 10))
    with pytest.raises(ValueError, match="layer '0' normalises by the batch"):
        trained(model, X[::2], 0.01)
