"""Every preset, and every choice of a setting, learns ordinary data."""

import inspect

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins import HDFA, HyperbolicClassifier, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.core.odes import FeatureODE
from hdfa_plugins.core.settings import CHOICES, KINDS, unused_fields
from hdfa_plugins.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.learn2learn import (
    FewShotLearner,
    FewShotTasks,
    OpenSetTasks,
    ZeroShotLearner,
    ZeroShotTasks,
)
from tests.avalanche.support import naive
from tests.learn2learn.support import ATTRIBUTES, three

_x, _y = map(torch.tensor, load_digits(return_X_y=True))
X, Y, TEST_X, TEST_Y = _x[::2].float() / 16, _y[::2], _x[1::2].float() / 16, _y[1::2]
SEEDS, BRIEF = range(3), {"meta_steps": 6}
PLUGIN_CHOICES = ("refit", "keep_first", "estimator", "augment", "loss", "readout", "descent")


def choices(settings, task, names=KINDS):
    """Each other value of each field that has a list of them, and can act."""
    for name in [name for name in names if name not in unused_fields(settings, task)]:
        values = (True, False) if KINDS[name] is bool else CHOICES.get(name, ())
        yield from ({name: value} for value in values if value != getattr(settings, name))


def classifier_accuracy(settings):
    model = HDFA(settings).fit(X[Y < 7], Y[Y < 7]).add_classes(X[Y >= 7], Y[Y >= 7])
    return (model.predict(TEST_X) == TEST_Y.numpy()).mean()


def plugin_accuracies(settings, head=nn.Linear):
    """On each experience's classes, at the end."""
    torch.manual_seed(settings.seed)
    model, plugin = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), head(64, 10)), HDFAPlugin(settings)
    data = TensorDataset(X, Y)
    stream = nc_benchmark(data, data, 3, False, shuffle=False, per_exp_classes={0: 6}).train_stream
    naive(model, plugin, train_epochs=3).train(stream)
    right = plugin.predictor()(TEST_X).argmax(1) == TEST_Y
    experience = (TEST_Y // 2 - 2).clamp_min(0)
    return [float(right[experience == k].float().mean()) for k in range(3)]


def few_shot(settings, wrapper=FewShotTasks, shots=3):
    train, validation, test = three(wrapper, shots, episodes=40)
    return FewShotLearner(settings=settings).fit(train, validation).evaluate(test)


def test_no_preset_is_left_out():
    presets = {name for name, _ in inspect.getmembers(Settings, inspect.ismethod)}
    assert presets == {"episodic", "paper", "paper_few_shot", "paper_open_set", "paper_zero_shot"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("preset", [Settings, Settings.paper])
def test_the_classifier_is_ahead_of_class_means(preset, seed):
    means = torch.stack([X[k == Y].mean(0) for k in range(10)])
    baseline = (torch.cdist(TEST_X, means).argmin(1) == TEST_Y).float().mean()
    assert classifier_accuracy(preset(seed=seed)) > baseline


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("head", [nn.Linear, HyperbolicClassifier])
def test_the_plugin_remembers_every_experience(head, seed):
    # A layer of the user's has no first network beside it, and gets 79 to 92% by seed and version.
    assert min(plugin_accuracies(Settings(seed=seed), head)) > (0.85 if head is nn.Linear else 0.75)
    assert min(plugin_accuracies(Settings.paper(seed=seed, **BRIEF), head)) > 0.65


@pytest.mark.parametrize("seed", SEEDS)
def test_the_episodic_presets(seed):
    unaugmented = few_shot(Settings.paper_few_shot(augment=False, flows=False)).accuracy
    # The default's gain is from the base classes' metric, and the paper's from its augmentation.
    whitened, plain = (
        few_shot(Settings.episodic(seed=seed, whiten=own), shots=1) for own in (True, False)
    )
    assert whitened.accuracy > plain.accuracy + 3
    assert few_shot(Settings.paper_few_shot(seed=seed, **BRIEF)).accuracy > unaugmented + 10
    open_set = few_shot(Settings.paper_open_set(seed=seed, **BRIEF), OpenSetTasks)
    assert open_set.accuracy > unaugmented + 10 and open_set.auroc > 60


@pytest.mark.parametrize("seed", SEEDS)
def test_the_zero_shot_preset(seed):
    train, validation, unseen = three(ZeroShotTasks, ATTRIBUTES)
    learner = ZeroShotLearner(settings=Settings.paper_zero_shot(seed=seed, **BRIEF))
    assert learner.fit(train, validation).evaluate(unseen).t1 > 45  # Chance is 10.


@pytest.mark.parametrize(
    ("preset", "change"),
    [
        (p, change)
        for p in (Settings, Settings.paper)
        for change in choices(p(meta_steps=2), "classifier")
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_every_choice_in_the_classifier(preset, change):
    assert classifier_accuracy(preset(**change, meta_steps=2)) > 0.85


@pytest.mark.parametrize(
    ("preset", "change"),
    [
        (p, change)
        for p in (Settings, Settings.paper)
        for change in choices(p(), "plugin", PLUGIN_CHOICES)
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_every_choice_in_the_plugin(preset, change):
    assert min(plugin_accuracies(preset(**change, meta_steps=0))) > 0.6


@pytest.mark.parametrize("change", choices(Settings.episodic(), "episodes"), ids=str)
def test_every_choice_in_episodes(change):
    assert few_shot(Settings.episodic(**change)).accuracy > 60  # Chance is 33.


@pytest.mark.parametrize("number", range(6))
def test_each_of_the_six_flows_gets_a_gradient_and_changes_the_result(number):
    learner = EpisodicLearner(64, Settings.paper_few_shot(hierarchy_weight=0.0))
    learner.metric.fit(X, Y)
    support = torch.stack([X[k == Y][:3] for k in range(5)])
    batch = Batch(support, TEST_X[TEST_Y < 5], TEST_Y[TEST_Y < 5])
    odes = [module for module in learner.modules() if isinstance(module, FeatureODE)]
    assert len(odes) == 6
    before, weight = learner(*batch[:2]).logits, odes[number].write.weight
    (gradient,) = torch.autograd.grad(learner.loss(batch), weight)
    assert gradient.abs().max() > 1e-6
    weight.data -= 0.01 * gradient.sign()
    assert (learner(*batch[:2]).logits - before).abs().max() > 1e-3
