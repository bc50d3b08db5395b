"""An estimator or a loss is one class, as docs/architecture.md shows. Its code is run here."""

import pytest
import torch

from hdfa_plugins import HDFA, Settings
from hdfa_plugins.core.distributions import DENSITIES
from hdfa_plugins.core.estimators.base import ESTIMATORS
from hdfa_plugins.core.losses import LOSSES
from hdfa_plugins.core.settings import CHOICES
from tests.test_docs import ROOT, blocks
from tests.test_presets import TEST_X, X, Y, classifier_accuracy, few_shot, plugin_accuracies


@pytest.fixture(autouse=True)
def toys():
    names = {"__name__": "example"}
    for block in blocks(ROOT / "docs" / "architecture.md"):
        exec(block, names)
    yield names
    del (
        DENSITIES["means"],
        ESTIMATORS["round"],
        LOSSES["means"],
        CHOICES["estimator"]["round"],
        CHOICES["loss"]["means"],
    )


@pytest.mark.parametrize("change", [{"estimator": "round"}, {"loss": "means"}], ids=str)
def test_it_serves_the_classifier_the_plugin_and_episodes(change):
    assert classifier_accuracy(Settings(**change)) > 0.85
    assert min(plugin_accuracies(Settings(**change))) > 0.6
    assert few_shot(Settings.episodic(**change)).accuracy > 60


def test_the_estimators_density_answers_and_is_saved(toys, tmp_path):
    HDFA(estimator="round").fit(X, Y).save(tmp_path / "file")
    model = HDFA.load(tmp_path / "file")
    module = model.module()
    assert isinstance(module.classifier.fit.density(), toys["Means"])
    placed = module.classifier.transform(TEST_X) @ module.classifier.fit.basis
    nearest = torch.cdist(placed, module.classifier.fit.density().mean).argmin(1)
    assert (model.predict(TEST_X) == nearest.numpy()).mean() > 0.99
    assert model.is_unknown(TEST_X).mean() < 0.15
