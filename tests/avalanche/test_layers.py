"""The plugin on multi-layer features, and its own virtual classes."""

import logging

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.training import DER, ER_ACE, LwF, Replay
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from hdfa_plugins import HyperbolicClassifier, Predictor, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from tests.avalanche.support import DIM, blobs, classic, naive, options, quick, run

SQUARES = {"shape": (1, 6, 6)}
X = blobs(per_class=2, seed=1).tensors[0]


def bottleneck(head=None):
    """Its last feature has two dimensions, which cannot part ten classes."""
    hidden = nn.Linear(DIM, 20), nn.ReLU(), nn.Linear(20, 2), nn.Tanh()
    return nn.Sequential(*hidden, head or nn.Linear(2, 10))


def convolutions(head=None):
    first = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*first, nn.Linear(128, 16), nn.ReLU(), head or nn.Linear(16, 10))


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    plugin = quick()
    return plugin, run(naive(bottleneck(), plugin), classic())


def test_an_earlier_layer_keeps_what_the_last_one_loses(trained):
    (plugin, accuracy), alone = trained, quick(layers=[])
    assert accuracy > 0.95 and accuracy > run(naive(bottleneck(), alone), classic()) + 0.1
    assert (plugin.layers, alone.layers) == (["1"], [])


@pytest.mark.parametrize(("samples", "share"), [(5, 0.2), (60, 0.75)])
def test_an_earlier_layer_weighs_less_where_samples_are_few(samples, share):
    x, y = blobs(per_class=samples).tensors
    data, plugin = TensorDataset(x, y), quick(layers=["1"])
    model = nn.Sequential(nn.Linear(DIM, 20), nn.Tanh(), nn.Linear(20, 20), nn.Linear(20, 10))
    strategy = naive(model, plugin)
    strategy.train_epochs = 0
    strategy.train(nc_benchmark(data, data, 1, task_labels=False).train_stream)
    trainer = plugin._state.trainer
    columns, gain = trainer.statistics.by_column(), trainer.classifier.transform.gain
    variance = columns.within + columns.between * (0.01 + 2 / (columns.dof + 2))
    last, earlier = (variance * gain**2).view(2, 20).mean(1)
    assert float(earlier / last) == pytest.approx(share, rel=0.01)


def test_the_layers_are_logged_and_may_be_named(caplog):
    plugin = quick(layers=["0"])
    assert plugin.layers == ["0"]
    with caplog.at_level(logging.INFO, "hdfa_plugins"):
        naive(bottleneck(), plugin).train(classic().train_stream[0])
    assert "the input of '4', and the layers ['0']" in caplog.text


def test_a_users_plugin_gets_features_of_the_heads_width():
    class Watch(SupervisedPlugin):
        def before_backward(self, strategy, **kwargs):
            assert_close(strategy.model[-1](plugin.features), strategy.mb_output)
            if plugin.previous_features is not None:
                widths.add((plugin.previous_features.shape[1], plugin.sample(3)[0].shape[1]))

    plugin, widths = quick(), set()
    run(naive(bottleneck(), plugin, Watch()), classic())
    assert plugin.layers and widths == {(2, 2)}


def test_samples_lie_where_the_heads_input_does(trained):
    (plugin, _), (x, _) = trained, blobs().tensors
    drawn, real = plugin.sample(200)[0].view(10, -1, 2), plugin._state.network[:4](x)
    assert_close(drawn.mean(1), real.view(10, -1, 2).mean(1), atol=0.15, rtol=0)


def test_the_predictor_saves_loads_and_exports_with_its_layers(trained, tmp_path):
    predictor, empty = trained[0].predictor(), Predictor(bottleneck(), "4")
    predictor.save(tmp_path / "p.safetensors")
    empty.load_state_dict(predictor.state_dict())
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(predictor, (X[:4],), dynamic_shapes=(batch,)).module()
    for other in (empty, Predictor.load(tmp_path / "p.safetensors", bottleneck()), program):
        assert_close(other(X), predictor(X), atol=1e-4, rtol=1e-4)
    assert torch.equal(empty.unknown_score(X), predictor.unknown_score(X))
    with pytest.raises(TypeError, match="must be an instance of"):
        Predictor.load(tmp_path / "p.safetensors", bottleneck)


@pytest.mark.parametrize(("layers", "read"), [("auto", []), (["1"], ["1"])])
def test_layers_that_do_harm_are_left_out_unless_they_are_named(layers, read, monkeypatch):
    monkeypatch.setattr("hdfa_plugins.avalanche._feeding.do_harm", lambda *_: True)
    naive(bottleneck(), plugin := quick(layers=layers)).train(classic().train_stream[0])
    assert plugin.layers == read


