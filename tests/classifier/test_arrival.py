"""Data as it arrives: outliers, copies, weights, odd columns, rare classes and unknown inputs."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import sparse
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression

from hdfa_plugins import HDFA
from hdfa_plugins._support.structures import leaves
from hdfa_plugins.classifier.hdfa import snapshot_of
from hdfa_plugins.service.scores import calibration_error
from hdfa_plugins.sklearn import HDFAClassifier


def halves(loader):
    x, y = loader(return_X_y=True)
    return x[::2].copy(), y[::2], x[1::2], y[1::2]


def first(y, count):
    return np.concatenate([np.flatnonzero(y == k)[:count] for k in np.unique(y)])


def clouds(classes, count, dim, apart=1.0, seed=0):
    means = apart * np.random.default_rng(99).normal(size=(classes, dim))
    y = np.arange(classes * count) % classes
    return means[y] + np.random.default_rng(seed).normal(size=(len(y), dim)), y


def accuracy(model, x, y):
    return (model.predict(x) == y).mean()


@pytest.mark.parametrize("changes", [{}, {"estimator": "local"}], ids=str)
@pytest.mark.parametrize("loader", [load_wine, load_digits])
@pytest.mark.parametrize(("columns", "value"), [(6, 9.97e36), (slice(None), -999)])
def test_an_outlier_is_named_and_left_out(loader, columns, value, changes):
    x, y, test, _ = halves(loader)
    clean = HDFA(**changes).fit(np.delete(x, 5, 0), np.delete(y, 5))
    x[5, columns] = value
    with pytest.warns(UserWarning, match="Left out.*row 5 "):
        model = HDFA(**changes).fit(x, y)
    assert model.counts == clean.counts
    assert (model.predict(test) == clean.predict(test)).mean() > 0.98


def test_an_outlier_that_comes_alone_or_as_its_own_class():
    x, y, test, _ = halves(load_wine)
    model = HDFA().fit(x, y)
    before = model.predict_proba(test)
    with pytest.warns(UserWarning, match="Left out.*row 0 "):
        model.add_classes(np.full((1, 13), -999.0), [1])
    np.testing.assert_allclose(model.predict_proba(test), before, atol=1e-4)
    with pytest.raises(ValueError, match="row 0 is extreme"):
        HDFA().fit(*clouds(3, 30, 13)).add_classes(np.full((1, 13), 1e30), [7])
    with pytest.warns(UserWarning, match="Learned.*row 0 "):
        model.add_classes(np.full((1, 13), -999.0), [7])


def test_rare_flags_far_classes_and_second_subclusters_are_no_outlier():
    x, y = clouds(3, 60, 5)
    x[y == 1] += 1e3
    x[np.flatnonzero(y == 2)[:20], 0] += 1e3
    x = np.c_[x * 1e-4, np.arange(180) == 7]
    with warnings.catch_warnings(action="error"):
        assert HDFA().fit(x, y).counts == [60] * 3


def test_a_silent_unit_that_fires_is_no_outlier():
    """As after an EfficientNet's last activation, where most units stay near zero."""
    x, y = clouds(10, 5, 400)
    x[:, 40:] *= 0.02
    x[7, 99] = 3
    with warnings.catch_warnings(action="error"):
        assert HDFA().fit(x, y).counts == [5] * 10


def test_columns_in_a_large_unit_hide_no_fill_value_in_a_wide_table():
    x, y = clouds(3, 30, 60)
    x[:, :20] *= 1e5
    x[7, 50] = -999
    with pytest.warns(UserWarning, match="Left out.*row 7 "):
        HDFA().fit(x, y)


@pytest.mark.parametrize("dim", [8, 64])
def test_nothing_lingers_of_a_class_in_the_wrong_unit(dim):
    (x, y), (test, _) = clouds(4, 40, dim, 0.5), clouds(4, 40, dim, 0.5, seed=1)
    model, own = HDFA().fit(x, y), y == 1
    clean = model.predict_proba(test)
    model.add_classes(x[own] * 1e6, y[own] + 8).remove_classes([9])
    np.testing.assert_allclose(model.predict_proba(test), clean, atol=5e-3)
    model.add_classes(x[own] * 1e6, y[own]).add_classes(x[own], y[own], replace=True)
    np.testing.assert_allclose(model.predict_proba(test), clean, atol=5e-3)
    model.fit(np.where(own[:, None], np.abs(x) * 1e8, x), y).add_classes(
        x[own], y[own], replace=True
    )
    assert (model.predict(test) == clean.argmax(1)).mean() > 0.95


