"""Threads, processes, gradient modes and default dtypes do not change what is learned."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits, load_wine

from hdfa_plugins import HDFA
from hdfa_plugins._support import distributed
from hdfa_plugins.cli.classifiers import fit
from hdfa_plugins.core.model import Model
from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks, HDFAHead
from hdfa_plugins.sklearn import HDFAClassifier
from tests.cli.test_commands import hdfa
from tests.learn2learn.support import three

X, Y = load_digits(return_X_y=True)


def test_a_readers_refit_does_not_undo_an_edit(monkeypatch):
    model = HDFA().fit(X[Y < 3], Y[Y < 3]).add_classes(X[Y == 3], Y[Y == 3])
    refit, begun, edited = Model.refit, threading.Event(), threading.Event()

    def slowly(self):
        begun.set()
        assert edited.wait(60)
        refit(self)

    monkeypatch.setattr(Model, "refit", slowly)
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(model.predict_proba, X[:5])
        assert begun.wait(60)
        model.add_classes(X[Y == 4], Y[Y == 4])
        edited.set()
        assert answers.result().shape == (5, 4)
    assert (model.predict(X[Y < 5]) == Y[Y < 5]).mean() > 0.95


def test_every_writer_counts():
    model = HDFA()
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda k: model.add_classes(X[k == Y], Y[k == Y]), range(10)))
    for own in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert sorted(own.remove_classes([]).classes) == list(range(10))


def test_commands_that_add_to_one_file_all_count(tmp_path):
    HDFA().fit(X[Y < 6], Y[Y < 6]).save(saved := tmp_path / "c.safetensors")
    for k in range(6, 10):
        np.savez(tmp_path / f"{k}.npz", features=X[k == Y], labels=Y[k == Y])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: fit(f"{tmp_path}/{k}.npz", saved, saved), range(6, 10)))
    assert sorted(HDFA.load(saved).classes) == list(range(10))


def test_a_second_fit_keeps_the_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rows in (("a", Y < 4), ("b", Y > 7)):
        np.savez(name, features=X[rows], labels=Y[rows])
    default = "classifier.safetensors"
    assert hdfa("fit", "a.npz") == 0
    assert "--add-to" in hdfa("fit", "b.npz")
    assert hdfa("fit", "b.npz", "--add-to", default) == 0
    assert HDFA.load(default).classes == [0, 1, 2, 3, 8, 9]
    assert hdfa("fit", "b.npz", "--out", default) == 0
    assert HDFA.load(default).classes == [8, 9]


def test_the_classifier_ignores_other_ranks(tmp_path, monkeypatch):
    """A collective call would fail here, since no group really exists."""
    group = torch.distributed
    for name, value in (("is_initialized", True), ("get_world_size", 2), ("get_rank", 1)):
        monkeypatch.setattr(group, name, lambda *_, value=value: value)
    assert distributed.rank() == 1
    HDFA(meta_steps=1).fit(X[:300], Y[:300]).add_classes(X[300:], Y[300:]).save(tmp_path / "c")
    assert sum(HDFA.load(tmp_path / "c").counts) == len(X)


@pytest.mark.parametrize("count", [2, 5, 200])
def test_without_probes_no_sample_is_stored(count, tmp_path):
    x = np.random.RandomState(0).randn(2 * count, 20) + 3
    model = HDFA(probes=0).fit(x, np.arange(2 * count) % 2)
    model.save(tmp_path / "c")
    for state in (load_file(tmp_path / "c"), model.module().state_dict()):
        held = torch.cat([t.reshape(-1, 20) for t in state.values() if t.shape[-1:] == (20,)])
        assert torch.cdist(torch.tensor(x), held.double()).min() > 0.5


def test_fitting_in_inference_mode_leaves_what_can_train_later():
    x, y = torch.tensor(X[:200]).float(), torch.tensor(Y[:200])
    train, validation, test = three(FewShotTasks, 3)
    with torch.inference_mode():
        head, model = HDFAHead(x[:30] + 0, y[:30]), HDFA().fit(x + 0, y)
        logits, learner = head(x), FewShotLearner().fit(train, validation)
        assert learner.evaluate(test).accuracy > 60
    head.fit_(x.requires_grad_()[:30], y[:30])
    torch.testing.assert_close(head(x), logits)
    head(x)[:, 0].sum().backward()
    assert x.grad.any() and (model.add_classes(X, Y).predict(X) == Y).mean() > 0.95


def test_float64_as_the_default_dtype():
    train, validation, test = three(FewShotTasks, 3)
    torch.set_default_dtype(torch.float64)
    try:
        assert FewShotLearner().fit(train, validation).evaluate(test).accuracy > 60
        assert (HDFA().fit(X, Y).predict(X) == Y).mean() > 0.95
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_adapter_and_its_model_are_one_state():
    x, y = load_wine(return_X_y=True, as_frame=True)
    adapter = HDFAClassifier().fit(x, y)
    assert (adapter.model_.predict(x[x.columns[::-1]]) == y).mean() > 0.95
    adapter.model_.remove_classes([0]).rename_classes({1: "z", 2: "a"})
    assert adapter.classes_.tolist() == ["a", "z"]
    assert (adapter.predict(x[y == 1]) == "z").mean() > 0.95
    assert adapter.predict_proba(x[y == 1])[:, 1].mean() > 0.9
