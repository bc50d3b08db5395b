"""Where the published data sets come from, and what to keep when a download is broken off."""

import shutil
import tarfile
import traceback
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hdfa_plugins._support.messages import import_learn2learn

_ZENODO = "https://zenodo.org/record/7978538/files"
_TORONTO = "https://www.cs.toronto.edu/~kriz"
_OMNIGLOT = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
_SPLITS = ("train", "val", "test")
_UNPACKING = ("download", "extract", "unpack")  # in the names of the libraries' functions


class Download(NamedTuple):
    """One file, at the address that its library uses. All paths are under the data root."""

    url: str
    file: str
    unpacked: tuple[str, ...] = ()  # what an archive gives
    into: str = ""  # the folder in which it is unpacked

    def is_there(self, root: Path) -> bool:
        return all((root / path).exists() for path in self.unpacked or [self.file])


def _archive(site: str, file: str, *unpacked: str, into: str = "") -> Download:
    return Download(f"{site}/{Path(file).name}", file, unpacked, into)


DOWNLOADS = {
    "cifar10": [_archive(_TORONTO, "cifar-10-python.tar.gz", "cifar-10-batches-py")],
    "cifar100": [_archive(_TORONTO, "cifar-100-python.tar.gz", "cifar-100-python")],
    "tiny-imagenet": [
        _archive("http://cs231n.stanford.edu", "tiny-imagenet-200.zip", "tiny-imagenet-200")
    ],
    "mini-imagenet": [
        _archive(_ZENODO, f"mini-imagenet-cache-{part}.pkl")
        for part in ("train", "validation", "test")
    ],
    "tiered-imagenet": [
        Download(f"{_ZENODO}/tiered-imagenet-{file}", f"tiered-imagenet/{file}")
        for file in (f"{part}_{kind}.pkl" for part in _SPLITS for kind in ("images_png", "labels"))
    ],
    "cifar-fs": [Download(f"{_ZENODO}/cifar100.zip", "cifarfs.zip", ("cifarfs",), "cifarfs")],
    "fc100": [_archive(_ZENODO, "fc100.zip", *(f"FC100_{part}.pickle" for part in _SPLITS))],
    "cub": [
        _archive(
            "https://zenodo.org/record/8000562/files",
            "cubirds200/CUB_200_2011.tgz",
            "cubirds200/CUB_200_2011",
            into="cubirds200",
        )
    ],
    "omniglot": [
        _archive(_OMNIGLOT, f"{folder}.zip", folder, into="omniglot-py")
        for folder in ("omniglot-py/images_background", "omniglot-py/images_evaluation")
    ],
}


def resume(downloads: Sequence[Download], root: Path, online: bool) -> None:
    """Unpack archives that lie ready, and fetch the files that an earlier try did not get to.

    learn2learn would fetch the first again, and takes a folder with any files for the whole.
    """
    begun = any(own.is_there(root) for own in downloads)
    for own in (own for own in downloads if not own.is_there(root)):
        if own.unpacked and (root / own.file).is_file():
            safely = {} if own.file.endswith(".zip") else {"filter": "data"}
            shutil.unpack_archive(root / own.file, root / own.into, **safely)  # type: ignore[arg-type]
        elif begun and online and not own.unpacked:
            import_learn2learn("data.utils", "Downloading").download_file(own.url, root / own.file)


def discard_incomplete(
    new: Iterable[Path], downloads: Sequence[Download], root: Path, error: BaseException
) -> None:
    """Delete those of the `new` paths that `error` left incomplete, and no others.

    The libraries would take them for the data, even a server's error page. Files show whether they
    are whole. A folder is incomplete if the error came while it was being filled.
    """
    calls = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    folders = [root / path for own in downloads for path in own.unpacked if (root / path).is_dir()]
    broken = folders if any(word in call for call in calls for word in _UNPACKING) else []
    if "_process_zip" in calls:  # learn2learn sorts CIFAR-FS into a second folder.
        broken = [root / "cifarfs" / "processed"]
    for path in sorted(new, reverse=True):
        half_filled = any(map(path.is_relative_to, broken))
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
        elif path.is_file() and (
            half_filled or not (any(map(path.is_relative_to, folders)) or _is_whole(path))
        ):
            path.unlink()


def remedy(downloads: Sequence[Download], root: Path) -> str:
    """What to fetch by hand: the files that are missing or, if one is damaged, all of them."""
    missing = [own for own in downloads if not own.is_there(root)]
    lines = "".join(f"\n  {own.url} as {root / own.file}" for own in missing or downloads)
    return f"Delete any damaged copy. Then run this again, or first save these by hand:{lines}"


def _is_whole(path: Path) -> bool:
    if path.suffix == ".zip":
        return zipfile.is_zipfile(path)
    if path.suffix in (".tar", ".tgz", ".gz"):
        try:
            with tarfile.open(path) as archive:
                return bool(archive.getmembers())
        except (tarfile.TarError, EOFError, OSError):
            return False
    with path.open("rb") as file:
        first = file.read(1)
        file.seek(max(0, path.stat().st_size - 1))
        # An error page starts as HTML or JSON does, and a pickle ends with a full stop.
        return first not in b"<{" and (
            path.suffix not in (".pkl", ".pickle") or file.read() == b"."
        )
