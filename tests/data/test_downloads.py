"""A download that is broken off loses only what is incomplete. No test opens a connection."""

import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from hdfa_plugins.data import KNOWN, load_known
from hdfa_plugins.data.downloads import DOWNLOADS
from tests.data.layouts import write_layout

MODULES = {"tiered-imagenet": "tiered_imagenet", "mini-imagenet": "mini_imagenet"}
MODULES |= {"fc100": "fc100", "cub": "cu_birds200"}


def interrupt(*_, **__):
    raise KeyboardInterrupt


class Server:
    """Stands in for learn2learn's downloads. It breaks off in the request of number `stops_at`."""

    def __init__(self, name, folder, monkeypatch):
        write_layout(name, folder, monkeypatch, samples=1)
        for own in (own for own in DOWNLOADS[name] if own.unpacked):
            kind, made = ("zip" if own.file.endswith("zip") else "gztar"), folder.parent / "archive"
            shutil.move(shutil.make_archive(made, kind, folder / own.into), folder / own.file)
        self.folder, self.asked, self.stops_at = folder, [], None
        for module in (f"vision.datasets.{MODULES[name]}", "data.utils"):
            monkeypatch.setattr(f"learn2learn.{module}.download_file", self.download)
            monkeypatch.setattr(f"learn2learn.{module}.download_file_from_google_drive", interrupt)

    def download(self, source, destination):
        self.asked.append(name := Path(destination).name)
        content = b"names" if name.endswith(".txt") else next(self.folder.rglob(name)).read_bytes()
        stops = len(self.asked) == self.stops_at
        Path(destination).write_bytes(content[: len(content) // 2] if stops else content)
        if stops:
            interrupt()


@pytest.fixture
def serve(tmp_path, monkeypatch):
    return lambda name: (Server(name, tmp_path / "server", monkeypatch), tmp_path / "root")


@pytest.mark.parametrize(
    ("name", "owner", "step"),
    [
        ("tiered-imagenet", pickle, "load"),
        ("mini-imagenet", pickle, "load"),
        ("fc100", pickle._Unpickler, "load"),
        ("fc100", zipfile.ZipFile, "_extract_member"),
        ("cub", tarfile.TarFile, "chmod"),
        ("cub", Path, "read_text"),
    ],
)
def test_what_has_come_whole_is_not_fetched_again(name, owner, step, serve, monkeypatch):
    server, root = serve(name)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, interrupt)
        load_known(name, root)
    assert server.asked
    assert len(load_known(name, root)) == (200 if name == "cub" else 6)
    assert len(server.asked) == len(set(server.asked))


@pytest.mark.parametrize(("name", "stops_at"), [("tiered-imagenet", 7), ("cub", 1), ("fc100", 1)])
def test_only_the_file_that_was_broken_off_is_fetched_again(name, stops_at, serve):
    server, root = serve(name)
    server.stops_at = stops_at
    with pytest.raises(KeyboardInterrupt):
        load_known(name, root)
    assert len(load_known(name, root))
    assert len(server.asked) == len(set(server.asked)) + 1


@pytest.mark.parametrize("name", ["fc100", "cub", "tiered-imagenet"])
def test_the_files_that_the_error_names_are_enough(name, serve):
    server, root = serve(name)
    with pytest.raises(OSError, match="save these by hand") as raised:
        load_known(name, root, download=False)
    for line in str(raised.value).splitlines()[1:-1]:
        (path := Path(line.partition(" as ")[2])).parent.mkdir(exist_ok=True)
        shutil.copy(server.folder / path.relative_to(root), path)
    assert len(load_known(name, root, download=False)) and not server.asked


def test_every_data_set_has_its_files():
    assert tuple(DOWNLOADS) == KNOWN
