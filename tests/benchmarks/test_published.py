"""Every paper recipe takes a step or two, on tiny data in the published layouts."""

import math
import shutil
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from scipy.io import savemat
from transformers import AutoModel, ViTConfig, ViTModel
from typer.testing import CliRunner

from benchmarks import pages
from benchmarks.published import overview, runs, tables
from benchmarks.published.__main__ import app
from benchmarks.published.comparison import choose_cells, compare, markdown
from benchmarks.published.datasets import XLSA17
from hdfa_plugins.core import preprocessing
from hdfa_plugins.experiments.results import Result
from tests.data.layouts import write_layout


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr("hdfa_plugins.learn2learn._few_shot.VALIDATION_EPISODES", 4)
    yield runs.Plan("paper", tmp_path / "data", tmp_path / "runs", download=False, trial=True)
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)  # The checkpoints are large.


@pytest.fixture
def write(plan, monkeypatch):
    np.random.seed(0)
    return lambda name, **sizes: write_layout(name, plan.root, monkeypatch, **sizes)


def published(rows):
    assert all(math.isfinite(row.ours) and tables.TRIAL in row.differences for row in rows)
    return {(row.method, row.metric): row.published for row in rows}


def command(plan, *arguments):
    folders = ["--data", str(plan.root), "--cache", str(plan.cache), "--no-download"]
    return CliRunner().invoke(app, [*arguments, *folders, "--device", "cpu"])


def test_every_figure_has_its_cell_and_every_cell_its_figure():
    cells = {cell for table in tables.TABLES.values() for cell in table.cells}
    assert {cell for cell, _ in tables.best_figures()} <= cells
    cells -= set(tables.TABLES["further"].cells)
    assert {cell for cell, method, _ in tables.figures() if method == "paper"} == cells
    assert {cell for cell, *_ in tables.figures()} == cells
    assert len(choose_cells("fewshot", "paper", ["CUB"])) == 4
    assert len(choose_cells("fewshot", "small", ["cub", "1-shot"])) == 1


def test_full_scale_recipes_follow_the_published_protocols(plan, write):
    write("cifar100", classes=100, samples=1)
    full = runs.Plan("paper", plan.root, plan.cache, download=False)
    cell = tables.TABLES["incremental"].cells[2]
    assert full.stream(cell).sizes == (40, *[3] * 20)
    assert "200 images; the published one has 100 and 60,000" in full.data_differences(cell)[0]
    sizes = [full.size(cell) for cell in choose_cells("fewshot", "paper", ["1-shot"])]
    assert sizes == [84, 84, 84, 32, 32, 224, 224, 224]


def test_incremental_on_cifar(plan, write):
    write("cifar100", classes=8, samples=5)
    rows = compare("incremental", plan, ["B50-S5"], ["paper", "hdfa"])
    assert list(published(rows).values()) == [56.62, 66.74, *[None] * 6]
    lines = markdown(rows).splitlines()
    assert "HDFA (the paper's method)" in lines[2] and "Our default" in lines[6]


def test_several_seeds_give_their_mean_and_its_interval(plan, write, monkeypatch):
    write("cifar10", samples=1)
    monkeypatch.setattr(runs, "run", lambda plan, *_: Result("", 0, {"accuracy": plan.seed}))
    (row,) = compare("classification", replace(plan, seed=4), [], ["paper"], seeds=3)
    assert (row.ours, row.ci95) == pytest.approx((5, 4.303 / 3**0.5), abs=1e-3)


@pytest.mark.parametrize("table", tables.TABLES)
def test_the_cells_are_listed_without_their_data(table, plan):
    text = command(plan, table, "--list").stdout
    assert all(f"| {cell} | {cell.dataset}" in text for cell in choose_cells(table, "small", []))


def test_enlarged_images_get_a_note():
    noted = [
        cell.dataset
        for cell in choose_cells("fewshot", "paper", ["1-shot"])
        if "enlarged" in str(tables.differences("fewshot", cell, "paper", "paper"))
    ]
    assert noted == ["mini-imagenet", "cifar-fs"]


