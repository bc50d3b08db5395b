"""The README and the manual: their code runs, their links resolve, their defaults are true."""

import re
from dataclasses import asdict
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from transformers import AutoConfig

from benchmarks.pages import RESULTS
from benchmarks.published.tables import Cell, best_figures, figures, metrics
from benchmarks.record import Record
from hdfa_plugins import HDFA, Settings
from tests.cli.test_commands import hdfa

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    if page.name == "README.md":
        exec(README_CONTEXT, names)
    if page.name == "incremental.md":
        try:
            AutoConfig.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        except OSError:
            pytest.skip("needs to download a sentence encoder")
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)


def test_the_classifiers_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    timm.models.save_for_hf(timm.create_model("test_resnet"), "net", safe_serialization=True)
    monkeypatch.setattr("hdfa_plugins.cli.options.BACKBONE", "local-dir:net")
    folders = ["photos/mug", "photos/lamp", "more-photos/vase", "new-photos", "labelled-photos/cup"]
    for folder in folders:
        Path(folder).mkdir(parents=True)
        for k in range(3):
            Image.fromarray(torch.randint(255, (8, 8, 3)).byte().numpy()).save(f"{folder}/{k}.png")
    text = (ROOT / "docs" / "classifier.md").read_text()
    for line in re.findall(r"^hdfa (.*)", text, re.MULTILINE):
        assert hdfa(*line.split()) == 0, line
    assert HDFA.load("classifier.safetensors").classes == ["cup", "vase"]
    assert Path("classifier.onnx").exists() and Path("report.html").exists()


# What the README's fragments take for granted.
README_CONTEXT = """
import learn2learn as l2l
import torch
from avalanche.training import Naive
from learn2learn.data.transforms import FusedNWaysKShots, LoadData
from tests.avalanche.support import blobs, classic, mlp

model, benchmark = mlp(), classic(per_class=6)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
backbone = torch.nn.Identity()


def taskset(ids):
    data = l2l.data.MetaDataset(blobs(ids))
    return l2l.data.Taskset(data, [FusedNWaysKShots(data, 3, 4), LoadData(data)], num_tasks=20)


tasksets = [taskset(range(start, start + 8)) for start in (0, 8, 16)]
"""


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, *sorted(RESULTS.glob("*.md"))], ids=lambda p: p.name)
def test_links_resolve(page):
    prose = "".join(page.read_text().split("```")[::2])
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        assert (target := page.parent / (file or page.name)).exists()
        assert not anchor or anchor in anchors(target), file


# The README's rows: a cell, and the recipe of our runs.
HEADLINE = [
    ("incremental cifar100 B50-S5 resnet18", "strong-recipe, given"),
    ("incremental cifar100 B50-S5 resnet18", "paper-recipe, given"),
    ("fewshot cifar-fs 1-shot resnet12", "strong-recipe, given"),
    ("fewshot cifar-fs 5-shot resnet12", "strong-recipe, given"),
    ("fewshot fc100 1-shot resnet12", "small-recipe"),
    ("fewshot fc100 5-shot resnet12", "small-recipe"),
]


def headline_figures(name, recipe):
    cell, ours = Cell(*name.split()), Record("published").scores()
    metric = metrics(cell)[0]
    found = [ours.get(f"{name}: {method}, {recipe}") for method in ("hdfa", "paper")]
    found = [scores and scores[metric][0] for scores in found]
    found.append(figures().get((cell, "paper", metric)))
    best = (own.get(metric) for (other, _), own in best_figures().items() if other == cell)
    return ["not run" if value is None else f"{value:.1f}" for value in (*found, next(best, None))]


def test_the_readmes_table_has_the_recorded_figures():
    table = re.search(r"^\| Accuracy.*\n.*\n((?:\|.*\n)+)", PAGES[0].read_text(), re.MULTILINE)[1]
    rows = [[cell.strip() for cell in row.split("|")[3:-1]] for row in table.splitlines()]
    assert rows == [headline_figures(*row) for row in HEADLINE]


def test_the_settings_table_has_every_default():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [
        name for name, value in asdict(Settings()).items() if f"| `{name}` | {value} |" not in text
    ] == []
