"""Published data sets, through torchvision, Avalanche and learn2learn.

`downloads` lists the files that each takes under the root. Tiny-ImageNet's validation images are
its test set. CUB is split as FEAT splits it, and cropped to the birds' boxes. Omniglot's evaluation
alphabets test, and every sixth background alphabet validates.
"""

import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hdfa_plugins._support.messages import import_learn2learn
from hdfa_plugins.data.checks import StrPath
from hdfa_plugins.data.downloads import DOWNLOADS, discard_incomplete, remedy, resume
from hdfa_plugins.data.folders import (
    Classes,
    from_class_split,
    from_classes,
    is_image,
    read_images,
)
from hdfa_plugins.data.images import ImageSet
from hdfa_plugins.data.splits import ClassSplit

# CUB's few-shot classes by their numbers, as FEAT splits them (Ye et al., 2020). The rest train.
_CUB_VALIDATION = (
    *(1, 2, 4, 7, 12, 14, 16, 21, 24, 36, 42, 43, 49, 50, 51, 53, 58, 65, 66, 69, 70, 77, 79),
    *(85, 86, 92, 95, 96, 101, 103, 105, 106, 111, 117, 120, 121, 122, 136, 156, 157, 159, 162),
    *(163, 165, 168, 172, 187, 192, 199, 200),
)
_CUB_TEST = (
    *(10, 18, 22, 26, 29, 30, 32, 33, 35, 37, 39, 40, 48, 54, 59, 68, 71, 73, 78, 80, 82, 83),
    *(88, 89, 100, 104, 115, 116, 118, 128, 129, 133, 134, 141, 143, 148, 149, 152, 158, 166),
    *(167, 170, 173, 174, 175, 177, 189, 191, 193, 194),
)


def load_known(name: str, root: StrPath, *, download: bool = True) -> ImageSet:
    """Load a data set from under `root`, downloading it if need be.

    A folder of class folders at `root/name` stands in for the published files.
    """
    if name not in _SOURCES:
        raise ValueError(f"There is no data set {name!r}. Choose from {', '.join(KNOWN)}.")
    root, source = Path(root).expanduser(), _SOURCES[name]
    local, downloads = root / name, DOWNLOADS[name]
    if any(own.is_there(local) for own in downloads):
        root = local  # The published files were put in the folder that is meant for class folders.
    # learn2learn keeps tiered-ImageNet's pickles in a folder of this name too.
    elif local.is_dir() and any(is_image(path.name) for path in local.rglob("*")):
        return _prescribe(name, _read_cub(local) if name == "cub" else read_images(local))
    root.mkdir(parents=True, exist_ok=True)
    before = source.files(root)
    try:
        with redirect_stdout(sys.stderr):
            resume(downloads, root, download)
            return _prescribe(name, source.load(root, download))
    except BaseException as error:
        discard_incomplete(source.files(root) - before, downloads, root, error)
        if isinstance(error, ImportError | MemoryError) or not isinstance(error, Exception):
            raise
        raise OSError(
            f"{name} could not be loaded from {root} ({type(error).__name__}: {error}). "
            f"{remedy(downloads, root)}\nOr put class folders in {local}."
        ) from error


def _group(names: Iterable[str], sources: Iterable[Any]) -> Classes:
    classes: Classes = {}
    for name, source in zip(names, sources, strict=True):
        classes.setdefault(name, []).append(source)
    return classes


def _group_files(files: Iterable[tuple[str, StrPath]]) -> Classes:
    """The libraries list files in the file system's order, with any stray ones."""
    kept = sorted((name, Path(path)) for name, path in files if is_image(Path(path).name))
    return _group((name for name, _ in kept), (path for _, path in kept))


def _cifar(kind: str, root: Path, download: bool) -> ImageSet:
    from torchvision import datasets

    parts = [getattr(datasets, kind)(root, train, download=download) for train in (True, False)]
    return from_classes(*(_group((p.classes[y] for y in p.targets), p.data) for p in parts))


def _tiny_imagenet(root: Path, download: bool) -> ImageSet:
    from avalanche.benchmarks.datasets import TinyImagenet

    parts = [TinyImagenet(root, train=train, download=download) for train in (True, False)]
    return from_classes(
        *(_group_files(zip(map(p.id2label.get, p.targets), p.data, strict=True)) for p in parts)
    )


def _few_shot(
    kind: str, classes: Callable[[Any, str], Classes], root: Path, download: bool
) -> ImageSet:
    dataset = getattr(import_learn2learn("vision.datasets", kind), kind)
    modes = {"train": "train", "val": "validation", "test": "test"}
    return from_class_split(
        {
            part: classes(dataset(str(root), mode, download=download), part)
            for part, mode in modes.items()
        }
    )


