import copy

import pytest
import torch
from avalanche.benchmarks.scenarios import split_online_stream
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier
from torch import nn

from hdfa_plugins import HyperbolicClassifier
from hdfa_plugins.avalanche import _plugin
from tests.avalanche.support import (
    DIM,
    ENOUGH,
    HARD,
    accuracy,
    classic,
    from_groups,
    learning,
    mlp,
    modern,
    naive,
    protected,
    quick,
    run,
    same_state,
)


def test_the_newer_benchmark_api():
    assert protected(learning(mlp(), quick()), modern(**HARD))


def test_sparse_shuffled_and_returning_ids():
    plugin = quick()
    benchmark = from_groups([70, 3, 41, 9, 18, 55], [2, 41], [99], [3, 70], **HARD)
    assert protected(learning(mlp(nn.Linear(16, 100)), plugin), benchmark)
    statistics = plugin._state.known.model.statistics
    counts = dict(zip(statistics.classes.tolist(), statistics.count.tolist(), strict=True))
    assert (counts[41], counts[99]) == (48, 24)
    assert set(plugin._state.own.counts.values()) == {5}


def test_a_small_first_experience_warns_and_meta_trains_later():
    plugin, benchmark = quick(meta_steps=2), from_groups([0], [1, 2], range(3, 10))
    strategy = naive(mlp(), plugin)
    with pytest.warns(UserWarning, match="statistical estimates"):
        strategy.train(benchmark.train_stream[0])
    assert not plugin._state.known.model.meta_trained
    strategy.train(benchmark.train_stream[1:])
    assert plugin._state.known.model.meta_trained and plugin._state.known.model.history.losses


@pytest.mark.filterwarnings("ignore:HDFA meta-trains")
def test_classes_of_one_sample():
    benchmark = from_groups([0], range(1, 8), [8, 9], per_class=1)
    model = nn.Linear(DIM, 10)
    assert (
        run(naive(copy.deepcopy(model)), benchmark)
        < 0.5
        < 0.8
        < run(naive(model, quick()), benchmark)
    )


@pytest.mark.filterwarnings("ignore:HDFA meta-trains")
@pytest.mark.parametrize("boundaries", [False, True])
def test_online_streams_evaluated_or_not(boundaries, monkeypatch):
    monkeypatch.setattr(_plugin, "_ONLINE_SAMPLES", 100)
    predictors = []
    for evaluate in (False, True):
        torch.manual_seed(0)
        benchmark, plugin = classic(per_class=36, loud=5.0), quick()
        strategy = learning(mlp(), plugin)
        stream = split_online_stream(
            benchmark.train_stream, 24, shuffle=False, access_task_boundaries=boundaries
        )
        for step, experience in enumerate(stream):
            strategy.train(experience, eval_streams=[])
            if evaluate and step % 7 == 0:
                strategy.eval(benchmark.test_stream)
        assert accuracy(strategy, benchmark.test_stream) > ENOUGH
        predictors.append(plugin.predictor())
    assert same_state(*predictors)


@pytest.mark.parametrize("mode", ["epoch", "iteration"])
@pytest.mark.parametrize(
    "head", [lambda: None, lambda: IncrementalClassifier(16), lambda: HyperbolicClassifier(16)]
)
def test_evaluating_never_changes_later_training(mode, head):
    predictors = []
    for every in (-1, 1 if mode == "epoch" else 5):
        torch.manual_seed(0)
        benchmark, plugin = classic(), quick()
        strategy = naive(mlp(head()), plugin, train_epochs=2, eval_every=every, peval_mode=mode)
        for experience in benchmark.train_stream:
            strategy.train(experience, eval_streams=[benchmark.test_stream])
        predictors.append(plugin.predictor())
    assert same_state(*predictors)


class Outputs(SupervisedPlugin):
    def after_eval_iteration(self, strategy, **kwargs):
        self.last, self.loss = strategy.mb_output, strategy.loss


def test_unseen_classes_get_finite_outputs_and_are_never_predicted():
    outputs, benchmark = Outputs(), classic()
    strategy = naive(mlp(nn.Linear(16, 14)), quick(), outputs)
    for trained in (False, True):
        if trained:
            strategy.train(benchmark.train_stream[0])
        strategy.eval(benchmark.test_stream)
        assert outputs.last.shape[1] == 14
        assert outputs.last.isfinite().all()
        assert outputs.loss.isfinite()
    assert outputs.last.argmax(1).max() < 6
