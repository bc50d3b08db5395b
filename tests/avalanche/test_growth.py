"""Networks that gain adapters, prompts or heads from one experience to the next."""

import pytest
import torch
from torch import nn

from hdfa_plugins import Predictor
from hdfa_plugins.avalanche import HDFAPlugin
from tests.avalanche.support import DIM, blobs, classic, naive

X = 0.3 * blobs(per_class=3, seed=1).tensors[0]


class Growing(nn.Module):
    """`grow` is called before each experience but the first."""

    def __init__(self):
        super().__init__()
        self.body, self.fc, self.steps = nn.Linear(DIM, DIM), nn.Linear(DIM, 10), 0
        self.adapters, self.named, self.late = nn.ModuleList(), nn.ModuleDict(), None
        self.prompts, self.pool = nn.ParameterList(), nn.Parameter(torch.randn(1, DIM))
        self.spare = nn.Parameter(torch.randn(3, DIM))

    def grow(self, how):
        adapter = nn.Sequential(nn.Linear(DIM, 2), nn.ReLU(), nn.Linear(2, DIM))
        if how == "list":
            self.adapters.append(adapter)
        elif how == "dict":
            self.named[f"task{len(self.named)}"] = adapter
        elif how == "attribute":
            self.late = self.late or adapter
        elif how == "prompts":
            self.prompts.append(torch.randn(DIM))
        elif how == "pool":
            self.pool = nn.Parameter(torch.cat([self.pool, torch.randn(1, DIM)]))
        elif how == "counter":
            self.steps += 1
        elif how == "wrapped":
            self.body = nn.Sequential(self.body, nn.Linear(DIM, DIM))
        return self

    def forward(self, x):
        adapters = [*self.adapters, *self.named.values(), *filter(None, [self.late])]
        shift = sum(self.prompts) + self.pool.mean(0) + self.spare[self.steps]
        return self.fc((self.body(x) + shift + sum(own(x) for own in adapters)).tanh())


def trained(how, path):
    plugin, model = HDFAPlugin(), Growing()
    strategy = naive(model, plugin)
    for step, experience in enumerate(classic().train_stream):
        if step:
            model.grow(how)
        strategy.optimizer = torch.optim.SGD(model.parameters(), 0.02)
        strategy.optimized_param_id = None
        strategy.train(experience)
    (predictor := plugin.predictor()).save(path)
    assert predictor.first is not None
    return predictor


@pytest.mark.parametrize("how", ["list", "dict", "attribute", "prompts", "pool", "counter"])
def test_the_predictor_loads_into_the_final_architecture(how, tmp_path):
    predictor = trained(how, tmp_path / "saved")
    loaded = Predictor.load(tmp_path / "saved", Growing().grow(how).grow(how))
    assert torch.equal(loaded(X), predictor(X))
    assert torch.equal(loaded.unknown_score(X), predictor.unknown_score(X))


def test_a_first_network_of_other_layers_is_given_too(tmp_path):
    predictor, final = trained("wrapped", tmp_path / "saved"), Growing().grow("wrapped")
    with pytest.raises(ValueError, match="first="):
        Predictor.load(tmp_path / "saved", final.grow("wrapped"))
    assert torch.equal(Predictor.load(tmp_path / "saved", final, Growing())(X), predictor(X))


class Heads(nn.ModuleList):
    def forward(self, x):
        return torch.cat([head(x) for head in self], 1)


def test_a_head_for_each_step(tmp_path):
    def network(*sizes):
        return nn.Sequential(nn.Linear(DIM, 16), Heads(nn.Linear(16, size) for size in sizes))

    strategy = naive(model := network(6), plugin := HDFAPlugin(head="1"))
    first, second, _ = classic().train_stream
    strategy.train(first)
    model[1].append(nn.Linear(16, 2))
    strategy.train(second)
    plugin.predictor().save(tmp_path / "saved")
    for fresh in (network(6, 2), network(6), network(3, 3, 3)):
        assert torch.equal(Predictor.load(tmp_path / "saved", fresh)(X), plugin.predictor()(X))


def test_wider_features_are_refused_before_the_experience_trains():
    strategy = naive(
        model := nn.Sequential(nn.Linear(DIM, 8), nn.Linear(8, 10)), plugin := HDFAPlugin()
    )
    first, second, _ = classic().train_stream
    strategy.train(first)
    before, steps = plugin.predictor()(X), strategy.clock.train_iterations
    model[0], model[1] = nn.Linear(DIM, 16), nn.Linear(16, 10)
    with pytest.raises(ValueError, match=r"now have 16 dimensions, and had 8.*final width"):
        strategy.train(second)
    assert strategy.clock.train_iterations == steps
    assert torch.equal(plugin.predictor()(X), before)
