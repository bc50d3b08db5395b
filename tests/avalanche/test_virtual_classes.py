"""Labels that occur only in training batches are trained on, and never predicted."""

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close

from hdfa_plugins import Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.continual.rehearsal import Rehearsal
from hdfa_plugins.core.model import Model
from tests.avalanche.support import blobs, classic, mlp, naive, plugins_cross_entropy

X, Y = blobs(seed=1).tensors


class Negated(SupervisedPlugin):
    """Adds each sample's negative, and labels both by `relabel(class, whether it is negated)`."""

    def __init__(self, relabel):
        super().__init__()
        self.relabel = relabel

    def before_forward(self, strategy, **_):
        x, y = strategy.mb_x, strategy.mb_y
        strategy.mbatch[:2] = (
            torch.cat([x, -x]),
            torch.cat([self.relabel(y, 0), self.relabel(y, 1)]),
        )


@pytest.mark.parametrize(
    "settings", [Settings(), Settings.paper(meta_steps=0)], ids=["ours", "paper"]
)
@pytest.mark.parametrize(
    "relabel",
    [lambda y, k: y + 10 * k, lambda y, k: 2 * y + k, lambda y, k: one_hot(y + 10 * k, 20).float()],
    ids=["appended", "interleaved", "soft"],
)
def test_only_real_classes_are_predicted(relabel, settings):
    plugin = HDFAPlugin(settings)
    strategy = naive(mlp(nn.Linear(16, 20)), Negated(relabel), plugin, evaluator=EvaluationPlugin())
    strategy.train(classic().train_stream)
    predictor = plugin.predictor()
    assert predictor(-X).shape[1] == 10 and (predictor(X).argmax(1) == Y).float().mean() > 0.9


def test_the_plugins_loss_parts_virtual_classes_from_each_other():
    def apart(relabel):
        """How far two virtual classes lie apart, where the plugin's loss alone trains."""
        torch.manual_seed(0)
        model, options = mlp(nn.Linear(16, 20)), {"criterion": lambda out, y: 0 * out.sum()}
        strategy = naive(
            model, Negated(relabel), HDFAPlugin(), evaluator=EvaluationPlugin(), **options
        )
        strategy.train_epochs = 25
        strategy.train(classic().train_stream[0])
        means = model[:2](-X[Y < 6]).view(6, -1, 16).mean(1)
        return float(torch.pdist(means).mean().detach())

    assert apart(lambda y, k: y + 10 * k) > 1.1 * apart(lambda y, k: 10 + 0 * y if k else y)


@pytest.fixture
def rehearsal():
    model = Model.of_width(4, Settings(scale=4.0))
    model.classifier.add_classes([5, 1])
    model.classifier.weight.data.normal_()
    return Rehearsal(model, owned=True, arriving=2)


def test_a_label_between_known_ones_is_a_class_of_its_own(rehearsal):
    x, labels, head = torch.randn(3, 4), torch.tensor([1, 3, 5]), rehearsal.classifier
    rehearsal.targets.make_room(labels, 8)
    (virtual := rehearsal.targets.weight).data.normal_()
    weights = head.to_tangent(torch.cat([head.weight, virtual[3:4]]))
    expected = cross_entropy(
        head.distance_logits(head.transform(x), weights), torch.tensor([0, 2, 1])
    )
    for given in (labels, one_hot(labels, 8).float()):
        assert_close(plugins_cross_entropy(rehearsal, x, [given]), expected)


@pytest.mark.parametrize("hidden", [-100, -1, 3, 9])
def test_labels_that_the_criterion_ignores_have_no_loss(hidden, rehearsal):
    x, labels = torch.randn(3, 4), torch.tensor([1, 5, hidden])
    rehearsal.targets.ignore_index = max(3, hidden)
    rehearsal.targets.make_room(labels, 10)
    assert_close(
        plugins_cross_entropy(rehearsal, x, [labels]),
        plugins_cross_entropy(rehearsal, x[:2], [labels[:2]]),
    )
