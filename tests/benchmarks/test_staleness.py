import pytest

from benchmarks import digest, pages
from benchmarks.catalogue import SCRIPTS, Script

FILES = {
    "benchmarks/page.py": "from package import used\n",
    "package/used.py": 'def f():\n    """Words."""\n    import package.deep\n    return 1\n',
    "package/deep.py": "x = 1\n",
    "package/unused.py": "x = 1\n",
    "package/weights.safetensors": "1",
}


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("package/deep.py", "1", "2", True),
        ("package/weights.safetensors", "1", "2", True),
        ("package/unused.py", "1", "2", False),
        ("package/used.py", "Words.", "Other\n\n    words.", False),
        ("package/deep.py", "x", "# A comment.\n\nx", False),
    ],
)
def test_a_page_is_stale_once_the_code_that_it_measured_changes(
    file, old, new, stale, tmp_path, monkeypatch
):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(digest, "ROOT", tmp_path)
    monkeypatch.setattr(pages, "RESULTS", tmp_path)
    monkeypatch.setattr(pages, "running_script", lambda: "benchmarks.page")
    digest.digest.cache_clear()
    assert (script := Script("page", 1)).stale_pages() == ["page"]
    pages.write_page("page", "Title")
    (tmp_path / file).write_text(FILES[file].replace(old, new))
    digest.digest.cache_clear()
    assert script.stale_pages() == ["page"] * stale


def test_every_page_has_a_script():
    written = {name for script in SCRIPTS for name in script.written}
    assert {path.stem for path in pages.RESULTS.glob("*.md")} - {"gpu"} <= written
