"""With one argument, a user is no worse off than with a frozen network, and is told the truth."""

import copy

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins import Predictor, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.compare import compare_incremental
from hdfa_plugins.continual import drift
from hdfa_plugins.continual.consolidation import follow_drift
from hdfa_plugins.continual.ensemble import Anchor
from hdfa_plugins.continual.held_out import _nearest_temperature
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.statistics import ClassStatistics
from hdfa_plugins.core.summaries import Block
from hdfa_plugins.service.scores import calibration_error
from tests.avalanche.support import DIM, blobs, classic, mlp, naive, quick, same_state

X, Y = map(torch.tensor, load_digits(return_X_y=True))
X = X.float() / 16


def trained(model, sizes, x=X, y=Y, before=(), plugin=None, **options):
    """The predictor, from the even rows."""
    data, plugin = TensorDataset(x[::2], y[::2]), plugin or HDFAPlugin()
    stream = nc_benchmark(
        data, data, len(sizes), False, shuffle=False, per_exp_classes=dict(enumerate(sizes))
    )
    naive(model, *before, plugin, **options).train(stream.train_stream, eval_streams=[])
    return plugin.predictor()


def score(predictor, x=X, y=Y):
    return float((predictor(x[1::2]).argmax(1) == y[1::2]).float().mean())


def network(width=64, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 10))


class FreezeAfterFirst(SupervisedPlugin):
    def after_training_exp(self, strategy, **_):
        strategy.model[:-1].requires_grad_(False).zero_grad()


@pytest.mark.parametrize("seed", [0, 1])
def test_steps_of_one_class_without_exemplars_are_level_with_freezing(seed):
    def after(*before, **changes):
        model, plugin = network(seed=seed), HDFAPlugin(exemplars=0, **changes)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        options = {"before": before, "plugin": plugin, "optimizer": optimizer, "train_epochs": 3}
        return score(trained(model, (4, *[1] * 6), **options))

    frozen = after(FreezeAfterFirst())
    assert after() > frozen - 0.01 > after(keep_first=False)


def fitted(*middle):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), *middle, nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[::2]), Y[::2]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model


def hidden_signal():
    """Data whose classes differ in 16 of 128 directions, and a network that reads only those.

    Its weights are rows of a random rotation, so nothing in them shows that it has learned.
    """
    torch.manual_seed(0)
    y, turn = torch.arange(1200) // 2 % 10, torch.linalg.qr(torch.randn(128, 128))[0]
    signal = torch.randn(10, 16)[y] + torch.randn(1200, 16)
    model = nn.Sequential(nn.Linear(128, 16, bias=False), nn.LeakyReLU(0.5), nn.Linear(16, 10))
    model[0].weight.data = turn[:16].clone()
    return model, torch.cat([signal, 4 * torch.randn(1200, 112)], 1) @ turn, y


@pytest.mark.parametrize("first", [1, 4])
@pytest.mark.parametrize("rate", [1e-4, 0.05], ids=["gently", "wrecked"])
def test_a_network_that_classifies_well_is_kept_as_it_came(rate, first):
    model, x, y = hidden_signal()
    start = copy.deepcopy(model)
    predictor = trained(
        model, (first, 10 - first), x, y, optimizer=torch.optim.Adam(model.parameters(), rate)
    )
    assert same_state(predictor.first, start) and score(predictor, x, y) > 0.85


@pytest.mark.parametrize("seed", range(4))
def test_a_new_network_is_kept_only_if_training_wrecks_it(seed):
    class Wreck(SupervisedPlugin):
        def after_training_epoch(self, strategy, **_):
            strategy.model[0].weight.data[1:] = 0

    assert trained(network(seed=seed), (10,)).first is None
    assert score(trained(network(seed=seed), (10,), before=[Wreck()])) > 0.9


def test_the_frozen_baselines_leave_a_network_that_classifies_well_as_it_came():
    model, x, y = hidden_signal()
    train, test = (TensorDataset(x[k::2], y[k::2]) for k in (0, 1))
    benchmark, options = nc_benchmark(train, test, 2, False), {"lr": 3.0, "epochs": 2}
    table = compare_incremental(lambda: copy.deepcopy(model), benchmark, ["gaussian"], **options)
    assert table["final_accuracy"].item() > 85


def test_a_pretrained_network_is_kept_as_it_came():
    class Wreck(SupervisedPlugin):
        def before_training_epoch(self, strategy, **_):
            strategy.model[0].weight.data[2:] = 0

    model = fitted(nn.BatchNorm1d(64))
    start = copy.deepcopy(model)
    predictor = trained(model, (6, 4), before=[Wreck()], train_epochs=2)
    assert same_state(predictor.first, start)
    assert score(predictor) > 0.93 and predictor.share > 0.9


