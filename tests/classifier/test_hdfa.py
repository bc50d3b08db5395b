from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hdfa_plugins import HDFA, Settings
from hdfa_plugins.classifier.hdfa import snapshot_of

QUICK = Settings(meta_steps=2, flow_width=4, inner_steps=10)
NAMES = np.array(["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "<hen>"])


def data(seed=0, count=30):
    centres = 3 * np.random.RandomState(5).randn(8, 1, 6)
    x = centres + 0.5 * np.random.RandomState(seed).randn(8, count, 6)
    return x.reshape(-1, 6), NAMES.repeat(count)


@pytest.fixture
def model():
    x, y = data()
    return HDFA(QUICK).fit(x[:180], y[:180])


def test_new_classes_join_the_old(model):
    (x, y), (test_x, test_y) = data(), data(1)
    assert model.add_classes(x[180:], y[180:]).classes == [*NAMES[:6], "<hen>", "gnu"]
    assert (model.predict(test_x) == test_y).mean() > 0.97
    np.testing.assert_allclose(model.predict_proba(test_x).sum(1), 1, rtol=1e-5)


def test_augmentation_learns_what_class_means_cannot():
    """Two long, parallel classes: the nearest mean is often the wrong one."""
    noise = np.random.RandomState(0).randn(2, 400, 16) * ([4.0] + [0.25] * 15)
    noise[1, :, :2] += [2.0, 1.2]
    x, y = noise.reshape(-1, 16), np.arange(2).repeat(400)
    scores = [
        (
            HDFA(Settings(readout="distance", meta_steps=0, pairs=0, augment=augment))
            .fit(x[::2], y[::2])
            .predict(x[1::2])
            == y[1::2]
        ).mean()
        for augment in (False, True)
    ]
    assert scores[0] < 0.8
    assert scores[1] > 0.9


def test_a_class_of_few_samples_holds_its_own_against_classes_of_many():
    random = np.random.RandomState(0)
    x = 0.35 * random.randn(16, 1, 128) + random.randn(16, 300, 128)
    y = np.arange(16).repeat(300).reshape(16, 300)
    model = HDFA(Settings(meta_steps=0, pairs=0))
    model.fit(x[:8, :200].reshape(-1, 128), y[:8, :200].ravel())
    model.add_classes(x[8:, :3].reshape(-1, 128), y[8:, :3].ravel())
    hits = model.predict(x[:, 200:].reshape(-1, 128)).reshape(16, 100) == y[:, 200:]
    assert hits[:8].mean() > 0.8
    assert hits[8:].mean() > 0.4


def test_a_loaded_model_predicts_and_learns_alike(model, tmp_path):
    x, y = data()
    model.notes["backbone"] = "mine"
    model.save(tmp_path / "model.safetensors")
    loaded = HDFA.load(tmp_path / "model.safetensors")
    assert (loaded.settings, loaded.notes) == (QUICK, {"backbone": "mine"})
    np.testing.assert_array_equal(loaded.predict_proba(x), model.predict_proba(x))
    first, second = (m.add_classes(x[180:], y[180:]).predict_proba(x) for m in (model, loaded))
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_a_version_1_file_opens_whole():
    model = HDFA.load(Path(__file__).parents[1] / "stored" / "classifier-v1.safetensors")
    x, y = data(1)
    assert model.classes == NAMES[:6].tolist()
    assert (model.predict(x[:180]) == y[:180]).all()
    assert (model.add_classes(x[180:], y[180:]).predict(x) == y).mean() > 0.97


def test_bad_files_are_named(model, tmp_path):
    path = tmp_path / "model.safetensors"
    model.save(path)
    with safe_open(path, "pt") as file:
        header = file.metadata()
    save_file(load_file(path), tmp_path / "newer", header | {"version": "99"})
    save_file(load_file(path), tmp_path / "foreign")
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    for name, message in [
        ("newer", "version 99.*Upgrade"),
        ("foreign", "another program"),
        ("cut", "truncated"),
    ]:
        with pytest.raises(ValueError, match=message):
            HDFA.load(tmp_path / name)


def test_an_interrupted_save_keeps_the_old_file(model, tmp_path, monkeypatch):
    def interrupted(tensors, path, header):
        path.write_text("half")
        raise KeyboardInterrupt

    path = tmp_path / "model.safetensors"
    model.save(path)
    before = path.read_bytes()
    monkeypatch.setattr("hdfa_plugins._support.storage.save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        ([[0.0] * 6, [np.nan] * 6], ["a", "b"], "NaN.*row 1"),
        (np.zeros((2, 5)), ["a", "b"], "5 dimensions"),
        (np.zeros((2, 6)), ["a"], "one label a sample"),
        (np.zeros((2, 6)), [1, 2], "strings throughout"),
        (np.zeros((2, 6)), [0.5, 2], "whole numbers"),
        (np.zeros((2, 6)), ["a", None], "none missing"),
        (np.zeros(6), ["a"], "samples, dimensions"),
    ],
)
def test_bad_input_changes_nothing(model, features, labels, message):
    before = model.predict_proba(data()[0])
    with pytest.raises(ValueError, match=message):
        model.add_classes(features, labels)
    np.testing.assert_array_equal(model.predict_proba(data()[0]), before)


def test_a_diverged_ode_changes_nothing(model):
    x, y = data()
    before = model.predict_proba(x)
    snapshot_of(model).model.estimator.mean_ode.write.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="ODE diverged"):
        model.add_classes(x[180:], y[180:])
    np.testing.assert_array_equal(model.predict_proba(x), before)


def test_too_few_samples_to_meta_train_on_warn_and_work():
    x, _ = data(count=1)
    with pytest.warns(UserWarning, match="statistical estimates"):
        model = HDFA(QUICK).fit(torch.tensor(x), torch.arange(8) * 7 - 3)
    assert (model.predict(data(1)[0]) == (np.arange(8) * 7 - 3).repeat(30)).mean() > 0.9


def test_fitting_is_repeatable_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    first, second = (HDFA(QUICK).fit(*data()).predict_proba(data(1)[0]) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ValueError, match="Call fit"):
        HDFA().predict(data()[0])


def test_features_too_wide_for_memory_are_refused_at_once():
    with pytest.raises(ValueError, match=r"1,000,000 dimensions would take 40,000\.0 GB.*PCA"):
        HDFA().fit(np.ones((2, 10**6)), [0, 1])
