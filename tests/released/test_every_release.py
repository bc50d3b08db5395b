"""The kinds of file that every release wrote alike."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file
from torch import nn

from hdfa_plugins import HyperbolicClassifier
from hdfa_plugins.core.meta_training import meta_train
from hdfa_plugins.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.experiments.training import Schedule, train
from hdfa_plugins.learn2learn import FewShotLearner
from tests.released import inputs as i

pytestmark = pytest.mark.parametrize("release", i.RELEASES, ids=lambda folder: folder.name)
META_TRAINED = {i.V1: "few-shot", i.V2: "few-shot-paper", i.V3: "few-shot-paper"}


def agrees(release, name, found):
    np.testing.assert_allclose(found, np.load(release / "answers.npz")[name], atol=1e-3, rtol=0)


def test_the_state_dict_of_a_network_that_ends_in_the_classifier(release):
    network = i.network(HyperbolicClassifier(8)).eval()
    network.load_state_dict(load_file(release / "network.safetensors"))
    agrees(release, "network", network(i.queries()).detach())


def test_the_training_checkpoint_resumes(release, tmp_path):
    (model, pixels, labels), calls = i.pixel_problem(), []

    def entropy(images, targets):
        calls.append(1)
        return nn.functional.cross_entropy(model(images), targets)

    checkpoint = shutil.copy(release / "training.safetensors", tmp_path / "checkpoint")
    train(model, entropy, pixels, labels, Schedule(3, 0.1, batch_size=4), 0, checkpoint)
    assert len(calls) == 4
    agrees(release, "training", model[1].weight.detach())


def test_the_meta_training_checkpoint_resumes(release, tmp_path):
    learner = release / f"{META_TRAINED[release]}.safetensors"
    settings = FewShotLearner.load(learner, nn.Linear(i.DIM, 8)).settings
    core = EpisodicLearner(i.DIM, settings)
    checkpoint = shutil.copy(release / "meta-training.safetensors", tmp_path / "checkpoint")
    options = {"next_inputs": i.episodes().__next__, "checkpoint": checkpoint}
    history = meta_train(core, lambda *parts: core.loss(Batch(*parts)), None, settings, **options)
    agrees(release, "meta-training", history.losses)