@pytest.mark.parametrize("own_head", [False, True])
def test_the_papers_method_and_a_hyperbolic_head_read_the_last_layer(own_head):
    plugin = quick() if own_head else HDFAPlugin(Settings.paper(meta_steps=0))
    model = bottleneck(HyperbolicClassifier(2) if own_head else None)
    naive(model, plugin).train(classic().train_stream[0])
    assert plugin.layers == []


@pytest.mark.parametrize(
    ("options", "head", "cause"),
    [
        ({"layers": "1"}, None, "or a list of submodule names"),
        ({"layers": ["layer3"]}, None, "does not exist"),
        ({"layers": ["1"]}, HyperbolicClassifier(2), "answers from its own input"),
        ({"virtual_classes": "mixup"}, None, 'must be "rotations"'),
        ({"virtual_classes": "rotations"}, None, "needs square images"),
        ({"virtual_classes": lambda x, y: x}, None, "must return two tensors"),
        ({"virtual_classes": lambda x, y: (-x, y)}, None, "a real class's. Give new samples ids"),
    ],
)
def test_bad_options_are_refused_before_an_update(options, head, cause):
    before = (model := bottleneck(head))[0].weight.clone()
    with pytest.raises(ValueError, match=cause):
        naive(model, quick(**options)).train(classic().train_stream[0])
    assert torch.equal(model[0].weight, before)


class Sizes(SupervisedPlugin):
    """The rows that the strategy has in each step, and those that its model was given."""

    def __init__(self, model):
        super().__init__()
        self.seen, self.given = set(), 0
        model[0].register_forward_hook(self.note)

    def note(self, module, inputs, output):
        self.given = len(output) if module.training else self.given

    def after_forward(self, strategy, **kwargs):
        assert len(strategy.mb_x) == len(strategy.mb_y) == len(strategy.mb_output)
        self.seen.add((strategy.clock.train_exp_counter, len(strategy.mb_y), self.given))


def mirrored(x, y):
    return torch.cat([x, x[:4].flip(-1)]), torch.cat([y, y[:4] + 50])


@pytest.mark.parametrize(
    ("virtual", "rows", "later"), [("rotations", 39, 78), (mirrored, 28, 48), (None, 24, 48)]
)
@pytest.mark.parametrize("order", [1, -1])
def test_virtual_samples_reach_the_model_alone_and_only_rotations_go_on(
    virtual, rows, later, order
):
    model, plugin = convolutions(), quick(virtual_classes=virtual)
    strategy = naive(model, *[plugin, sizes := Sizes(model)][::order])
    assert run(strategy, classic((6, 2), **SQUARES)) > 0.9
    assert sizes.seen == {(0, 24, rows), (1, 48, later)} and "forward" not in vars(strategy)
    assert plugin.predictor()(torch.randn(3, 1, 6, 6)).shape == (3, 8)


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (Replay, {"mem_size": 40}),
        (ER_ACE, {"mem_size": 40, "batch_size_mem": 8}),
        (DER, {"mem_size": 40}),
        (LwF, {"alpha": 1, "temperature": 2}),
    ],
)
def test_rotations_go_on_under_strategies_that_remember(kind, own):
    model, own = convolutions(), own | {"criterion": nn.CrossEntropyLoss()}
    strategy = kind(model=model, **options(model, [quick(virtual_classes="rotations")], **own))
    assert run(strategy, classic(**SQUARES)) > 0.9


@pytest.mark.parametrize("head", [None, HyperbolicClassifier])
def test_rotations_teach_the_network_to_tell_rotated_classes_apart(head):
    x = blobs(range(6), **SQUARES).tensors[0]

    def separation(virtual):
        torch.manual_seed(0)
        model, plugin = convolutions(head and head(16)), quick(virtual_classes=virtual, layers=[])
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        strategy = naive(model, plugin, optimizer=optimizer, train_epochs=10)
        strategy.train(classic((6,), **SQUARES).train_stream[0])
        rotated = torch.cat([x.rot90(k, (2, 3)) for k in (1, 2, 3)])
        features = model.eval()[:-1](rotated).detach().view(18, -1, 16)
        return torch.cdist(*[features.mean(1)] * 2).topk(2, largest=False)[0].sum() / (
            features.std(1).norm(dim=1).sum()
        )

    assert separation("rotations") > 1.3 * separation(None)