def _mini_imagenet_classes(dataset: Any, part: str) -> Classes:
    pixels = dataset.data["image_data"]
    return {name: [pixels[i] for i in rows] for name, rows in dataset.data["class_dict"].items()}


def _numbered_classes(dataset: Any, part: str) -> Classes:
    # tiered-ImageNet's numbers start again in each part.
    return _group((f"{part}/{label:03d}" for label in dataset.labels), dataset.images)


def _folder_classes(dataset: Any, part: str) -> Classes:
    return _group_files((dataset.classes[label], path) for path, label in dataset.samples)


def _cub(root: Path, download: bool) -> ImageSet:
    folder = root / "cubirds200" / "CUB_200_2011"
    if not folder.exists():
        import_learn2learn("vision.datasets", "CUBirds200").CUBirds200(str(root), download=download)
    return _read_cub(folder)


def _read_cub(place: Path) -> ImageSet:
    """CUB's archive, unpacked anywhere under `place`, with its images cropped to the birds.

    It is read by its own lists: learn2learn's loader trips on stray files and on Windows's paths.
    """
    folder = min((file.parent for file in place.rglob("bounding_boxes.txt")), default=None)
    if folder is None:
        images = read_images(place)
        warnings.warn(
            f"{place} has no bounding_boxes.txt, so CUB's images are not cropped to the birds as "
            "in the published tables. Unpack the whole of CUB_200_2011.tgz there.",
            stacklevel=2,
        )
        return images
    names, corners = (
        dict(line.split(maxsplit=1) for line in (folder / file).read_text().strip().splitlines())
        for file in ("images.txt", "bounding_boxes.txt")
    )
    boxes: dict[Any, tuple[int, int, int, int]] = {}
    for number, name in names.items():
        left, top, width, height = (int(float(value)) for value in corners[number].split())
        boxes[folder / "images" / name] = left, top, left + width, top + height
    images = from_classes(_group_files((path.parent.name, path) for path in boxes))
    return replace(images, boxes=[boxes[path] for path in images.sources])


def _omniglot(root: Path, download: bool) -> ImageSet:
    from torchvision.datasets import Omniglot

    # torchvision insists on the archives, even when their images are all there.
    folder = root / Omniglot.folder
    for part in ("background", "evaluation"):
        if not (folder / f"images_{part}").is_dir():
            Omniglot(root, background=part == "background", download=download)
    return read_images(folder)


def _prescribe(name: str, images: ImageSet) -> ImageSet:
    """Add the class split of the data sets whose files carry none."""
    if images.split is not None:
        return images
    if name == "cub":
        # Its folders are named as in 001.Black_footed_Albatross, so they sort by number.
        numbers = range(1, len(images.class_names) + 1)
        parts = torch.tensor([(n in _CUB_VALIDATION) + 2 * (n in _CUB_TEST) for n in numbers])
        return _split_by(images, parts)
    if name == "omniglot":
        alphabets = [class_name.rpartition("/")[0] for class_name in images.class_names]
        background = sorted({a for a in alphabets if a.startswith("images_background/")})
        # Every sixth background alphabet validates.
        part_of = {alphabet: int(place % 6 == 0) for place, alphabet in enumerate(background)}
        return _split_by(images, torch.tensor([part_of.get(alphabet, 2) for alphabet in alphabets]))
    return images


def _split_by(images: ImageSet, parts: torch.Tensor) -> ImageSet:
    """`parts` has 0, 1 or 2 for each class: train, val or test."""
    split = ClassSplit(*((parts == part).nonzero()[:, 0].tolist() for part in range(3)))
    return replace(images, split=split if all(split) else None)


class _Source(NamedTuple):
    load: Callable[[Path, bool], ImageSet]
    pattern: str  # of all that its download puts in the root

    def files(self, root: Path) -> set[Path]:
        return {path for top in root.glob(self.pattern) for path in (top, *top.rglob("*"))}


_SOURCES = {
    "cifar10": _Source(partial(_cifar, "CIFAR10"), "cifar-10-*"),
    "cifar100": _Source(partial(_cifar, "CIFAR100"), "cifar-100-*"),
    "tiny-imagenet": _Source(_tiny_imagenet, "tiny-imagenet-200*"),
    "mini-imagenet": _Source(
        partial(_few_shot, "MiniImagenet", _mini_imagenet_classes), "mini-imagenet-cache-*"
    ),
    "tiered-imagenet": _Source(
        partial(_few_shot, "TieredImagenet", _numbered_classes), "tiered[-_]imagenet*"
    ),
    "cifar-fs": _Source(partial(_few_shot, "CIFARFS", _folder_classes), "cifarfs*"),
    "fc100": _Source(partial(_few_shot, "FC100", _numbered_classes), "[Ff][Cc]100[._]*"),
    "cub": _Source(_cub, "cubirds200"),
    "omniglot": _Source(_omniglot, "omniglot-py"),
}
KNOWN = tuple(_SOURCES)
