"""The default estimator, on data of every shape and scale."""

import tracemalloc
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss

from hdfa_plugins import HDFA
from hdfa_plugins.classifier.hdfa import snapshot_of
from hdfa_plugins.core.estimators.pretrained import WEIGHTS
from hdfa_plugins.core.estimators.student_t import StudentT
from hdfa_plugins.service.scores import calibration_error

X, Y = load_digits(return_X_y=True)
TRAIN, TEST = (X[::2], Y[::2]), (X[1::2], Y[1::2])


def by_label(model, x):
    return model.predict_proba(x)[:, np.argsort(model.classes)]


def accuracy(model, x, y):
    return (model.predict(x) == y).mean()


@pytest.mark.parametrize("groups", [[[9], [3, 0], [1, 2, 4, 5, 6, 7, 8]], [[k] for k in range(10)]])
def test_the_order_and_grouping_of_classes_do_not_matter(groups):
    model, (x, y) = HDFA(), TRAIN
    for group in groups:
        model.add_classes(x[np.isin(y, group)][::-1], y[np.isin(y, group)][::-1])
    assert np.abs(by_label(model, TEST[0]) - by_label(HDFA().fit(x, y), TEST[0])).max() < 0.005


@pytest.mark.parametrize("scale", [1e-12, 1e-25, 1e15])
@pytest.mark.parametrize("shift", [0, -8])
def test_the_overall_scale_does_not_matter(scale, shift):
    plain, scaled = (
        HDFA().fit((TRAIN[0] + shift) * s, TRAIN[1]).predict_proba((TEST[0] + shift) * s)
        for s in (1, scale)
    )
    assert np.abs(plain - scaled).max() < 0.01


def test_raw_tables_keep_up_with_lda():
    random, y = np.random.default_rng(0), np.repeat(range(9), 100)
    grid = random.normal(size=(900, 2)) + 5 * np.stack([y // 3, y % 3], 1)
    for x, labels in (load_wine(return_X_y=True), ((grid + 1e4) * [1e-3, 1e5], y)):
        ours, theirs = (
            accuracy(kind().fit(x[::2], labels[::2]), x[1::2], labels[1::2])
            for kind in (HDFA, LinearDiscriminantAnalysis)
        )
        assert ours > theirs - 0.025


def test_the_odes_improve_on_their_constant_start():
    """These tables were no part of their training."""
    random, losses = np.random.default_rng(0), np.zeros(2)
    for loader, few in product((load_digits, load_wine, load_iris, load_breast_cancer), (3, 10)):
        x, y = loader(return_X_y=True)
        groups = [random.permutation(np.flatnonzero(y[::2] == k)) for k in np.unique(y)]
        for mixed in (0, 1):
            rows = np.concatenate(
                [g[: None if k % 2 < mixed else few] for k, g in enumerate(groups)]
            )
            for flows in (False, True):
                model = HDFA(flows=flows).fit(x[::2][rows], y[::2][rows])
                losses[int(flows)] += log_loss(y[1::2], model.predict_proba(x[1::2]))
    assert losses[1] < 0.99 * losses[0]
    assert len(WEIGHTS.read_bytes()) < 1e6


def test_probabilities_are_calibrated():
    rows = np.random.default_rng(0).permutation(len(TRAIN[1]))[:100]
    probabilities = HDFA().fit(TRAIN[0][rows], TRAIN[1][rows]).predict_proba(TEST[0])
    assert calibration_error(probabilities.max(1), probabilities.argmax(1) == TEST[1]) < 7


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([[1.0, 2.0]], ["a"]),
        ([[0.0]], [3]),
        ([[1.0, 2.0], [2.0, 1.0]], ["a", "a"]),
        (np.ones((6, 70)), [0, 1] * 3),
        (np.zeros((6, 3)), [0, 1] * 3),
        ([[1.0, 5.0], [1.0, 5.0], [2.0, 5.0], [2.0, 5.0]], [0, 0, 1, 1]),
    ],
)
def test_degenerate_data_gives_finite_answers(x, y):
    model, queries = HDFA().fit(x, y), np.concatenate([x, np.add(x, 1), np.multiply(x, -1e6)])
    np.testing.assert_allclose(model.predict_proba(queries).sum(1), 1, rtol=1e-5)
    assert np.isfinite(model.unknown_score(queries)).all()
    assert model.is_unknown(queries).shape == (len(queries),)