@pytest.mark.parametrize("place", ["first", "last", "later"])
def test_a_large_class_in_the_wrong_unit_does_not_shape_the_others(place):
    """Such a class has more samples than the rank, so some of its scatter would be pooled."""
    (x, y), (test, _) = clouds(6, 60, 64, 0.3), clouds(6, 60, 64, 0.3, seed=1)
    own, clean = y == (0 if place == "first" else 5), HDFA(rank=8).fit(x, y)
    wrong = np.where(own[:, None], x * np.geomspace(1, 1e4, 64), x)
    early = ~own | (place != "later")
    model = HDFA(rank=8).fit(wrong[early], y[early])
    if place == "later":
        model.add_classes(wrong[own], y[own])
    model.add_classes(x[own], y[own], replace=True)
    assert (model.predict(test) == clean.predict(test)).mean() > 0.95


@pytest.mark.parametrize("shots", [1, 5])
def test_a_retried_job_changes_nothing(shots, tmp_path):
    x, y, test, _ = halves(load_digits)
    x, y = x[first(y, shots)], y[first(y, shots)]
    (once := HDFA().fit(x, y)).save(tmp_path / "once")
    together, again = HDFA().fit(x.repeat(2, 0), y.repeat(2)), HDFA().fit(x, y).add_classes(x, y)
    for model in (together, again, HDFA.load(tmp_path / "once").add_classes(x, y)):
        np.testing.assert_allclose(model.predict_proba(test), once.predict_proba(test), atol=0.01)
        assert (model.is_unknown(test) != once.is_unknown(test)).mean() < 0.01


def test_oversampling_a_class_keeps_its_recall():
    x, y, test, truth = halves(load_digits)
    rare, others = np.flatnonzero(y == 8)[:5], np.flatnonzero(y != 8)
    recalls = [
        accuracy(HDFA().fit(x[rows], y[rows]), test[truth == 8], 8)
        for rows in (np.r_[others, rare], np.r_[others, np.random.default_rng(0).choice(rare, 90)])
    ]
    assert recalls[1] > recalls[0] - 0.07


def test_weights_move_a_class_and_zero_leaves_a_sample_out():
    (x, y), (test, _) = clouds(3, 30, 4), clouds(3, 30, 4, seed=1)
    wrong = np.r_[x, x[y == 0][:25] + 0.01], np.r_[y, [1] * 25]
    clean = HDFA().fit(x, y).predict_proba(test)
    gaps = [
        np.abs(
            HDFA().fit(*wrong, np.r_[[1] * 90, [weight] * 25]).predict_proba(test) - clean
        ).mean()
        for weight in (0, 0.01, 1)
    ]
    assert gaps[0] == 0 < gaps[1] < gaps[2] / 2


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, 1], "shape"), ([1, -1, 1], "row 1"), ([1, 1, np.nan], "row 2"), (0, "zero")],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        HDFA().fit([[0], [1], [2]], [0, 1, 1], sample_weight=weights)


def word_counts(count, seed):
    random, y = np.random.default_rng(seed), np.arange(5 * count) % 5
    words = np.c_[
        random.integers(0, 20, (len(y), 3)) + 20 * y[:, None],
        random.integers(100, 400, (len(y), 4)),
    ]
    return sparse.csr_matrix(
        (np.ones(words.size), words.ravel(), np.arange(len(y) + 1) * 7), (len(y), 400)
    ), y


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_sparse_word_counts_answer_as_dense_ones(kind):
    (x, y), (test, truth) = word_counts(20, 0), word_counts(100, 1)
    model = HDFA().fit(kind(x), y)
    dense = HDFA().fit(x.toarray(), y).predict_proba(test.toarray())
    np.testing.assert_array_equal(model.predict_proba(kind(test)), dense)
    assert accuracy(model, test, truth) > 0.9


def test_word_counts_are_rejected_at_about_the_rate():
    models, (test, _) = (
        (HDFA().fit(*word_counts(20, seed)) for seed in range(6)),
        word_counts(100, 9),
    )
    assert 0.12 < np.mean([model.is_unknown(test, 0.2) for model in models]) < 0.28


@pytest.mark.parametrize("dim", [20, 80])
def test_the_asinh_transform_shortens_heavy_tails(dim, monkeypatch):
    x, y = clouds(5, 200, dim, (20 / dim) ** 0.5)
    train, test = (np.exp(2 * x[:500]), y[:500]), (np.exp(2 * x[500:]), y[500:])
    best = LogisticRegression().fit(x[:500], y[:500]).score(x[500:], y[500:])
    transformed = accuracy(HDFA().fit(*train), *test)
    assert transformed > best - 0.03
    monkeypatch.setattr("hdfa_plugins.core.preprocessing.choose_asinh", lambda x, _: x[:0])
    with warnings.catch_warnings(action="ignore"):
        assert accuracy(HDFA().fit(*train), *test) < transformed - 0.02


