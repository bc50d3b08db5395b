"""What the first release stored opens whole, and gives the answers that it gave. These stay."""

import json

import numpy as np
import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins import HDFA, HDFALoss
from hdfa_plugins._support import storage
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.data import read_features
from hdfa_plugins.learn2learn import FewShotLearner, HDFAHead, ZeroShotLearner
from tests.avalanche.support import naive
from tests.cli.test_commands import hdfa
from tests.released import inputs as i

ANSWERS, QUERIES = np.load(i.V1 / "answers.npz"), i.queries()
NAMES_OF = {
    "classifier": i.NAMES,
    "classifier-paper": np.arange(8),
    "classifier-command": np.arange(8).astype(str),
}


def file(name):
    return i.V1 / f"{name}.safetensors"


def agrees(name, found):
    found = found.detach() if torch.is_tensor(found) else found
    np.testing.assert_allclose(np.asarray(found), ANSWERS[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", NAMES_OF)
def test_a_classifier_answers_as_it_did_and_learns_on(name, tmp_path):
    model, names = HDFA.load(file(name)), NAMES_OF[name]
    assert model.classes == names[:6].tolist()
    assert model.notes == ({} if name == "classifier-command" else {"mine": [1, "two"]})
    agrees(name, model.predict_proba(QUERIES))
    model.save(tmp_path / "again")
    model = HDFA.load(tmp_path / "again")
    agrees(name, model.predict_proba(QUERIES))
    (x, y), (fresh, truth) = i.classes(), i.classes(seed=3)
    model.add_classes(x[153:], names[y[153:]])
    assert (model.predict(fresh) == names[truth]).mean() > 0.75  # The paper's reads 5 samples.


def test_the_commands_add_to_a_classifier_that_they_saved(tmp_path, capsys):
    (x, y), out = i.classes(), tmp_path / "more.safetensors"
    np.savez(tmp_path / "new.npz", features=x[150:], labels=y[150:])
    assert (
        hdfa("fit", tmp_path / "new.npz", "--add-to", file("classifier-command"), "--out", out) == 0
    )
    assert HDFA.load(out).classes == list("01234567")


def test_the_few_shot_learner():
    learner = FewShotLearner.load(file("few-shot"), nn.Linear(i.DIM, 8))
    found = learner.predict(*i.support(), QUERIES)
    agrees("few-shot", found.logits)
    agrees("unknown", found.unknown_scores)
    assert found.rejected.tolist() == ANSWERS["rejected"].tolist()


def test_the_zero_shot_learner():
    learner, unseen = ZeroShotLearner.load(file("zero-shot")), i.attributes()[20:]
    named = dict(zip(range(20, 24), unseen, strict=True))
    found = learner.predict(i.classes(1, 3, 24)[0], named, generalised=True)
    assert found.tolist() == ANSWERS["zero-shot"].tolist()
    agrees("zero-shot-logits", learner._core(QUERIES, unseen))


@pytest.mark.parametrize("name", ["head", "head-trained"])
def test_the_state_dict_of_a_head(name):
    head = HDFAHead(*i.support())
    head.load_state_dict(load_file(file(name)))
    head.fit_(*i.support())
    agrees(name, head(QUERIES))


def test_the_state_dict_of_a_predictor():
    plugin, data = HDFAPlugin(), TensorDataset(*i.classes())
    stream = nc_benchmark(data, data, 1, False).train_stream
    naive(i.network(nn.Linear(8, 8)), plugin).train(stream)
    predictor = plugin.predictor()
    predictor.load_state_dict(load_file(file("predictor")))
    agrees("predictor", predictor(QUERIES))


def test_the_state_dict_of_the_loss():
    loss = HDFALoss(i.DIM, 8)
    loss.load_state_dict(load_file(file("loss")))
    agrees("loss", loss.eval().classifier(QUERIES))
    assert loss.train()(*i.classes()) < np.log(8)


def test_the_feature_file():
    found, (x, y) = read_features(i.V1 / "features.npz"), i.classes()
    assert torch.equal(found.features, x) and torch.equal(found.labels, y)
    assert found.class_names == tuple(i.NAMES)
    assert found.is_train.tolist() == [k % 3 > 0 for k in range(240)]
    assert [list(part) for part in found.split] == [[0, 1, 2, 3], [4, 5], [6, 7]]


def test_todays_results_hold_all_that_the_released_ones_did(tmp_path):
    options = ["--methods", "ncm", "--base", 6, "--steps", 1, "--json", tmp_path / "r.json"]
    assert hdfa("cil", i.V1 / "features.npz", *options) == 0
    old, new = (json.loads(p.read_text()) for p in (i.V1 / "results.json", tmp_path / "r.json"))
    assert old.keys() <= new.keys() and old["settings"].keys() <= new["settings"].keys()
    for key, value in old["results"][0].items():
        assert key == "seconds" or new["results"][0][key] == pytest.approx(value)


def damaged(name, path, change):
    with safe_open(file(name), "pt") as stored:
        header = stored.metadata()
    tensors = load_file(file(name))
    change(tensors, header)
    save_file(tensors, path, header)
    return path


def mean(tensors):
    return next(key for key in sorted(tensors) if key.endswith(("mean", "class_means")))


@pytest.mark.parametrize(("name", "kind"), [("classifier", HDFA), ("zero-shot", ZeroShotLearner)])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, h: h.update(version="99"), "version 99.*Upgrade"),
        (lambda t, h: h.update(version="0"), "damaged.*no version 0"),
        (lambda t, h: h.pop("version"), "damaged.*version"),
        (lambda t, h: t.pop(mean(t)), "damaged.*mean"),
        (lambda t, h: t[mean(t)].fill_(torch.nan), "damaged.*NaN"),
        (lambda t, h: h.update(metadata=h["metadata"][:-5]), "damaged"),
        (lambda t, h: h.update(metadata=h["metadata"].replace("rank", "rnak")), "damaged.*rnak"),
    ],
)
def test_a_newer_or_damaged_file_is_refused_with_the_reason(name, kind, change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        kind.load(damaged(name, tmp_path / "file", change))


def test_migrations_run_in_order_from_the_files_version(tmp_path):
    steps = [lambda tensors, metadata, k=k: metadata["ran"].append(k) for k in (1, 2, 3)]
    storage.Format("kind", tuple(steps[:1])).write(tmp_path / "file", {}, {"ran": []})
    with storage.Format("kind", tuple(steps)).read(tmp_path / "file") as (_, metadata):
        assert metadata["ran"] == [2, 3]