def test_incremental_ablation_on_tiny_imagenet(plan, write):
    write("tiny-imagenet", samples=5)
    rows = compare("ablation", plan, ["B100-S10"], ["5-draws"])
    assert published(rows)["5-draws", "final_accuracy"] == 32.63


@pytest.mark.parametrize(
    ("table", "only", "figure"),
    [
        ("fewshot", "tiered-imagenet 1-shot", 71.94),
        ("fewshot", "fc100 5-shot", 59.34),
        ("fewshot", "cub 1-shot resnet18", 78.79),
        ("openset", "cifar-fs 1-shot", 73.45),
    ],
)
def test_episodes(table, only, figure, plan, write):
    write(only.split()[0], classes=6 if table == "openset" else 3, samples=2 + 4 * ("5-" in only))
    assert published(compare(table, plan, only.split(), ["paper"]))["paper", "accuracy"] == figure


@pytest.mark.parametrize("recipe", ["small", "paper"])
def test_few_shot_ablation_shares_one_network(recipe, plan, write):
    write("mini-imagenet", classes=3)
    rows = compare("ablation", replace(plan, recipe=recipe), ["mini-imagenet", "1-shot"])
    assert list(published(rows).values()) == [64.75, 65.12, 65.54, 66.87, 67.12]
    assert len(list(plan.cache.glob("*.safetensors"))) == 1


def test_zero_shot(plan, write, monkeypatch):
    write("cub", samples=1)
    files, folders = [], sorted(plan.root.glob("cubirds200/*/images/*"))
    for folder in folders[:9]:
        files += [
            shutil.copy(folder / "0.jpg", folder / f"{folder.name}_{i}.jpg") for i in range(3)
        ]
    for listing, line in (("images", "{0} {1}\n"), ("bounding_boxes", "{0} 2 3 20 24\n")):
        with (folders[0].parents[1] / f"{listing}.txt").open("a") as file:
            for number, path in enumerate(files, 201):
                file.write(line.format(number, f"{path.parent.name}/{path.name}"))
    rows, folder = np.arange(1, 28).reshape(9, 3), plan.root / XLSA17
    folder.mkdir(parents=True)
    names = np.array([[f"/elsewhere/{path.parent.name}/{path.name}"] for path in files], object)
    samples = {"features": np.random.rand(16, 27), "labels": np.arange(1, 10).repeat(3)}
    savemat(folder / "res101.mat", samples | {"image_files": names})
    parts = {"trainval": rows[:7, :2], "train": rows[:5, :2], "val": rows[5:7, :2]}
    parts |= {"test_seen": rows[:7, 2], "test_unseen": rows[7:]}
    splits = {f"{name}_loc": part.reshape(-1, 1) for name, part in parts.items()}
    savemat(folder / "att_splits.mat", splits | {"att": np.random.rand(4, 9)})

    asked, create = [], timm.create_model

    def untrained(name, pretrained, **options):
        asked.append((name, pretrained))
        # 2,048 dimensions would spend most of the test on eigenvectors.
        model = create(name, **options)
        model.fc = torch.nn.AvgPool1d(32)
        return model

    monkeypatch.setattr(timm, "create_model", untrained)
    assert published(compare("zeroshot", plan, [], ["paper"]))["paper", "harmonic"] == 72.07
    assert len(published(compare("zeroshot", replace(plan, recipe="small")))) == 12
    assert asked == [("resnet101.tv_in1k", True)]


def test_classification(plan, write):
    write("cifar10", samples=1)
    assert published(compare("classification", plan, [], ["paper"])) == {
        ("paper", "accuracy"): 93.45
    }