def test_gaussians_and_wide_activations_get_no_asinh_transform():
    x, y = clouds(4, 100, 60)
    for features in (x, x[:, :5] + 100 * (y[:, None] - 1), x > 1, x.clip(0)):
        assert not len(snapshot_of(HDFA().fit(features, y)).model.classifier.transform.asinh)


def test_signed_heavy_tails_get_the_asinh_transform():
    x, y = clouds(4, 100, 6)
    x[:, 2] += np.random.default_rng(0).standard_cauchy(400)
    with warnings.catch_warnings(action="error"):
        scales = snapshot_of(HDFA().fit(x, y)).model.classifier.transform.asinh[1]
    assert scales.nonzero().tolist() == [[2]]


def amounts(seed):
    """Heavy-tailed columns, on a scale that differs from class to class, beside signed ones."""
    x, y = clouds(6, 250, 8, 0.8, seed)
    return np.c_[np.exp(2 * x[:, :5]), x[:, 5:]], y


@pytest.mark.parametrize("order", ["by class", "two rows first", "shuffled calls"])
def test_a_table_is_learned_alike_in_any_order(order):
    (x, y), test, model = amounts(0), amounts(1), HDFA()
    rows = np.arange(len(y))
    calls = {
        "by class": [rows[y == k] for k in range(6)],
        "two rows first": [rows[:2], rows[2:]],
        "shuffled calls": np.array_split(np.random.default_rng(0).permutation(rows), 30),
    }
    with warnings.catch_warnings(action="error"):
        for call in calls[order]:
            model.add_classes(x[call], y[call])
    assert model.counts == [250] * 6
    assert accuracy(model, *test) > accuracy(HDFA().fit(x, y), *test) - 0.02


def test_a_tables_first_few_rows_do_not_choose_its_transform():
    def after_few_rows(**changes):
        return accuracy(
            HDFA(**changes).fit(first, [0, 1]).add_classes(x, y), *clouds(6, 200, 8, 1, 1)
        )

    (x, y), first = clouds(6, 40, 8), np.full((2, 8), [[1e-3], [2e-3]])
    assert after_few_rows() > after_few_rows(probes=0) + 0.05


def test_columns_of_large_units_do_not_take_all_of_a_classs_directions(monkeypatch):
    def table(seed):
        """Only the quiet columns tell the two classes apart, and only by their covariance."""
        x, y = clouds(2, 400, 40, 0, seed)
        x[:, 20:] += (
            3 * np.random.default_rng(seed + 5).normal(size=(800, 1)) * np.eye(2).repeat(10, 1)[y]
        )
        return x * np.repeat([1e4, 1], [4, 36]), y

    monkeypatch.setattr("hdfa_plugins.core.subclusters.MOST_SUBCLUSTERS", 1)
    capped = accuracy(HDFA(rank=3).fit(*table(0)), *table(1))
    monkeypatch.setattr("hdfa_plugins.core.batched._LOUDEST_COLUMN", 1e9)
    assert capped > accuracy(HDFA(rank=3).fit(*table(0)), *table(1)) + 0.08


@pytest.mark.parametrize("jitter", [0, 0.1])
def test_the_one_deciding_column_is_used(jitter):
    x, y = clouds(2, 330, 31, apart=0)
    x[:, -1] = y + jitter * x[:, -1]
    assert accuracy(HDFA().fit(x[:60], y[:60]), x[60:], y[60:]) > 0.95


def test_one_negative_value_does_not_make_the_order_matter():
    x, y, test, _ = halves(load_digits)
    x, y = x[first(y, 5)], y[first(y, 5)]
    x[-1, 0] = -0.001
    a, b = (HDFA().fit(x[k], y[k]).add_classes(x[~k], y[~k]).predict(test) for k in (y < 5, y >= 5))
    assert (a != b).mean() < 0.005


def rare_positives(seed):
    random = np.random.default_rng(seed)
    y = (random.random(4000) < 0.02).astype(int)
    return random.normal(size=(4000, 8)) + 2 * np.outer(y, np.eye(8)[0]), y


def test_priors_set_the_mean_probability_and_outlast_a_file(tmp_path):
    (x, y), (test, _) = rare_positives(0), rare_positives(1)
    assert HDFA().fit(x, y).predict_proba(test)[:, 1].mean() > 0.15
    HDFA(priors={1: 2, 0: 98}).fit(x, y).rename_classes({1: 5}).save(tmp_path / "model")
    (loaded := HDFA.load(tmp_path / "model")).add_classes(x[:9], 5 * y[:9])
    (later := HDFA().fit(x, y)).priors = "observed"
    listed = HDFAClassifier(priors=[0.98, 0.02]).fit(x, y)
    for model in (HDFA(priors="observed").fit(x, y), loaded, later, listed):
        assert 0.01 < model.predict_proba(test)[:, 1].mean() < 0.035
    exported = later.module()(torch.tensor(test)).softmax(1)
    np.testing.assert_allclose(exported, later.predict_proba(test), atol=1e-5)


