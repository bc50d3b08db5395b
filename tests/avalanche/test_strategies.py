import pytest
import torch
from avalanche import training
from avalanche.models import SCRModel
from avalanche.training.plugins import EWCPlugin, LwFPlugin, ReplayPlugin
from torch import nn

from benchmarks.incremental.strategy_zoo import STRATEGIES, build
from tests.avalanche.support import (
    DIM,
    ENOUGH,
    HARD,
    BackboneGradient,
    accuracy,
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
)


def train(name, *plugins):
    torch.manual_seed(0)
    model, benchmark = mlp(), classic(per_class=30, **HARD)
    changes = {"optimizer": torch.optim.Adam(model.parameters(), 0.03), "train_epochs": 3}
    changes |= {"train_mb_size": 4, "train_epochs": 1} if name == "ER_AML" else {}
    strategy = build(name, model, 60, 3, **options(model, plugins, **changes))
    if name == "JointTraining":
        strategy.train(benchmark.train_stream)
        return strategy, accuracy(strategy, benchmark.test_stream)
    return strategy, run(strategy, benchmark)


@pytest.mark.parametrize("name", STRATEGIES)
def test_loss_reaches_the_gradient_and_evaluation_uses_hdfa(name):
    before, plugin = BackboneGradient(), quick(scale=4.0)  # At 100, these classes have no loss.
    after = BackboneGradient(before)
    strategy, score = train(name, before, plugin, after)
    assert min(after.added) > 0
    x, y = blobs(per_class=30, seed=1, **HARD).tensors
    assert score == pytest.approx(float((plugin.predictor()(x).argmax(1) == y).float().mean()))
    assert score > (0.6 if name == "GDumb" else ENOUGH)
    if name != "JointTraining":
        assert max(logged(strategy, "distillation")) > 0
        assert min(logged(strategy, "augmentation")) > 0
    # It keeps exemplars only where the strategy keeps none.
    assert (plugin._state.own is not None) == (
        name in ("Naive", "EWC", "SynapticIntelligence", "LwF")
    )


@pytest.mark.parametrize("position", range(4))
def test_any_place_among_other_plugins(position):
    plugins = [ReplayPlugin(40), LwFPlugin(), EWCPlugin(1.0)]
    plugins.insert(position, quick())
    assert protected(learning(mlp(), *plugins))


def refused(name, plugins):
    model = mlp()
    common = options(model, plugins) | {"criterion": nn.CrossEntropyLoss()}
    if name == "SCR":
        del common["criterion"]
        return training.SCR(model=SCRModel(model[:-1], model[-1]), **common)
    if name == "StreamingLDA":
        del common["optimizer"]
        return training.StreamingLDA(slda_model=model, input_size=DIM, num_classes=10, **common)
    if name == "FeatureReplay":
        return training.FeatureReplay(model=model, last_layer_name="2", **common)
    own = {"CoPE": {"n_classes": 10, "p_size": 10}}
    return getattr(training, name)(model=model, **own.get(name, {}), **common)


@pytest.mark.parametrize("name", ["SCR", "StreamingLDA", "FeatureReplay", "BiC", "CoPE", "MER"])
def test_refused_before_training_with_the_reason(name):
    strategy = refused(name, [quick()])
    with pytest.raises(ValueError, match=f"cannot work with {name}.*: it "):
        strategy.train(classic().train_stream[0])
    assert strategy.clock.train_iterations == 0


def test_a_loop_that_skips_the_callbacks_is_an_error():
    strategy = naive(mlp(), quick())
    strategy._before_backward = lambda **kwargs: None
    with pytest.raises(RuntimeError, match="losses never acted"):
        strategy.train(classic().train_stream[0])


def test_one_plugin_serves_one_model_once():
    experience, plugin = classic().train_stream[0], quick()
    with pytest.raises(ValueError, match="twice"):
        naive(mlp(), quick(), quick()).train(experience)
    naive(mlp(), plugin).train(experience)
    with pytest.raises(ValueError, match="another model"):
        naive(mlp(), plugin).train(experience)
