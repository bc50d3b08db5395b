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
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / (file or page.name)).exists()
        assert not anchor or anchor in anchors(target), file


def test_the_settings_table_has_every_default():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [
        name for name, value in asdict(Settings()).items() if f"| `{name}` | {value} |" not in text
    ] == []
