import copy
import pickle
import subprocess
import sys

import pytest
import torch
from avalanche.training import Replay
from torch import nn

from hdfa_plugins import HyperbolicClassifier
from hdfa_plugins.avalanche import HDFAPlugin
from tests.avalanche.support import (
    DIM,
    ENOUGH,
    HARD,
    blobs,
    classic,
    learning,
    logged,
    mlp,
    naive,
    options,
    protected,
    quick,
    run,
    same_state,
)


def test_the_package_imports_no_framework():
    code = (
        "import sys, hdfa_plugins; print({'avalanche', 'learn2learn', 'timm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_hard_data_needs_both_training_and_the_plugin():
    assert run(learning(mlp()), classic(**HARD)) < ENOUGH - 0.1
    assert run(learning(mlp(), HDFAPlugin(), rate=0.0), classic(**HARD)) < ENOUGH - 0.1


def test_defaults_stop_naive_from_forgetting():
    model, plugin = mlp(), HDFAPlugin()
    assert protected(strategy := learning(model, plugin))
    assert not plugin._state.known.model.history.losses
    assert set(plugin._state.own.counts.values()) == {20}
    assert all(c < 0 for c in logged(strategy, "curvature"))
    assert logged(strategy, "cross_entropy")[3] < logged(strategy, "cross_entropy")[0]
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())


def test_frozen_features_are_not_distilled():
    plugin = quick()
    strategy = naive(nn.Linear(DIM, 10), plugin)
    run(strategy, classic())
    assert plugin._state.previous is None
    assert "HDFA/distillation" not in strategy.evaluator.get_all_metrics()


@pytest.mark.parametrize("calibrate", [True, False])
def test_the_setting_calibrate_acts_on_a_network_that_trains(calibrate):
    plugin = quick(meta_steps=2, calibrate=calibrate)
    naive(mlp(), plugin).train(classic().train_stream[0])
    assert (
        plugin._state.known.model.estimator.hyperparameters.log_gain.scale.requires_grad
        == calibrate
    )
    assert plugin.settings.calibrate == calibrate


def test_a_step_runs_the_backbone_once():
    model, passes = mlp(), []
    strategy = Replay(
        model=model, criterion=nn.CrossEntropyLoss(), **options(model, [quick()], train_epochs=3)
    )
    model[0].register_forward_hook(lambda module, *_: passes.append(module.training))
    run(strategy, classic())
    assert sum(passes) == strategy.clock.train_iterations


@pytest.mark.parametrize("alone", [True, False])
@pytest.mark.parametrize("classes", [0, 10])
def test_hyperbolic_head_predicts_by_itself(alone, classes):
    head = HyperbolicClassifier(DIM if alone else 16, classes, readout="distance")
    model, plugin = head if alone else mlp(head), quick()
    assert protected(strategy := learning(model, plugin), classic(shuffle=True, **HARD))
    x, y = blobs(seed=1, **HARD).tensors
    assert (model.eval()(x).argmax(1) == y).float().mean() > ENOUGH
    assert torch.equal(model(x), plugin.predictor()(x))
    assert head.readout == "distance"
    assert any(p is head.weight for p in strategy.optimizer.param_groups[0]["params"])


@pytest.mark.parametrize(
    "changes", [{"loss": "sampled"}, {"exemplars": 0}, {"augment": False}, {"flows": False}]
)
def test_each_ablation_changes_the_answers_and_still_protects(changes):
    x, answers = blobs(per_class=2, seed=1, **HARD).tensors[0], []
    for own in ({}, changes):
        torch.manual_seed(0)
        plugin = quick(**own)
        assert protected(learning(mlp(), plugin))
        answers.append(plugin.predictor()(x))
    assert not torch.allclose(*answers, atol=0.01)


def test_predictor_is_a_plain_independent_module():
    model, plugin, benchmark = mlp(), quick(), classic()
    with pytest.raises(ValueError, match="not been trained"):
        plugin.predictor()
    strategy = naive(model, plugin)
    strategy.train(benchmark.train_stream[0])
    early, x = plugin.predictor(), torch.randn(5, DIM)
    logits = early(x)
    strategy.train(benchmark.train_stream[1])
    assert torch.equal(early(x), logits)
    assert b"avalanche" not in pickle.dumps(early)
    early.load_state_dict(plugin.predictor().state_dict())
    assert torch.equal(early(x), plugin.predictor()(x))


