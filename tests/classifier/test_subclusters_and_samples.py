"""Classes of several subclusters, and the augmented features themselves."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from hdfa_plugins import HDFA
from hdfa_plugins.sklearn import HDFAClassifier


def chessboard(seed, dim=2, count=1200):
    """Two classes of eight subclusters each, with one mean and one covariance."""
    random = np.random.default_rng(seed)
    squares = random.integers(0, 4, (count, 2))
    turn = np.linalg.qr(np.random.default_rng(9).normal(size=(dim, 2))).Q
    return squares @ turn.T + 0.12 * random.normal(size=(count, dim)), squares.sum(1) % 2


@pytest.mark.parametrize("batches", [1, 4])
@pytest.mark.parametrize("dim", [2, 12])
def test_subclusters_tell_classes_of_one_mean_and_covariance_apart(
    dim, batches, monkeypatch, tmp_path
):
    def fitted():
        model = HDFA()
        for part in zip(*(np.split(own, batches) for own in chessboard(0, dim)), strict=True):
            model.add_classes(*part)
        return model

    (x, y), model = chessboard(1, dim), fitted()
    assert (model.predict(x) == y).mean() > 0.93
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(
        HDFA.load(tmp_path / "model").predict_proba(x), model.predict_proba(x)
    )
    np.testing.assert_allclose(
        model.module()(torch.tensor(x)).exp(), model.predict_proba(x), atol=1e-4
    )
    monkeypatch.setattr("hdfa_plugins.core.subclusters.MOST_SUBCLUSTERS", 1)
    assert (fitted().predict(x) == y).mean() < 0.7


def test_subclusters_keep_their_detail_through_many_small_calls(monkeypatch):
    def spirals(seed):
        random, y = np.random.default_rng(seed), np.arange(1200) % 2
        radius = random.uniform(1, 16, (1200, 1))
        points = radius * np.cos(radius + np.pi * y[:, None] - [0, np.pi / 2])
        return points + 0.3 * random.normal(size=(1200, 2)), y

    def accuracy():
        model, (x, y) = HDFA(probes=0), spirals(1)
        for call in zip(*(np.split(part, 40) for part in spirals(0)), strict=True):
            model.add_classes(*call)
        return (model.predict(x) == y).mean()

    assert (with_splits := accuracy()) > 0.8
    monkeypatch.setattr("hdfa_plugins.core.subclusters._split", lambda pieces, _: pieces)
    assert accuracy() < with_splits - 0.03


def test_samples_keep_the_subclusters():
    (x, y), model = chessboard(1), HDFA().fit(*chessboard(0))
    assert KNeighborsClassifier().fit(*model.sample(400)).score(x, y) > 0.93


@pytest.mark.parametrize(
    ("loader", "changes"),
    [
        (load_wine, {}),
        (load_wine, {"flows": False}),
        (load_digits, {}),
        (load_digits, {"estimator": "local"}),
    ],
)
def test_samples_lie_where_the_users_features_do(loader, changes):
    x, y = loader(return_X_y=True)
    names, varies = np.array(list("jihgfedcba"))[y], x.std(0) > 0.1 * np.median(x.std(0))
    drawn, labels = HDFA(**changes).fit(x, names).sample(300)
    assert drawn.shape == (300 * len(set(y)), x.shape[1])
    for name in set(names):
        real, own = x[names == name][:, varies], drawn[labels == name][:, varies]
        assert np.median(np.abs(own.mean(0) - real.mean(0)) / x.std(0)[varies]) < 0.2
        assert 0.6 < np.median(own.std(0) / (real.std(0) + 1e-9)) < 1.8


def test_samples_undo_the_tukey_and_asinh_transforms():
    random, y = np.random.default_rng(0), np.arange(600) % 3
    x = np.c_[np.exp(2 * random.normal(size=(600, 6)) + y[:, None]), np.full(600, 7.0)]
    drawn, labels = HDFA().fit(x, y).sample(600)
    ratios = [np.median(drawn[labels == k, :6]) / np.median(x[y == k, :6]) for k in range(3)]
    assert np.abs(np.log(ratios)).max() < 0.4 and np.allclose(drawn[:, 6], 7)
    assert HDFA().fit(*load_digits(return_X_y=True)).sample(9)[0].min() >= 0


def test_a_classifier_learns_from_samples_of_one_shot_beside_large_classes():
    x, y = load_digits(return_X_y=True)
    rows = np.r_[np.flatnonzero(y[:900] < 7), 7, 8, 9]
    scores = [
        LogisticRegression(max_iter=300).fit(own / 16, labels).score(x[900:] / 16, y[900:])
        for own, labels in ((x[rows], y[rows]), HDFAClassifier().fit(x[rows], y[rows]).sample(100))
    ]
    assert scores[1] > scores[0] + 0.05


def test_sampling_is_seeded_and_checked():
    model, state = HDFA().fit(*chessboard(0, count=20)), torch.get_rng_state()
    assert np.array_equal(model.sample(3)[0], model.sample(3)[0])
    assert not np.array_equal(model.sample(3)[0], model.sample(3, seed=1)[0])
    assert torch.equal(torch.get_rng_state(), state)
    for draws, message in ((0, "from 1 up"), (2.5, "whole"), (10**13, "memory")):
        with pytest.raises(ValueError, match=message):
            model.sample(draws)


@pytest.mark.parametrize("draws", [None, True, 2.0])
def test_draws_must_be_a_whole_number(draws):
    with pytest.raises(ValueError, match="whole number from 1 up"):
        HDFA().fit([[0, 1], [1, 0]], [0, 1]).sample(draws)
