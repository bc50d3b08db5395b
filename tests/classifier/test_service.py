"""Unknown inputs, edits, and the classifier as a module."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from hdfa_plugins import HDFA, Settings
from hdfa_plugins.classifier.hdfa import snapshot_of
from hdfa_plugins.core.estimators.pretrained import CLASS_STATE
from tests.classifier.test_any_data import TEST, TRAIN

X, Y = TRAIN
KNOWN = TEST[1] < 6


def fitted(rows=slice(None), **changes):
    return HDFA(**changes).fit(X[rows], Y[rows])


@pytest.mark.parametrize(
    "settings", [Settings(), Settings(estimator="local"), Settings(readout="distance")]
)
def test_unknown_classes_score_higher_until_they_are_added(settings):
    model = fitted(Y < 6, settings=settings)
    assert roc_auc_score(~KNOWN, model.unknown_score(TEST[0])) > 0.9
    assert model.is_unknown(TEST[0][~KNOWN]).mean() > 0.6
    model.add_classes(X[Y >= 6], Y[Y >= 6])
    assert model.is_unknown(TEST[0][~KNOWN]).mean() < 0.12


def test_the_default_rejects_inputs_of_another_size_and_the_local_estimator_cannot():
    """The local one bounds each feature's radius first, so it sees only their directions."""
    default, local = (fitted(estimator=name) for name in ("shipped", "local"))
    x = TEST[0][KNOWN]
    far = X.mean(0) + 1e4 * (x - X.mean(0))
    assert default.is_unknown(far).all() and default.is_unknown(x).mean() < 0.15
    assert local.is_unknown(far).mean() < 0.5


@pytest.mark.parametrize("shots", [5, 100])
def test_the_false_rejections_are_about_those_asked_for(shots):
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 1, 32)) + random.standard_t(8, size=(60, 200, 32))
    model = HDFA().fit(x[:, :shots].reshape(-1, 32), np.repeat(range(60), shots))
    fresh = x[:, 100:].reshape(-1, 32)
    assert 0.03 < model.is_unknown(fresh, 0.05).mean() < 0.08
    assert 0.15 < model.is_unknown(fresh, false_rejection=0.2).mean() < 0.33
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.is_unknown(fresh, 5)


def test_calibration_samples_correct_a_threshold_that_the_ode_gets_wrong():
    def rejected(probes):
        model = fitted(probes=probes)
        snapshot_of(model).model.estimator.odes.classes.start.data[
            :, CLASS_STATE.index("location")
        ] -= 3
        snapshot_of(model).model.refit()
        return model.is_unknown(TEST[0]).mean()

    assert rejected(600) < 0.1 < rejected(0)


@pytest.mark.parametrize(("rank", "largest"), [(64, 0.005), (8, 0.25)])
def test_removing_a_class_gives_the_model_that_never_saw_it(rank, largest, tmp_path):
    fitted(rank=rank).remove_classes([3, 0]).save(tmp_path / "m")
    model, never = HDFA.load(tmp_path / "m"), fitted(~np.isin(Y, [0, 3]), rank=rank)
    assert (model.classes, model.counts) == (never.classes, never.counts)
    queries = TEST[0][~np.isin(TEST[1], [0, 3])]
    gaps = np.abs(model.predict_proba(queries) - never.predict_proba(queries)).max(1)
    assert gaps.max() < largest and gaps.mean() < largest / 25
    assert (model.add_classes(X[Y == 3], Y[Y == 3]).predict(X[Y == 3]) == 3).mean() > 0.95


def test_a_mislabelled_class_is_replaced_in_its_place():
    wrong = np.where(Y == 9, 2, Y)
    model = HDFA(rank=64).fit(X[Y != 2], wrong[Y != 2])
    model.add_classes(X[Y == 2], Y[Y == 2], replace=True)
    clean = fitted(Y != 9, rank=64)
    assert (model.classes, model.counts) == (clean.classes, clean.counts)
    np.testing.assert_allclose(model.predict_proba(X[:99]), clean.predict_proba(X[:99]), atol=0.01)
    np.testing.assert_allclose(
        model.module()(torch.tensor(X[:99])).exp(), model.predict_proba(X[:99]), atol=1e-5
    )


def test_more_samples_join_their_class():
    model = fitted(slice(20)).add_classes(X[20:], Y[20:])
    assert model.counts == np.bincount(Y)[model.classes].tolist()
    assert (model.predict(TEST[0]) == TEST[1]).mean() > 0.95


def test_renaming_may_swap():
    model = fitted(Y < 3)
    before = model.predict(X)
    np.testing.assert_array_equal(
        model.rename_classes({0: 1, 1: 0}).predict(X), np.array([1, 0, 2])[before]
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.remove_classes([1, 7]), "no class 7"),
        (lambda m: m.remove_classes([0, 1, 2]), "every class"),
        (lambda m: m.rename_classes({0: 5, 9: 6}), "no class 9"),
        (lambda m: m.rename_classes({0: 1}), "1 is in use"),
        (lambda m: m.rename_classes({0: 5, 1: 5}), "5 is in use"),
        (lambda m: m.rename_classes({0: "zero"}), "integers throughout"),
        (lambda m: m.add_classes(X[:2] * np.nan, [0, 0], replace=True), "NaN"),
    ],
)
def test_a_refused_edit_changes_nothing(edit, message):
    model = fitted(Y < 3)
    before = model.counts, model.predict_proba(X).tolist()
    with pytest.raises(ValueError, match=message):
        edit(model)
    assert (model.classes, model.counts, model.predict_proba(X).tolist()) == ([0, 1, 2], *before)


@pytest.mark.parametrize("estimator", ["shipped", "local"])
def test_the_module_exports_with_a_dynamic_batch(estimator):
    model, x = fitted(estimator=estimator), torch.tensor(TEST[0]).float()
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model.module(), (x[:3],), dynamic_shapes=shapes).module()
    for part in (x[:1], x):
        np.testing.assert_allclose(exported(part).softmax(1), model.predict_proba(part), atol=1e-3)
