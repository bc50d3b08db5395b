"""An estimator or a loss is one class, whose name becomes a value of the setting."""

from dataclasses import dataclass

import pytest
import torch

from hdfa_plugins import HDFA, Settings
from hdfa_plugins.core.distributions import DENSITIES, Density
from hdfa_plugins.core.estimators import ESTIMATORS, PaperEstimator
from hdfa_plugins.core.losses import LOSSES, AugmentationLoss
from hdfa_plugins.core.settings import CHOICES
from tests.test_presets import TEST_X, X, Y, classifier_accuracy, few_shot, plugin_accuracies


@pytest.fixture(autouse=True)
def toys():
    @dataclass(frozen=True)
    class Means(Density, name="means"):  # the name that a file stores it under
        mean: torch.Tensor  # (..., classes, dimensions)

        def logits(self, x, distances, readout):
            return -readout.scale * torch.cdist(x, self.mean)

    class Round(PaperEstimator, name="round"):  # Settings(estimator="round")
        def forward(self, moments, pairs=None):
            return super().forward(moments, pairs)._replace(density=Means(moments.mean))

    class AtTheMeans(AugmentationLoss, name="means"):  # Settings(loss="means")
        def __init__(self, classes, kappa, scale, options):
            self.centres, self.scale = classes.prototype + classes.mean, scale

        def __call__(self, weights):
            logits = self.scale * self.centres @ weights.mT
            return -logits.log_softmax(-1).diagonal(dim1=-2, dim2=-1)

    yield Means
    del DENSITIES["means"], ESTIMATORS["round"], LOSSES["means"]
    del CHOICES["estimator"]["round"], CHOICES["loss"]["means"]


@pytest.mark.parametrize("change", [{"estimator": "round"}, {"loss": "means"}], ids=str)
def test_it_serves_the_classifier_the_plugin_and_episodes(change):
    assert classifier_accuracy(Settings(**change)) > 0.85
    assert min(plugin_accuracies(Settings(**change))) > 0.6
    assert few_shot(Settings.episodic(**change)).accuracy > 60


def test_the_estimators_density_answers_and_is_saved(toys, tmp_path):
    HDFA(estimator="round").fit(X, Y).save(tmp_path / "file")
    model = HDFA.load(tmp_path / "file")
    module = model.module()
    assert isinstance(module.classifier.fit.density(), toys)
    placed = module.classifier.transform(TEST_X) @ module.classifier.fit.basis
    nearest = torch.cdist(placed, module.classifier.fit.density().mean).argmin(1)
    assert (model.predict(TEST_X) == nearest.numpy()).mean() > 0.99
    assert model.is_unknown(TEST_X).mean() < 0.15
