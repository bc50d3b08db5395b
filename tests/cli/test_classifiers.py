"""Fitting, predicting, judging, editing and exporting, on files as users have them."""

import csv
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_wine
from sklearn.metrics import balanced_accuracy_score, precision_score, recall_score

from hdfa_plugins import HDFA
from tests.classifier.test_any_data import TEST, TRAIN
from tests.cli.test_commands import hdfa

NAMES = np.array(["<b>zero", "=one", "猫", "a=b", *"456789"])
WINE = load_wine(as_frame=True).frame


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = TRAIN
    HDFA().fit(x[y < 8][:80], NAMES[y[y < 8][:80]]).save("k.safetensors")
    np.savez("test.npz", features=TEST[0], labels=NAMES[TEST[1]])


def printed(capsys, *arguments):
    capsys.readouterr()
    assert hdfa(*arguments) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_predict_gives_the_best_classes_and_marks_unknowns(capsys):
    rows = printed(
        capsys, "predict", "k.safetensors", "test.npz", "--top-k", 3, "--false-rejection", 0.1
    )
    model = HDFA.load("k.safetensors")
    best = np.sort(model.predict_proba(TEST[0]))[:, ::-1][:, :3]
    found = [[float(row[f"probability{k}"]) for k in ("", "_2", "_3")] for row in rows]
    np.testing.assert_allclose(found, best, atol=1e-4)
    assert [row["class"].lstrip("'") for row in rows] == model.predict(TEST[0]).tolist()
    assert [row["unknown"] == "True" for row in rows] == model.is_unknown(TEST[0], 0.1).tolist()


def test_evaluate_agrees_with_scikit_learn(tmp_path):
    assert (
        hdfa("evaluate", "k.safetensors", "test.npz", "--json", "s.json", "--report", "r.html") == 0
    )
    scores, model = json.loads((tmp_path / "s.json").read_text()), HDFA.load("k.safetensors")
    truth, predicted = NAMES[TEST[1][TEST[1] < 8]], model.predict(TEST[0][TEST[1] < 8])
    assert scores["accuracy"] == pytest.approx(100 * (truth == predicted).mean())
    assert scores["balanced_accuracy"] == pytest.approx(
        100 * balanced_accuracy_score(truth, predicted)
    )
    for key, score in (("precision", precision_score), ("recall", recall_score)):
        expected = 100 * score(truth, predicted, labels=model.classes, average=None)
        assert [own[key] for own in scores["per_class"]] == pytest.approx(expected)
    pair = scores["confused_pairs"][0]
    assert pair["count"] == ((truth == pair["class"]) & (predicted == pair["predicted"])).sum() > 0
    assert scores["unknown"]["classes"] == ["8", "9"] and scores["unknown"]["auroc"] > 70
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;zero" in page and "<b>zero" not in page and "http" not in page


def test_classes_lists_and_edits(capsys, tmp_path):
    before = (tmp_path / "k.safetensors").read_bytes()
    assert "no class 'x'" in hdfa("classes", "k.safetensors", "--remove", "4", "--rename", "x=y")
    assert "in use" in hdfa("classes", "k.safetensors", "--rename", "4=5")
    assert (tmp_path / "k.safetensors").read_bytes() == before
    assert hdfa("classes", "k.safetensors", "--remove", "4", "--rename", "a=b=c") == 0
    counts = {
        row["class"]: int(row["samples"]) for row in printed(capsys, "classes", "k.safetensors")
    }
    assert counts.keys() == {"<b>zero", "'=one", "猫", "c", "5", "6", "7"}
    np.savez("more.npz", features=TEST[0][:3], labels=["c"] * 3)
    for flags, expected in (([], counts["c"] + 3), (["--replace"], 3)):
        assert (
            hdfa("fit", "more.npz", "--add-to", "k.safetensors", "--out", "k.safetensors", *flags)
            == 0
        )
        model = HDFA.load("k.safetensors")
        assert model.counts[model.classes.index("c")] == expected