def test_a_shortlist_gives_the_answers_of_all_classes(monkeypatch):
    random, y = np.random.default_rng(0), np.repeat(range(300), 8)
    x = random.normal(size=(300, 24))[y] + 0.6 * random.normal(size=(2400, 24))
    model = HDFA().fit(x[::2], y[::2])
    listed, alone = model.predict_proba(x[1::8]), model.predict_proba(x[1:2])
    np.testing.assert_allclose(alone, listed[:1], atol=1e-4)
    monkeypatch.setattr("hdfa_plugins.core.estimators.student_t.MANY_CLASSES", 1000)
    monkeypatch.delattr(StudentT, "listed_mahalanobis")
    assert np.abs(listed - model.predict_proba(x[1::8])).max() < 0.02
    assert (listed.argmax(1) == range(300)).mean() > 0.9


def test_a_memory_map_is_read_in_pieces(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (200_000, 32))
    y = np.arange(len(x), dtype=np.int8) % 2
    x[:] = np.random.default_rng(0).normal(size=x.shape) + y[:, None]
    HDFA().fit(x[:10], y[:10])  # Imports allocate too.
    tracemalloc.start()
    model = HDFA().fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
    assert model.counts == [100_000] * 2 and accuracy(model, x[:1000], y[:1000]) > 0.98


def test_too_many_classes_are_refused():
    with pytest.raises(ValueError, match="60,000 classes, and the limit is 50,000"):
        HDFA().fit(np.zeros((60_000, 2)), np.arange(60_000))


def test_a_stored_class_is_small_and_smaller_with_few_samples(tmp_path):
    def size(*counts):
        y = np.repeat(range(len(counts)), counts)
        HDFA(probes=0).fit(torch.randn(len(y), 512), y).save(tmp_path / "m")
        return (tmp_path / "m").stat().st_size

    assert size(100, 100, 100) - size(100, 100) < 150e3
    assert size(100, 100, 5) - size(100, 100) < 20e3


@pytest.mark.parametrize(
    "labels",
    [
        np.array([2**63 - 1, 2**63, 2**63 + 1], np.uint64),
        [-1, 2**63, 2**63 + 1],
        ["1", "01", "a\0"],
        [False, True, True],
        pd.Series(["x", "y", "z"], dtype="category"),
    ],
)
def test_labels_keep_their_type_and_identity(labels, tmp_path):
    HDFA().fit(np.eye(3), labels).save(tmp_path / "m")
    found = HDFA.load(tmp_path / "m").predict(np.eye(3)).tolist()
    assert repr(found) == repr(labels if isinstance(labels, list) else labels.tolist())


@pytest.mark.parametrize("missing", [np.nan, None, pd.NA])
@pytest.mark.parametrize("kind", [list, pd.Series])
def test_a_missing_label_is_refused_with_its_row(missing, kind):
    with pytest.raises(ValueError, match="in row 1 is"):
        HDFA().fit(np.eye(3), kind(["a", missing, "b"]))


def test_a_dataframes_columns_are_matched_by_name(tmp_path):
    x, y = load_wine(return_X_y=True, as_frame=True)
    HDFA().fit(x, y).save(tmp_path / "m")
    model, turned = HDFA.load(tmp_path / "m"), x[x.columns[::-1]]
    np.testing.assert_array_equal(model.predict_proba(turned), model.predict_proba(x.to_numpy()))
    assert accuracy(model.add_classes(turned, y), x, y) > 0.97
    with pytest.raises(ValueError, match=r"lack \['hue'\] and add \['tint'\]"):
        model.predict(x.rename(columns={"hue": "tint"}))


def test_a_setting_acts_or_is_refused():
    def old_weights(**changes):
        x, y = TRAIN
        model = HDFA(**changes).fit(x[y < 5], y[y < 5])
        before = snapshot_of(model).model.classifier.weight.clone()
        assert accuracy(model.add_classes(x[y >= 5], y[y >= 5]), *TEST) > 0.9
        return torch.equal(snapshot_of(model).model.classifier.weight[:5], before)

    assert old_weights(refit=False) and not old_weights()
