"""Ordinary files that a guess would misread: each gives the clean result, or names the cause."""

import resource
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_iris

from hdfa_plugins import HDFA
from hdfa_plugins._support.messages import require_memory
from hdfa_plugins.data import read_images
from hdfa_plugins.data.feature_tables import Layout
from hdfa_plugins.data.sources import open_features
from tests.cli.test_classifiers import printed
from tests.cli.test_commands import hdfa

X, Y = load_iris(return_X_y=True)
IRIS = pd.DataFrame(X, columns=list("abcd"))
CLEAN = "size,wide,label\n1200,1,cat\n1.5,0,dog\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, **given):
    Path("t.csv").write_text(text, encoding="utf-8")
    return open_features(Path("t.csv"), given=Layout(**given))[0]


def held(path="m"):
    model = HDFA.load(path)
    return dict(zip(model.classes, model.counts, strict=True))


def add(data, *flags):
    return hdfa("fit", data, "--add-to", "m", "--out", "m", *flags)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "Pets\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "size;wide;label\n1.200;1;cat\n1,5;0;dog\n",
        'size,wide,Label\n"1,200.0",True,cat\n1.5,FALSE,dog\n',
        "1200,1,cat\n1.5,0,dog\n",
        "400,450,label\n1200,1,cat\n1.5,0,dog\n",
        ",size,wide,comments,label\n0,1200,1,,cat\n1,1.5,0,,dog\n",
        "  1200   1 cat\n 1.5 0  dog\n",
    ],
)
def test_tables_give_the_clean_result(text):
    found = read(text)
    assert (found.features.tolist(), found.class_names) == ([[1200, 1], [1.5, 0]], ("cat", "dog"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("\n", "\nmm,flag,\n", 1), "'mm' in line 2"),
        ("0,1,cat\n3,2,dog\n", "line 1 could be a heading.*--no-header"),
        ("400,450,500,kind\n1,2,1,cat\n2,1,1,cat\n", "line 1 could be a heading"),
        ("3,oops,1,cat\n1,2,1,cat\n2,1,1,dog\n", "line 1 could be a heading"),
        ("text,label\nhello,cat\nbye,dog\n", "'text' holds 'hello' in line 2.*--ignore"),
        ("a;label\n1,200;cat\n", "'1,200' in line 2 could mark decimals"),
        ("No.,a,label\n4,1.5,cat\n9,2.5,cat\n7,1,dog\n", "--ignore 'No.'"),
        ('a,label\n1,"cat\n', "quotation mark"),
        *((f"a,label\n1,cat\n2,{word}\n", "missing in line 3") for word in ("NA", "#N/A", "nan")),
    ],
)
def test_tables_that_are_unclear_name_the_line(text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_flags_settle_the_heading():
    text = "0,1,cat\n3,2,dog\n"
    assert [len(read(text, header=own).labels) for own in (False, True)] == [2, 1]


def test_a_classifier_remembers_how_its_table_was_read(capsys):
    table = IRIS.assign(count=range(150), kind=Y)
    table.to_csv("t.csv", index=False)
    assert "--ignore 'count'" in hdfa("fit", "t.csv", "--label-column", "kind", "--out", "m")
    assert not Path("m").exists()
    assert hdfa("fit", "t.csv", "--label-column", "KIND", "--ignore", "count", "--out", "m") == 0
    table[:9].rename(columns=str.upper).to_csv("more.csv", index=False)
    assert add("more.csv") == 0 and held() == {0: 59, 1: 50, 2: 50}
    IRIS.assign(weight=Y + 7).to_csv("weights.csv", index=False)
    assert "no labels" in add("weights.csv") and len(held()) == 3
    IRIS.assign(kind="", comment="looks odd").to_csv("new.csv", index=False)
    answers = [int(row["class"]) for row in printed(capsys, "predict", "m", "new.csv")]
    assert answers == HDFA.load("m").predict(IRIS).tolist()


def test_a_table_without_a_heading_keeps_its_first_row(capsys):
    Path("t.csv").write_text("0,1,7,5\n0,2,8,5\n3,2,9,6\n3,3,1,6\n")
    flags = "--label-column", "3", "--ignore", "2"
    assert hdfa("fit", "t.csv", *flags, "--out", "m") == 0 and held() == {5: 2, 6: 2}
    Path("bare.csv").write_text("0,1\n3,2\n")
    assert [row["class"] for row in printed(capsys, "predict", "m", "bare.csv")] == ["5", "6"]
    assert [row["class"] for row in printed(capsys, "predict", "m", "t.csv")] == list("5566")


def test_a_label_is_the_same_class_in_every_file():
    names = np.array(["1.0", "1.5", "café noir"])
    IRIS.assign(label=names[Y]).to_csv("t.csv", index=False)
    assert hdfa("fit", "t.csv", "--out", "m") == 0
    IRIS[:5].assign(label=1).to_csv("one.csv", index=False)
    np.save("x.npy", X[48:52])
    np.savetxt("y.txt", [1, 1, 1.5, 1.5])
    other = unicodedata.normalize("NFD", "café\N{NO-BREAK SPACE}noir")
    np.savez("z.npz", features=X[-2:], labels=[other, "café noir"])
    assert add("one.csv") == add("x.npy", "--labels", "y.txt") == add("z.npz") == 0
    np.savez("z.npz", features=X[-1:], labels=["Café Noir"])
    assert "only in letter case" in add("z.npz")
    assert held() == {"1.0": 57, "1.5": 52, "café noir": 52}


def test_a_named_class_does_not_join_the_one_that_has_its_number():
    HDFA().fit(X[:100], Y[:100]).save("m")
    np.savez("n.npz", features=X[100:], labels=[0] * 50, class_names=["high"])
    assert "'high' could be new or known" in add("n.npz", "--replace")
    assert held() == {0: 50, 1: 50}


def paint(folder, level, dtype=np.uint8):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for k in range(3):
        pixels = level * np.random.default_rng(k).uniform(0.9, 1, (16, 16))
        Image.fromarray(pixels.astype(dtype)).save(f"{folder}/{k}.png")


def backbone(folder="net", seed=0):
    torch.manual_seed(seed)
    timm.models.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return "--backbone", f"local-dir:{folder}", "--size", 16


def test_folders_of_splits_are_no_classes():
    for folder in ("a/train", "a/test", "b/training_set/cat", "b/test_set/cat"):
        paint(folder, 100)
    with pytest.raises(ValueError, match="outside any class folder"):
        read_images("a")
    assert read_images("b").class_names == ("cat",) and read_images("b").is_train.sum() == 3


def test_deep_images_share_one_scale(capsys):
    paint("scans/dim", 2000, np.uint16)
    paint("scans/bright", 32000, np.uint16)
    assert read_images("scans").decode(4).amax((1, 2, 3)).tolist()[-1] < 9
    assert hdfa("fit", "scans", *backbone(), "--out", "m") == 0
    assert {row["class"] for row in printed(capsys, "predict", "m", "scans/dim")} == {"dim"}
    paint("dark/a", 2000, np.uint16)
    assert hdfa("fit", "dark", *backbone(), "--out", "m") == 0
    assert "far outside" in hdfa("predict", "m", "scans/bright")


def test_a_backbone_on_disk_is_found_checked_and_protected(monkeypatch, tmp_path):
    paint("project/data/a", 50)
    monkeypatch.chdir("project")
    assert hdfa("fit", "data", *backbone(), "--out", "m") == 0
    monkeypatch.chdir(tmp_path)
    backbone("net", seed=1)
    assert hdfa("predict", "project/m", "project/data") == 0
    shutil.move("project", "moved")
    assert hdfa("predict", "moved/m", "moved/data") == 0
    assert "is an input" in hdfa(
        "predict", "moved/m", "moved/data", "--out", "moved/net/config.json"
    )
    backbone("moved/net", seed=1)
    assert "other weights" in hdfa("predict", "moved/m", "moved/data")


def test_an_array_of_halves_is_not_copied():
    np.save("x.npy", X.astype("f2"))
    found, _ = open_features(Path("x.npy"), need_labels=False, exact=True)
    assert found.features.dtype == torch.float16
    np.save("y.npy", Y)
    assert hdfa("fit", "x.npy", "--labels", "y.npy", "--out", "m") == 0
    assert (HDFA.load("m").predict(X) == Y).mean() > 0.95


def test_numpy_labels_and_tiny_features():
    model = HDFA().fit(X * 1e-60, Y)
    assert (model.predict(X * 1e-60) == Y).mean() > 0.95
    model.remove_classes(np.int64(0)).save("m")
    assert (HDFA.load("m").predict(X[50:] * 1e-60) == Y[50:]).mean() > 0.9


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_a_full_disk_and_a_lack_of_memory_are_called_so(monkeypatch):
    (model := HDFA().fit(X, Y)).save("m")
    before, (soft, hard) = Path("m").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))
    try:
        with pytest.raises(OSError, match="could not be written"):
            model.save("m")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert Path("m").read_bytes() == before and list(Path().iterdir()) == [Path("m")]
    monkeypatch.setattr("hdfa_plugins.classifier.hdfa.unpack", lambda *_: torch.empty(2**50))
    assert "not enough memory" in hdfa("classes", "m")

    code = f"from {require_memory.__module__} import require_memory as r; r(6e8, 'It', '')"
    limited = f'ulimit -v 500000; "{sys.executable}" -c "{code}"'
    assert b"would take 0.6 GB" in subprocess.run(limited, shell=True, capture_output=True).stderr