def test_frozen_batch_statistics_stand_and_the_modes_come_back():
    model = fitted(nn.BatchNorm1d(64))
    model[:-1].requires_grad_(False)
    start = copy.deepcopy(model[:-1])
    predictor = trained(model, (4, 3, 3), plugin=HDFAPlugin(exemplars=0))
    assert same_state(model[:-1], start) and all(part.training for part in model.modules())
    assert predictor.first is None


def test_a_frozen_batch_norm_that_is_new_learns_in_the_first_experience_alone():
    model = nn.Sequential(nn.BatchNorm1d(DIM, affine=False), nn.Linear(DIM, 10))
    strategy, (first, *later) = naive(model, quick()), classic().train_stream
    strategy.train(first)
    learned = model[0].running_mean.clone()
    strategy.train(later)
    assert learned.any() and torch.equal(model[0].running_mean, learned)


def test_rejections_and_probabilities_hold_after_hard_training():
    torch.manual_seed(0)
    y = torch.arange(4000) // 2 % 10
    x = 0.13 * torch.randn(10, 400)[y] + torch.randn(4000, 400)

    def errors(**changes):
        model = network(400)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        options = {"optimizer": optimizer, "train_epochs": 8, "train_mb_size": 100}
        predictor = trained(model, (10,), x, y, plugin=HDFAPlugin(**changes), **options)
        confidence, answers = predictor(x[1::2]).softmax(1).max(1)
        error = calibration_error(confidence.detach().numpy(), (answers == y[1::2]).numpy())
        return 100 * float(predictor.is_unknown(x[1::2]).float().mean()), error

    # One threshold rests on 150 samples, so its rate has a standard error of 1.8.
    runs = torch.tensor([errors(seed=seed, exemplars=20 * (seed % 2)) for seed in range(4)])
    rejected, error = runs.mean(0)
    assert 3 < rejected < 8 and error < 5
    rejected, error = errors(probes=0)
    assert rejected > 15 and error > 8


class Seen(SupervisedPlugin):
    def __init__(self):
        super().__init__()
        self.rows = []

    def before_forward(self, strategy, **_):
        self.rows += strategy.mb_x[:, 0].tolist()


@pytest.mark.parametrize(("epochs", "probes", "held"), [(2, 600, 12), (1, 600, 12), (2, 0, 0)])
def test_held_out_samples_are_learned_but_not_trained_on(epochs, probes, held):
    seen, plugin = Seen(), HDFAPlugin(probes=probes)
    strategy = naive(mlp(), plugin, seen, train_epochs=epochs)
    strategy.train(classic().train_stream[0])
    assert (len(seen.rows), len(set(seen.rows))) == (144 * epochs, 144 - held)
    assert plugin._state.trainer.statistics.count.tolist() == [24] * 6
    assert "make_train_dataloader" not in vars(strategy)


def test_old_classes_have_the_covariance_that_the_map_and_its_errors_give():
    torch.manual_seed(0)
    x, mix = torch.randn(6000, 12), torch.randn(12, 12) / 3
    moved = x @ mix + torch.randn(6000, 2) @ torch.randn(2, 12)
    old, fresh = ClassStatistics(12, 6), ClassStatistics(12, 6)
    old.add([Block(0, x[:3000])])
    fresh.add([Block(0, moved[:3000])])
    new = drift.compensate_drift(old, x[3000:], moved[3000:], torch.ones(3000).long())
    assert (new.pooled() - fresh.pooled()).norm() < 0.1 * fresh.pooled().norm()
    # The errors are most of the variance, so the class's own factor must have them.
    assert new.factor[0, 0].norm() == pytest.approx(float(fresh.factor[0, 0].norm()), rel=0.15)


@pytest.mark.parametrize(("own_way", "least", "most"), [(0, 0.9, 1), (10, 0, 0.01)])
def test_trust_falls_when_each_class_moves_in_a_way_of_its_own(own_way, least, most):
    torch.manual_seed(0)
    y = torch.arange(20).repeat_interleave(60)
    x = torch.randn(20, 16)[y] + torch.randn(1200, 16)
    moved = x + x @ torch.randn(16, 16) / 8 + own_way * torch.randn(20, 16)[y]
    model = Model.of_width(16, Settings())
    model.settle(x)
    model.statistics.add(Block(k, model.embed(x[y == k])) for k in range(10))
    found = follow_drift(model, x[600:], moved[600:], y[600:])
    assert least <= Anchor(nn.Identity(), model).after_drift(found).trust <= most