@pytest.mark.parametrize(
    ("name", "baseline", "ratio"),
    [("cifar-fs", "paper-no-aug", 1.96), ("cifar100", "paper-no-aug", 11.46)],
)
def test_cost(name, baseline, ratio, plan, write):
    write(name, classes=8, samples=5)
    rows = compare("cost", plan, [name], ["paper"])
    ours = {(row.method, row.metric): row.ours for row in rows}
    assert published(rows)["paper", "time_over_baseline"] == pytest.approx(ratio, abs=0.01)
    assert ours["paper", "memory_mb"] > 50
    assert ours[baseline, "iteration_seconds"] > 0


def test_a_stopped_command_repeats_no_finished_method(plan, write, monkeypatch):
    write("cifar10", samples=1)
    started, run = [], runs.run

    def stop_once(plan, cell, method):
        started.append(method)
        if len(started) == 2:
            raise KeyboardInterrupt
        return run(plan, cell, method)

    monkeypatch.setattr(runs, "run", stop_once)
    arguments = ("classification", "--trial", "--methods", "isda,paper")
    assert command(plan, *arguments).exit_code
    result = command(plan, *arguments, "--out", str(plan.root / "table.md"))
    assert started == ["isda", "paper", "paper"]
    assert "93.45 (wrn-28-10) | DIFFERS: 1, 2, 3" in result.stdout
    assert "2. Small recipe" in (plan.root / "table.md").read_text()
    command(plan, *arguments, "--seed", "1")
    assert started[3:] == ["isda", "paper"]
    monkeypatch.setattr("benchmarks.finished.CODE", "other code")
    command(plan, *arguments)
    assert started[5:] == ["isda", "paper"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["incremental", "--only", "mnist"], "No cell has mnist"),
        (["ablation", "--methods", "replay"], "Unknown method replay"),
        (["zeroshot"], "Unpack xlsa17.zip"),
        (["classification"], "cifar10 could not be loaded"),
    ],
)
def test_bad_input_is_named(arguments, message, plan):
    result = command(plan, *arguments)
    assert result.exit_code == 1
    assert message in result.stderr


def test_the_full_scale_target_runs_its_cells_once_and_writes_their_page(
    plan, write, monkeypatch, tmp_path
):
    write("cifar100", classes=8, samples=5)
    monkeypatch.setattr(pages, "RESULTS", tmp_path)
    monkeypatch.setattr(overview, "_PLAN", plan)
    monkeypatch.setattr(overview, "_lay_out", lambda *_: None)
    monkeypatch.setattr(overview, "UNPACKED", plan.root)
    only = "cifar100,B50-S5-E0,hdfa cifar100,B60-S8-K5,gaussian"
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--scale", "full", "--only", only])
    overview.main()
    page = (tmp_path / "published.md").read_text()
    assert (
        "| cifar100 B50-S5-E0 | Our default | resnet18, `strong` | no exemplars; 2 networks" in page
    )
    assert "| cifar100 B60-S8-K5 | Gaussians on the frozen network | resnet18, `strong`" in page
    monkeypatch.setattr(runs, "run", None)
    overview.main()


def test_given_weights_must_suit_every_chosen_cell(plan):
    with pytest.raises(ValueError, match="need 3 different ones"):
        compare("incremental", replace(plan, weights=plan.root / "base.safetensors"))


def test_a_frozen_transformers_features_are_made_once(plan, write, monkeypatch):
    write("cifar100", classes=8, samples=5)
    sizes = {"hidden_size": 8, "num_hidden_layers": 6, "num_attention_heads": 1}
    config = ViTConfig(intermediate_size=8, patch_size=112, **sizes)
    monkeypatch.setattr(AutoModel, "from_pretrained", lambda name: ViTModel(config))
    with patch.object(preprocessing, "_layer_gains", wraps=preprocessing._layer_gains) as scaled:
        rows = compare("further", replace(plan, recipe="strong"), ["vit-b16"], ["ncm", "hdfa"])
    assert scaled.call_args.args[2] == [8, 2 * 8, 2 * 8]
    assert {row.method for row in rows} == {"ncm", "hdfa"}
    (stored,) = plan.cache.glob("vit-*/*.safetensors")
    assert load_file(stored)["features"].shape[1] == 5 * 8
