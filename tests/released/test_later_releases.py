"""What the second and third releases stored opens whole, and answers as it did. These stay."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins import HDFA, HDFALoss, Predictor, Settings
from hdfa_plugins._migrations.estimator import ReleasedEstimator
from hdfa_plugins._migrations.files import meta_checkpoint_2_to_3
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.classifier.hdfa import snapshot_of
from hdfa_plugins.core.estimators import PretrainedEstimator, layout
from hdfa_plugins.core.estimators.pretrained import pretrained_weights
from hdfa_plugins.core.settings import EPISODIC_CONSTANTS
from hdfa_plugins.data import read_features
from hdfa_plugins.learn2learn import FewShotLearner, HDFAHead, ZeroShotLearner
from tests.avalanche.support import naive
from tests.cli.test_commands import hdfa
from tests.released import inputs as i

QUERIES = i.queries()
DATA_OF = {
    "classifier": i.activations,
    "classifier-table": i.table,
    "classifier-tuned": i.classes,
    "classifier-local": i.classes,
    "classifier-paper": i.classes,
}


class Release:
    def __init__(self, folder):
        self.folder, self.answers = folder, np.load(folder / "answers.npz")

    def file(self, name):
        return self.folder / f"{name}.safetensors"

    def agrees(self, name, found):
        found = np.asarray(found.detach() if torch.is_tensor(found) else found, float)
        np.testing.assert_allclose(found, self.answers[name], atol=1e-3, rtol=1e-4)


@pytest.fixture(params=[i.V2, i.V3], ids=lambda folder: folder.name)
def release(request):
    return Release(request.param)


def holds(new, old):
    """Whether a JSON value has all that another has, with the same numbers."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old, abs=0.01) if isinstance(old, float) else old)


@pytest.mark.parametrize("name", DATA_OF)
def test_a_classifier_answers_as_it_did_and_learns_on(release, name, tmp_path):
    data = DATA_OF[name]
    HDFA.load(release.file(name)).save(tmp_path / "again")
    for model in map(HDFA.load, (release.file(name), tmp_path / "again")):
        assert (model.classes, model.notes) == (i.NAMES[:6].tolist(), {"mine": [1, "two"]})
        reads_five = (release.folder, name) == (i.V2, "classifier-paper")
        assert model.counts == [5 if reads_five else 30] * 5 + [3]
        release.agrees(name, model.predict_proba(data(1, 3)[0]))
        release.agrees(f"{name}/unknown", model.unknown_score(data(1, 3)[0]))
        release.agrees(
            f"{name}/thresholds", [snapshot_of(model).threshold(rate) for rate in (0.05, 0.2)]
        )
    (x, y), (fresh, truth) = data(), data(3)
    model.add_classes(x[153:], i.NAMES[y[153:]])
    assert (model.predict(fresh) == i.NAMES[truth]).mean() > 0.7


def test_the_pins_notice_a_changed_input(release, monkeypatch):
    learner = FewShotLearner.load(release.file("few-shot"), nn.Linear(i.DIM, 8))
    monkeypatch.setattr(layout, "_BASE_DOF", 5000.0)
    with pytest.raises(AssertionError):
        release.agrees("few-shot", learner.predict(*i.support(), QUERIES).logits)


@pytest.mark.parametrize("changes", [{}, {"estimator": "local"}], ids=str)
def test_a_saved_classifier_outlives_the_inputs_and_the_pretrained_weights(
    changes, tmp_path, monkeypatch
):
    def answers(model):
        return np.c_[model.predict_proba(QUERIES), model.unknown_score(QUERIES)]

    (model := HDFA(**changes).fit(*i.classes())).save(tmp_path / "saved")
    before = answers(model)
    monkeypatch.setattr(layout, "_DOF_PER_AXIS", 50.0)
    for name, weight in pretrained_weights().items():
        monkeypatch.setitem(pretrained_weights(), name, weight / 2)
    assert not np.allclose(answers(HDFA(**changes).fit(*i.classes())), before, atol=0.01)
    np.testing.assert_array_equal(answers(HDFA.load(tmp_path / "saved")), before)


def test_the_state_dict_of_a_classifiers_module(release):
    x, y = i.activations(seed=4)
    module = HDFA().fit(x[:180], y[:180]).module()
    module.load_state_dict(load_file(release.file("module")))
    release.agrees("classifier", module(i.activations(1, 3)[0]).softmax(1))


@pytest.mark.parametrize("name", ["few-shot", "few-shot-paper"])
def test_the_few_shot_learner(release, name):
    found = FewShotLearner.load(release.file(name), nn.Linear(i.DIM, 8)).predict(
        *i.support(), QUERIES
    )
    release.agrees(name, found.logits)
    release.agrees(f"{name}/unknown", found.unknown_scores)
    release.agrees(f"{name}/rejected", found.rejected)


def test_the_zero_shot_learner(release):
    learner, unseen = ZeroShotLearner.load(release.file("zero-shot")), i.attributes()[20:]
    named = dict(zip(range(20, 24), unseen, strict=True))
    release.agrees("zero-shot", learner.predict(i.classes(1, 3, 24)[0], named, generalised=True))
    release.agrees("zero-shot/logits", learner._core(QUERIES, unseen))


@pytest.mark.parametrize("name", ["head", "head-trained"])
def test_the_state_dict_of_a_head(release, name):
    head = HDFAHead()
    head.load_state_dict(load_file(release.file(name)))
    head.fit_(*i.support())
    release.agrees(name, head(QUERIES))
    release.agrees(f"{name}/unknown", head.unknown_score(QUERIES))