def test_the_first_network_reads_wide_pretrained_features_as_a_frozen_one_does(monkeypatch):
    monkeypatch.setattr("hdfa_plugins.continual.procedure.classifies_well", lambda *_: True)

    def first_scores(frozen):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 300), nn.BatchNorm1d(300), nn.Linear(300, 10))
        model(X)
        model[:-1].requires_grad_(not frozen)
        features, plugin = copy.deepcopy(model[:-1]).eval()(X[1::2]), HDFAPlugin(probes=0)
        predictor = trained(model, (10,), plugin=plugin)
        return (predictor.classifier if frozen else predictor.anchor).scores(features).softmax(1)

    torch.testing.assert_close(first_scores(False), first_scores(True), atol=1e-3, rtol=0)


@pytest.mark.parametrize("errors", [1, 4])
def test_a_lone_confident_error_does_not_soften_every_answer(errors):
    scores, labels = torch.tensor([[12.0, 0]]).repeat(35, 1), (torch.arange(35) < errors).long()
    assert (_nearest_temperature(scores, labels) > 1) == (errors > 1)


@pytest.mark.parametrize("sureness", [0.5, 1, 2])
def test_held_out_samples_sharpen_unsure_answers_and_soften_those_that_are_too_sure(sureness):
    torch.manual_seed(0)
    scores = 2 * torch.randn(20_000, 10)
    labels = torch.multinomial(scores.softmax(1), 1)[:, 0]
    assert _nearest_temperature(sureness * scores, labels) == pytest.approx(sureness, rel=0.04)


def test_a_few_lucky_answers_do_not_sharpen_every_answer():
    scores = torch.tensor([[1.0, 0]]).repeat(150, 1)  # 73% sure
    assert _nearest_temperature(scores[:5], torch.zeros(5, dtype=torch.long)) == 1
    assert _nearest_temperature(scores, torch.zeros(150, dtype=torch.long)) < 0.5


def test_two_networks_without_exemplars_are_about_as_sure_as_they_are_right(tmp_path):
    plugin, (x, y) = HDFAPlugin(exemplars=0), blobs(seed=1).tensors
    naive(model := mlp(), plugin).train(classic(sizes=(4, 6)).train_stream)
    plugin.predictor().save(tmp_path / "file")
    loaded = Predictor.load(tmp_path / "file", model)
    torch.testing.assert_close(loaded(x), plugin.predictor()(x))

    def error():
        confidence, answers = loaded(x).detach().exp().max(1)
        return calibration_error(confidence.numpy(), (answers == y).numpy())

    tempered, loaded.temperature = error(), None
    assert tempered < 0.8 * error()


@pytest.mark.parametrize("epochs", [1, 3])
def test_training_returns_the_score_of_an_evaluation_straight_after(epochs):
    data = TensorDataset(X[:400], Y[:400])
    benchmark = nc_benchmark(data, TensorDataset(X[400:], Y[400:]), 2, False, shuffle=False)
    strategy = naive(network(), HDFAPlugin(), eval_every=1, train_epochs=epochs)
    for experience in benchmark.train_stream:
        during = dict(strategy.train(experience, eval_streams=[benchmark.test_stream]))
        after = strategy.eval(benchmark.test_stream)
        (key,) = (key for key in after if "Acc_Stream/eval_phase/test" in key)
        assert during[key] == after[key] > 0.4


def test_an_experience_without_an_optimiser_step_is_learned():
    def weights(**options):
        torch.manual_seed(0)
        plugin = HDFAPlugin(Settings.paper(meta_steps=0))
        strategy = naive(mlp(), plugin, **options)
        strategy.optimizer_step = strategy._after_update = lambda **_: None
        strategy.train(classic().train_stream[0])
        return plugin.predictor().classifier.weight

    torch.testing.assert_close(weights(), weights(train_epochs=0))


def test_a_predictor_loads_the_state_of_one_from_before_or_after_the_network_moved():
    plugin, (first, second, _) = quick(), classic().train_stream
    strategy, x = naive(mlp(), plugin), blobs().tensors[0]
    strategy.train(first)
    early = plugin.predictor()
    strategy.train(second)
    late = plugin.predictor()
    assert early.anchor is None and late.anchor is not None
    for one, other in ((early, late), (late, early)):
        (loaded := copy.deepcopy(one)).load_state_dict(other.state_dict())
        assert torch.equal(loaded(x), other(x))
        assert torch.equal(loaded.is_unknown(x, 0.3), other.is_unknown(x, 0.3))
