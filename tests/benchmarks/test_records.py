"""A page says which commit it measured, and nothing cached serves other code or data."""

import re

import pytest

from benchmarks import finished, pages
from benchmarks.catalogue import SCRIPTS
from benchmarks.record import Record
from hdfa_plugins.experiments.fingerprints import code_digest, file_digest
from hdfa_plugins.experiments.results import Result


def test_every_section_has_a_script_and_names_a_commit():
    homes = {script.name: script.page for script in SCRIPTS} | {"benchmarks.cost.gpu": "speed"}
    for page in pages.RESULTS.glob("*.md"):
        for text in pages.sections_of(page).values():
            assert homes[re.search(r"python -m (\S+)", text)[1]] == page.stem
            assert ". Commit " in text


def test_a_section_replaces_only_the_one_of_its_title(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "RESULTS", tmp_path)
    for title, figure in [("One", "old"), ("Two", "kept"), ("One", "new")]:
        pages.write_section("speed", title, "### A part", figure)
    found = pages.sections_of(tmp_path / "speed.md")
    assert [(title, text.split()[-1]) for title, text in found.items()] == [
        ("One", "new"),
        ("Two", "kept"),
    ]


def test_a_finished_run_is_repeated_for_other_data_or_code(tmp_path, monkeypatch):
    file, calls = tmp_path / "data", []

    def run():
        calls.append(file.read_text())
        return Result("", 0, {"calls": len(calls)})

    for text, code in [("a", "1"), ("a", "1"), ("b", "1"), ("b", "2"), ("a", "1")]:
        file.write_text(text)
        monkeypatch.setattr(finished, "CODE", code)
        scores = finished.once(("key",), run, file_digest(file), tmp_path)
    assert calls == ["a", "b", "b"] and scores["calls"] == 1


@pytest.mark.parametrize(
    ("name", "counts"), [("deep/a.py", True), ("a.safetensors", True), ("page.md", False)]
)
def test_the_digest_of_code_follows_source_and_weights(name, counts, tmp_path):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    digests = {file.write_text(text) and code_digest.__wrapped__(tmp_path) for text in "12"}
    assert len(digests) == 1 + counts


def test_a_record_keeps_each_runs_commit_and_repeats_a_run_only_if_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "RESULTS", tmp_path)
    record = Record("page")
    for commit, only, again in [("a", "", False), ("b", "", False), ("c", "two", True)]:
        monkeypatch.setattr(pages, "COMMIT", commit)
        runs = dict.fromkeys(["cell: one", "cell: two"], lambda: {"at": pages.COMMIT})
        record.measure(runs, only, again)
    assert record.scores() == {"cell: one": {"at": "a"}, "cell: two": {"at": "c"}}
    assert "Commit a, c." in record.origin()