def test_the_state_dict_of_a_predictor(release):
    plugin, data = HDFAPlugin(), TensorDataset(*i.classes())
    stream = nc_benchmark(data, data, 1, False).train_stream
    naive(i.network(nn.Linear(8, 8)), plugin).train(stream)
    predictor = plugin.predictor()
    predictor.load_state_dict(load_file(release.file("predictor")))
    release.agrees("predictor", predictor(QUERIES))
    release.agrees("predictor/unknown", predictor.unknown_score(QUERIES))
    release.agrees("predictor/rejected", predictor.is_unknown(QUERIES, 0.3))


def test_a_saved_predictor_and_its_export(tmp_path):
    release, network = Release(i.V3), i.network(nn.Linear(8, 8))
    Predictor.load(release.file("predictor-saved"), network).save(tmp_path / "again")
    for path in (release.file("predictor-saved"), tmp_path / "again"):
        predictor = Predictor.load(path, network)
        release.agrees("predictor", predictor(QUERIES))
        release.agrees("predictor/unknown", predictor.unknown_score(QUERIES))
        release.agrees("predictor/rejected", predictor.is_unknown(QUERIES, 0.3))
    release.agrees("predictor", torch.export.export(predictor, (QUERIES,)).module()(QUERIES))


def test_the_state_dict_of_the_loss(release):
    loss, (x, y) = HDFALoss(i.DIM, 8), i.classes()
    loss.load_state_dict(load_file(release.file("loss")))
    release.agrees("loss", loss.eval().classifier(QUERIES))
    release.agrees("loss/next", loss.train()(x[::7], y[::7]))


def test_the_feature_file(release):
    found, (x, y) = read_features(release.folder / "features.npz"), i.classes()
    assert torch.equal(found.features, x) and torch.equal(found.labels, y)
    assert found.class_names == tuple(i.NAMES)


def test_todays_json_holds_all_that_the_released_did(release, tmp_path):
    features, out = release.folder / "features.npz", tmp_path / "out.json"
    assert hdfa("evaluate", release.file("classifier-command"), features, "--json", out) == 0
    assert holds(*(json.loads(path.read_text()) for path in (out, release.folder / "scores.json")))
    assert hdfa("cil", features, "--methods", "ncm", "--base", 6, "--steps", 1, "--json", out) == 0
    new, old = (json.loads(path.read_text()) for path in (out, release.folder / "results.json"))
    assert old.keys() <= new.keys() and old["settings"].keys() <= new["settings"].keys()
    del old["results"][0]["seconds"]
    old["results"][0]["ece"] = None  # Its scores are no probabilities, as CHANGELOG.md says.
    assert holds(new["results"], old["results"])


def test_todays_onnx_metadata_holds_all_that_the_released_did(release, tmp_path):
    assert hdfa("export", release.file("classifier-table"), "--out", tmp_path / "c.onnx") == 0
    found = {p.key: json.loads(p.value) for p in onnx.load(tmp_path / "c.onnx").metadata_props}
    assert holds(found, json.loads((release.folder / "onnx-metadata.json").read_text()))


def test_an_edit_moves_a_classifier_to_todays_odes_and_a_save_drops_its_samples(tmp_path):
    def estimator(model):
        return type(snapshot_of(model).model.estimator)

    release = Release(i.V2)
    model = HDFA.load(release.file("classifier"))
    assert len(load_file(release.file("classifier"))["statistics.probes"])
    model.save(tmp_path / "again")
    assert not len(load_file(tmp_path / "again")["statistics.calibration"])
    assert estimator(model) is ReleasedEstimator
    assert estimator(model.remove_classes([i.NAMES[0]])) is PretrainedEstimator
    assert model.counts == [30] * 4 + [3]


@pytest.mark.parametrize("name", ["few-shot", "few-shot-paper"])
def test_a_learner_that_is_saved_again_answers_as_it_did(release, name, tmp_path):
    FewShotLearner.load(release.file(name), nn.Linear(i.DIM, 8)).save(tmp_path / "again")
    learner = FewShotLearner.load(tmp_path / "again", nn.Linear(i.DIM, 8))
    release.agrees(name, learner.predict(*i.support(), QUERIES).logits)


def test_a_head_goes_from_a_released_state_dict_back_to_todays():
    release, head = Release(i.V3), HDFAHead(*i.support())
    today, before = copy.deepcopy(head.state_dict()), head(QUERIES)
    for state in (load_file(release.file("head")), today):
        head.load_state_dict(state)
        assert not list(head.parameters())
    head.fit_(*i.support())
    torch.testing.assert_close(head(QUERIES), before)


def test_a_checkpoint_of_the_released_odes_keeps_each_parameters_moments():
    settings = Settings.episodic(meta_steps=1)
    named = dict(ReleasedEstimator(4, settings, EPISODIC_CONSTANTS).named_parameters())
    names = sorted(named, key=lambda name: "hyperparameters." in name)  # in the optimiser's order
    old = [name for name in names if not name.startswith(("shared.shapes", "shared.parts"))]
    shapes = [named[name].shape for name in old] + [()] * 4
    tensors = {f"{k}/exp_avg": torch.full(shape, k) for k, shape in enumerate(shapes)}
    tensors["now/estimator.shared.task.start"] = torch.zeros(1)
    meta_checkpoint_2_to_3(tensors, {})
    assert len(tensors) == len(old) + 1
    assert all((tensors[f"{names.index(name)}/exp_avg"] == k).all() for k, name in enumerate(old))
