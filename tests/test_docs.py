"""The README and the manual: their code runs, their links resolve, their defaults are true."""

import re
from dataclasses import asdict
from pathlib import Path

import pytest

from hdfa_plugins import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    if page.name == "README.md":
        exec(README_CONTEXT, names)
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_settings_table_has_every_default():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [
        name for name, value in asdict(Settings()).items() if f"| `{name}` | {value} |" not in text
    ] == []
