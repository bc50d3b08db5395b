import csv
import json
import re
from functools import partial

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from hdfa_plugins.cli import main
from hdfa_plugins.service import extraction

QUICK = ["--set", "meta_steps=2", "--set", "flow_width=4"]


def hdfa(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


@pytest.fixture
def features(tmp_path):
    random = np.random.RandomState(0)
    attributes = random.randn(30, 4)
    x = np.abs(3 + (attributes @ random.randn(4, 16))[:, None] + 0.3 * random.randn(30, 20, 16))
    names = [f"[b]class {k}" for k in range(30)]
    np.savez(tmp_path / "data.npz", features=x.reshape(-1, 16), labels=np.repeat(names, 20))
    (tmp_path / "attributes.json").write_text(
        json.dumps(dict(zip(names, attributes.tolist(), strict=True)))
    )
    return tmp_path / "data.npz"


def results_of(tmp_path, *arguments):
    assert hdfa(*arguments, *QUICK, "--json", tmp_path / "out.json") == 0
    document = json.loads((tmp_path / "out.json").read_text())
    assert "torch" in document["versions"]
    assert document["settings"]["seed"] == 0
    return {result["method"]: result for result in document["results"]}


def test_cil_runs_every_method(features, tmp_path, capsys):
    results = results_of(
        tmp_path, "cil", features, "--base", 20, "--steps", 2, "--report", tmp_path / "r.html"
    )
    assert set(results) >= {
        "hdfa",
        "paper",
        "hfa",
        "no-aug",
        "replay",
        "er-ace",
        "icarl",
        "ncm",
        "fecam",
        "gaussian",
        "ranpac",
        "acil",
        "teen",
    }
    for result in results.values():
        assert len(result["accuracies"]) == 3
        assert result["final_accuracy"] == result["accuracies"][-1]
        assert result["average_accuracy"] == pytest.approx(np.mean(result["accuracies"]))
    assert (
        min(
            results[name]["final_accuracy"]
            for name in ("hdfa", "paper", "gaussian", "ncm", "ranpac", "acil", "teen")
        )
        > 85
    )
    assert results["ncm"]["bytes_per_class"] == 16 * 4
    assert f"{results['hdfa']['final_accuracy']:.2f}" in capsys.readouterr().out
    assert "er-ace" in (tmp_path / "r.html").read_text()


def test_the_reports_of_cil_state_the_shots_and_the_kind_of_spread(features, tmp_path):
    data, page, latex = (tmp_path / name for name in ("50%_of {it}.npz", "r.html", "r.tex"))
    options = ["--methods", "ncm", "--shots", 2, "--seeds", 2, "--report", page, "--latex", latex]
    assert hdfa("cil", features.rename(data), *options) == 0
    for text in (page.read_text(), latex.read_text()):
        assert "2-shot" in text and "standard deviation" in text and "interval" not in text
    assert r"50\%\_of \{it\}.npz" in text and r" $\pm$ " in text
    heading, row = (line.count("&") for line in text.splitlines() if line.endswith(r"\\"))
    assert heading == row == text.split("{tabular}{l")[1].index("}")


def test_the_latex_table_of_cil_has_each_step_their_mean_and_the_drop(features, tmp_path):
    options = ["--methods", "naive", "--base", 20, "--steps", 2, "--epochs", 2]
    scores = results_of(tmp_path, "cil", features, *options, "--latex", tmp_path / "r.tex")["naive"]
    lines = (tmp_path / "r.tex").read_text().splitlines()
    heading, row = (line[:-3].split(" & ") for line in lines if line.endswith(r"\\"))
    steps = scores["accuracies"]
    assert heading == ["method", "0", "1", "2", "mean", "drop"] and steps[0] > steps[-1]
    assert row[1:] == [f"{x:.2f}" for x in (*steps, np.mean(steps), steps[0] - steps[-1])]


def test_cil_with_few_shots_over_seeds(features, tmp_path):
    options = ["cil", features, "--base", 20, "--steps", 2, "--methods", "ncm,no-aug", "--shots", 1]
    with np.load(features) as clean:
        noisy = clean["features"] + np.random.RandomState(0).randn(600, 16)
        arrays = {"features": noisy, "labels": clean["labels"]}
    np.savez(features, **arrays)
    one, both = (results_of(tmp_path, *options, "--seeds", n) for n in (1, 2))
    scores = one["ncm"]
    base, new, matrix = scores["base_accuracy"], scores["new_accuracy"], scores["matrix"]
    assert new < base and scores["final_accuracy"] == pytest.approx((2 * base + new) / 3)
    assert scores["harmonic"] == pytest.approx(2 * base * new / (base + new))
    assert [len(row) for row in matrix] == [1, 2, 3] and matrix[2][0] == base
    assert scores["forgetting"] == pytest.approx(
        (matrix[0][0] - base + matrix[1][1] - matrix[2][1]) / 2
    )
    assert both["no-aug"]["sd"]["ece"] == pytest.approx(
        2**0.5 * abs(both["no-aug"]["ece"] - one["no-aug"]["ece"])
    )
    assert both["no-aug"]["sd"]["ece"] > 0 and scores["ece"] is None
    assert one["no-aug"]["settings"]["augment"] is False


@pytest.mark.parametrize(
    ("command", "broken", "methods"),
    [
        ("cil", "incremental.methods.Fecam.classifier", "ncm,fecam,teen"),
        ("fewshot", "episodic.comparison.FewShotLearner.fit", "protonet,hdfa,whitened"),
    ],
)
def test_a_failed_method_loses_no_other_result(
    features, tmp_path, monkeypatch, command, broken, methods
):
    monkeypatch.setattr(f"hdfa_plugins.experiments.{broken}", lambda *_, **__: 1 / 0)
    small = ["--ways", 2, "--episodes", 2] if command == "fewshot" else []
    status = hdfa(command, features, *small, "--methods", methods, "--json", tmp_path / "r.json")
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [result["method"] for result in results] == methods.split(",")[::2]
    assert f"{methods.split(',')[1]} failed (ZeroDivisionError" in status


@pytest.mark.parametrize(("command", "key"), [("fewshot", "accuracy"), ("openset", "auroc")])
def test_episodes(features, tmp_path, command, key):
    options = ["--ways", 2, "--queries", 3, "--episodes", 20, "--methods", "HDFA, whitened"]
    results = results_of(tmp_path, command, features, *options)
    assert list(results) == ["hdfa", "whitened"]
    assert results["hdfa"][key] > 85
    assert results["hdfa"]["ci95"] >= 0


def test_a_run_states_its_changes_and_its_classes(features, tmp_path, capsys):
    def classes(*arguments):
        assert hdfa(*arguments, "--json", tmp_path / "out.json") == 0
        return json.loads((tmp_path / "out.json").read_text())["settings"]["classes"]

    order = [f"[b]class {k}" for k in range(30)][::-1]
    (tmp_path / "order.txt").write_text("\n".join(order))
    options = "--class-order", tmp_path / "order.txt", "--set", "exemplars=3", "--steps", 1
    assert classes("cil", features, "--methods", "replay", *options) == order
    assert "exemplars=3" in capsys.readouterr().out
    split = classes("fewshot", features, "--methods", "protonet", "--episodes", 2)
    assert {part: len(own) for part, own in split.items()} == {"train": 19, "val": 5, "test": 6}


def test_episodes_on_images_check_their_classes_first_and_log_their_epochs(
    tmp_path, monkeypatch, capsys
):
    for label, index in np.ndindex(10, 2):
        (folder := tmp_path / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (25 * label, 99 * index, 0)).save(folder / f"{index}.png")
    monkeypatch.setattr("hdfa_plugins._support.messages._LOG_EVERY", 0)
    options = "--queries", 1, "--episodes", 2, "--epochs", 2, "--size", 16, "--methods", "protonet"
    run = partial(hdfa, "fewshot", tmp_path / "images", "--cache", tmp_path / "cache", *options)
    assert "6 for training, 2 for validation and 2 for testing" in run()
    assert "Training" not in capsys.readouterr().err
    assert run("--ways", 2) == 0
    assert "Training the network: 2 of 2" in capsys.readouterr().err


def test_zeroshot(features, tmp_path):
    results = results_of(
        tmp_path,
        "zeroshot",
        features,
        "--attributes",
        tmp_path / "attributes.json",
        "--methods",
        "hdfa,ridge",
    )
    assert results["hdfa"].keys() >= {"t1", "unseen", "seen", "harmonic", "seconds"}
    assert results["hdfa"]["t1"] > 50


@pytest.mark.filterwarnings("ignore:HDFA meta-trains")
def test_from_a_folder_of_images_to_predictions(tmp_path, monkeypatch):
    monkeypatch.setattr(
        extraction, "extract_features", partial(extraction.extract_features, pretrained=False)
    )
    monkeypatch.setattr("timm.create_model", partial(seeded_model, timm.create_model))
    for folder, name, colour in [
        ("a", "red", (200, 0, 0)),
        ("a", "=green", (0, 200, 0)),
        ("b", "blue", (0, 0, 200)),
    ]:
        (tmp_path / folder / name).mkdir(parents=True)
        for k in range(3):
            Image.new("RGB", (20, 20), tuple(c + 9 * k for c in colour)).save(
                tmp_path / folder / name / f"{k}.PNG"
            )
    model, small = tmp_path / "model.safetensors", ["--backbone", "test_vit", "--size", 160]
    assert hdfa("features", tmp_path / "a", *small, "--out", tmp_path / "a.npz") == 0
    assert hdfa("fit", tmp_path / "a", *small, "--out", model) == 0
    assert hdfa("fit", tmp_path / "b", "--add-to", model, "--out", model) == 0
    for data, expected in [("b/blue", ["blue"] * 3), ("a.npz", ["'=green"] * 3 + ["red"] * 3)]:
        assert hdfa("predict", model, tmp_path / data, "--out", tmp_path / "out.csv") == 0
        with (tmp_path / "out.csv").open() as file:
            assert [row["class"] for row in csv.DictReader(file)] == expected


def seeded_model(create, *arguments, **options):
    """Random weights that are the same each time, as pretrained ones are."""
    torch.manual_seed(0)
    return create(*arguments, **options)


def test_plot(features, tmp_path):
    assert (
        hdfa(
            "plot",
            features,
            "--projection",
            "mds",
            "--class",
            "[b]class 1",
            "--class",
            "[b]class 2",
            "--out",
            tmp_path / "d.png",
        )
        == 0
    )
    assert Image.open(tmp_path / "d.png").width > 300


def test_demo(tmp_path, capsys):
    assert hdfa("demo", "--out", tmp_path / "curves.png") == 0
    text = capsys.readouterr().out
    naive, replay, plugin, protonet, head, means, ours = map(
        float, re.findall(r"([\d.]+)% right", text)
    )
    assert naive < replay < plugin and head > protonet - 1 and ours > means
    assert int(re.search(r"'unknown' for (\d+)%", text)[1]) > 40
    assert Image.open(tmp_path / "curves.png").width > 300


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cil", "nowhere.npz"], "does not exist"),
        (["cil", "DATA", "--methods", "hdfa,magic"], "Unknown method magic"),
        (["cil", "DATA", "--base", 30], "30 classes cannot make"),
        (["cil", "DATA", "--set", "curvature=1"], "curvature must be negative"),
        (["cil", "DATA", "--set", "colour=1"], "no setting 'colour'"),
        (["cil", "DATA", "--device", "abacus"], "device abacus"),
        (["cil", "DATA", "--json", "."], "cannot be written"),
        (["fewshot", "DATA", "--shots", 19], "20"),
        (["zeroshot", "DATA"], "--attributes"),
        (["features", "DATA"], "features already"),
        (["predict", "DATA", "DATA"], "not a safetensors file"),
    ],
)
def test_bad_input_gets_a_message(features, arguments, message):
    assert message in hdfa(
        *(features if argument == "DATA" else argument for argument in arguments)
    )