@pytest.mark.parametrize(
    "save",
    [
        lambda path: WINE.to_csv(path, index=False),
        lambda path: WINE.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig"),
        lambda path: WINE.rename(columns={"target": " Label"}).to_csv(
            path, sep="\t", lineterminator="\n\n"
        ),
    ],
)
def test_a_table_fits_as_it_does_in_python(save, capsys):
    save("wine.CSV")
    assert hdfa("fit", "wine.CSV") == 0
    model, x = HDFA.load("classifier.safetensors"), WINE.drop(columns="target")
    assert model.classes == [0, 1, 2]
    np.testing.assert_allclose(
        model.predict_proba(x), HDFA().fit(x, WINE.target).predict_proba(x), atol=1e-4
    )
    x[x.columns[::-1]].to_csv("turned.csv", index=False)
    x.to_csv("bare.csv", index=False, header=False)
    np.save("x.npy", x)
    np.savez("x.npz", features=x)
    for name in ("wine.CSV", "turned.csv", "bare.csv", "x.npy", "x.npz"):
        rows = printed(capsys, "predict", "classifier.safetensors", name)
        assert [int(row["class"]) for row in rows] == model.predict(x).tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,x\n3,4,\n", "missing in line 3"),
        ("a,b,label\n1,2,x\n3,,y\n", "'b' holds '' in line 3"),
        ("a,b,c\n1,u,x\n3,v,y\n", "--label-column"),
        ("a,b\n1,2\n3,4\n", "no labels"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    assert message in hdfa("fit", "t.csv")


def test_integer_labels_stay_integers():
    HDFA().fit(np.eye(4)[:2], [0, 1]).save("m")
    np.savez("new.npz", features=np.eye(4)[2:], labels=np.array([2**63, 2**63 + 1], np.uint64))
    np.save("x.npy", -np.eye(4)[:1])
    np.save("y.npy", [7])
    assert hdfa("fit", "new.npz", "--add-to", "m", "--out", "m") == 0
    assert hdfa("fit", "x.npy", "--labels", "y.npy", "--add-to", "m", "--out", "m") == 0
    assert hdfa("classes", "m", "--remove", "0", "--rename", "1=5") == 0
    assert HDFA.load("m").classes == [5, 2**63, 2**63 + 1, 7]


@pytest.mark.parametrize(
    "command",
    [
        "predict k.safetensors test.npz --out k.safetensors",
        "predict k.safetensors test.npz --out link",
        "fit test.npz --out ./test.npz",
        "evaluate k.safetensors test.npz --json test.npz",
        "export k.safetensors --out k.safetensors",
        "cil test.npz --json link",
        "fewshot test.npz --report test.npz",
        "features images --out images/a/1.png",
    ],
)
def test_no_command_replaces_its_input(command, tmp_path):
    (tmp_path / "link").symlink_to("test.npz")
    (tmp_path / "images" / "a").mkdir(parents=True)
    Image.new("L", (4, 4)).save("images/a/1.png")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert "is an input" in hdfa(*command.split())
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    "notes", [{"backbone": "mine"}, {"backbone": 3}, {"backbone": "x", "size": "big"}]
)
def test_notes_of_the_users_own_give_no_traceback(notes):
    model = HDFA.load("k.safetensors")
    model.notes = notes
    model.save("k.safetensors")
    Image.new("L", (4, 4)).save("1.png")
    assert hdfa("predict", "k.safetensors", "test.npz") == 0
    assert hdfa("predict", "k.safetensors", "1.png").startswith("Error: ")


def test_a_name_prints_on_a_console_without_its_letters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    assert hdfa("predict", "k.safetensors", "test.npz") == 0
    sys.stdout.flush()
    assert b"\\u732b" in sys.stdout.buffer.getvalue()


def test_help_imports_nothing_heavy():
    code = "import sys, hdfa_plugins.cli; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


RUNTIME = """
import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession("classifier.onnx")
inputs = {session.get_inputs()[0].name: numpy.load("in.npy")}
found = session.run(["logits", "unknown_score"], inputs)
notes = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
assert not {"torch", "hdfa_plugins"} & set(sys.modules)
print(json.dumps([*(part.tolist() for part in found), notes]))
"""


def agrees_with_onnxruntime(model, inputs, features):
    np.save("in.npy", np.asarray(inputs, np.float32))
    logits, unknown, notes = json.loads(subprocess.check_output([sys.executable, "-c", RUNTIME]))
    features = torch.as_tensor(features).float()
    np.testing.assert_allclose(logits, model.module()(features), atol=1e-3)
    np.testing.assert_allclose(unknown, model.unknown_score(features), atol=1e-3)
    assert notes["classes"] == model.classes
    assert (np.array(unknown) > notes["unknown_thresholds"]["0.05"]).tolist() == model.is_unknown(
        features
    ).tolist()


def test_export_of_a_classifier_of_features(tmp_path):
    assert hdfa("export", "k.safetensors") == 0
    agrees_with_onnxruntime(HDFA.load("k.safetensors"), TEST[0][:50], TEST[0][:50])
    assert os.fsencode(sys.prefix) not in (tmp_path / "classifier.onnx").read_bytes()


def test_images_get_thumbnails_and_export_with_their_backbone(tmp_path):
    network = timm.create_model("test_resnet", num_classes=0).eval()
    timm.models.save_for_hf(network, tmp_path / "net", safe_serialization=True)
    for k, (pixels, label) in enumerate(zip(TRAIN[0][:60], TRAIN[1], strict=False)):
        (folder := tmp_path / ("a" if k < 20 else "b") / str(label)).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray((pixels.reshape(8, 8) * 15).astype(np.uint8)).save(folder / f"{k}.png")
    assert hdfa("fit", "a", "--backbone", "local-dir:net", "--size", 32) == 0
    assert hdfa("evaluate", "classifier.safetensors", "b", "--report", "r.html") == 0
    assert "data:image/jpeg" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert hdfa("export", "classifier.safetensors") == 0
    images, config = torch.rand(2, 3, 32, 32), network.pretrained_cfg
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    features = network((images - mean) / std).detach()
    agrees_with_onnxruntime(HDFA.load("classifier.safetensors"), images, features)