def test_group_rates_and_module_modes_are_kept():
    model = mlp(HyperbolicClassifier(16))
    groups = [{"params": model[0].parameters(), "lr": 1e-3}, {"params": model[2].parameters()}]
    strategy = naive(model, quick(), optimizer=torch.optim.SGD(groups, lr=0.1))
    run(strategy, classic())
    backbone, head = strategy.optimizer.param_groups
    assert (backbone["lr"], head["lr"]) == (1e-3, 0.1)
    assert [id(p) for p in head["params"]] == [id(model[2].weight)]
    assert all(module.training for module in model.modules())


def test_the_plugin_draws_nothing_from_the_global_generator():
    states = []
    for plugins in ([], [quick(loss="sampled")]):
        torch.manual_seed(0)
        strategy = naive(mlp(), *plugins)
        strategy.train(classic().train_stream)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_nan_features_stop_the_run_before_any_update():
    model, plugin, benchmark = mlp(), quick(), classic()
    strategy = naive(model, plugin)
    strategy.train(benchmark.train_stream[0])
    saved = copy.deepcopy((model, plugin._state.known.model.statistics))
    model[1].register_forward_hook(
        lambda module, _, out: out * torch.nan if module.training else out
    )
    with pytest.raises(ValueError, match=r"NaN.*Check the inputs"):
        strategy.train(benchmark.train_stream[1])
    assert same_state(model, saved[0])
    assert same_state(plugin._state.known.model.statistics, saved[1])


def test_a_non_finite_loss_is_named():
    model = mlp()
    before = copy.deepcopy(model)
    strategy = naive(model, quick(), criterion=lambda out, y: out.sum() * torch.inf)
    with pytest.raises(FloatingPointError, match="strategy's own loss"):
        strategy.train(classic().train_stream[0])
    assert same_state(model, before)


def test_bad_settings():
    with pytest.raises(ValueError, match="curvature must be negative"):
        HDFAPlugin(curvature=1.0)
    with pytest.raises(TypeError, match="curvatur"):
        HDFAPlugin(curvatur=-1.0)


def test_batches_of_one_sample():
    strategy = learning(mlp(), quick(), rate=0.01, train_mb_size=1, train_epochs=1)
    assert protected(strategy, classic((6, 4), **HARD))


def test_small_features_do_not_magnify_the_gradient():
    steps = []
    for size in (1.0, 0.01):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(DIM, 16, bias=False), nn.Linear(16, 10))
        model[0].weight.data *= size
        start = model[0].weight.detach().clone()
        optimizer = torch.optim.SGD(model.parameters(), 1e-5)
        strategy = naive(
            model, quick(), optimizer=optimizer, criterion=lambda out, y: 0 * out.sum()
        )
        strategy.train(classic().train_stream[0])
        steps.append(float((model[0].weight.detach() - start).norm()))
    assert 0 < steps[1] < 3 * steps[0]


def test_a_diverging_ode_leaves_statistics_and_exemplars_as_they_were(monkeypatch):
    plugin, benchmark = quick(estimator="local", meta_steps=2), classic()
    strategy = naive(mlp(), plugin)
    strategy.train(benchmark.train_stream[0])
    saved = copy.deepcopy(
        (plugin._state.known.model.statistics, plugin._state.classifier.transform)
    )
    bias = plugin._state.known.model.estimator.mean_ode.write.bias
    monkeypatch.setattr(plugin, "after_training_epoch", lambda *_, **__: bias.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="ODE diverged"):
        strategy.train(benchmark.train_stream[1])
    assert same_state(plugin._state.known.model.statistics, saved[0])
    assert same_state(plugin._state.classifier.transform, saved[1])
    assert len(plugin._state.own.samples) == plugin._state.own.counts.total() == 30
    assert plugin.predictor()(torch.randn(3, DIM)).isfinite().all()