def test_bad_priors_are_refused_and_change_nothing():
    for priors in ("uniform", [0.5, 0.5], {0: 0.0}, {0: np.nan}):
        with pytest.raises(ValueError, match="prior"):
            HDFA(priors=priors)
    model = HDFA(priors={0: 1, 1: 1}).fit([[0], [1]], [0, 1])
    with pytest.raises(ValueError, match="lack the class 2"):
        model.add_classes([[2]], [2])
    with pytest.raises(ValueError, match="lack the class 1"):
        model.priors = {0: 1}
    assert (model.classes, model.priors) == ([0, 1], {0: 1, 1: 1})


def test_calibrate_follows_inputs_that_spread_more_and_learns_nothing(tmp_path):
    def noisier(seed):
        x, y = clouds(6, 150, 16, 0.7, seed)
        return x + 1.5 * np.random.default_rng(seed + 9).normal(size=x.shape), y

    def faults(model):
        probabilities = model.predict_proba(test)
        return calibration_error(
            probabilities.max(1), probabilities.argmax(1) == truth
        ), model.is_unknown(test).mean()

    model, (test, truth) = HDFA().fit(*clouds(6, 60, 16, 0.7)), noisier(1)
    before, labels = faults(model), model.predict(test)
    model.calibrate(*noisier(2)).save(tmp_path / "model")
    assert before[0] > 8 and before[1] > 0.3
    for own in (model, HDFA.load(tmp_path / "model").remove_classes([])):
        assert faults(own)[0] < 6 and 0.03 < faults(own)[1] < 0.08
        assert own.counts == [60] * 6 and (own.predict(test) == labels).all()
    with pytest.raises(ValueError, match="no class 9"):
        model.calibrate(test, truth + 9)


def test_an_embedding_of_zeros_is_unknown():
    x, y = clouds(10, 20, 128, 0.5)
    model = HDFA().fit(x / np.linalg.norm(x, axis=1, keepdims=True), y)
    assert model.is_unknown(np.zeros((1, 128)), 0.01).all()


def test_no_file_copy_or_module_holds_a_sample(tmp_path):
    x, y, *_ = halves(load_wine)
    model = HDFA().fit(x, y)
    fitted = snapshot_of(model).model
    rows = fitted.embed(torch.tensor(x))
    forms = torch.cat([torch.tensor(x).float(), rows, rows - fitted.statistics.mean[y]])

    def holds_a_sample(tensors):
        wide = [t for t in tensors if t.ndim and t.shape[-1] in (13, 14) and t.numel()]
        held = torch.cat([t.reshape(-1, t.shape[-1])[:, -13:].float() for t in wide])
        return bool(torch.isclose(held[:, None], forms, rtol=0.01, atol=1e-7).all(-1).any())

    assert holds_a_sample(fitted.state_dict().values())  # until the threshold is first needed
    assert not holds_a_sample(model.module().state_dict().values())
    model.save(tmp_path / "model")
    assert not holds_a_sample(load_file(tmp_path / "model").values())
    for own in (model, pickle.loads(pickle.dumps(HDFA().fit(x, y))), copy.copy(HDFA().fit(x, y))):
        assert not holds_a_sample(leaves(snapshot_of(own).learned.state_dict()).values())


def test_the_threshold_follows_a_reload_and_an_edit_without_samples(tmp_path):
    def rejected(model):
        return model.is_unknown(test[np.isin(truth, model.classes)], 0.1).mean()

    # Samples of very unequal lengths, whose tail the ODEs cannot foresee from the summaries.
    (x, y), (test, truth) = (clouds(12, n, 60, 0, seed) for seed, n in enumerate((20, 100)))
    x, test = (
        own * np.exp(0.7 * own[:, :1]).clip(0, 4) + 9 * np.eye(60)[labels + 1]
        for own, labels in ((x, y), (test, truth))
    )
    (model := HDFA().fit(x[y < 8], y[y < 8])).save(tmp_path / "model")
    loaded = HDFA.load(tmp_path / "model")
    assert rejected(loaded) == rejected(model)
    assert 0.06 < rejected(loaded.add_classes(x[y >= 8], y[y >= 8]).remove_classes([0, 1])) < 0.15
    unchecked = HDFA(probes=0).fit(x[y >= 2], y[y >= 2])
    assert abs(snapshot_of(loaded).threshold(0.01) - snapshot_of(unchecked).threshold(0.01)) > 0.2
