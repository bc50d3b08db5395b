"""Published data sets, through torchvision, Avalanche and learn2learn."""

import importlib
import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from hdfa_plugins.data.checks import StrPath
from hdfa_plugins.data.folders import (
    Classes,
    from_class_split,
    from_classes,
    is_image,
    read_images,
)
from hdfa_plugins.data.images import ImageSet
from hdfa_plugins.data.splits import ClassSplit


def load_known(name: str, root: StrPath, *, download: bool = True) -> ImageSet:
    """Load a data set from under `root`, downloading it if need be.

    A folder of class folders at `root/name` stands in for the published files.
    """
    if name not in _LOADERS:
        raise ValueError(f"There is no data set {name!r}. Choose from {', '.join(KNOWN)}.")
    root = Path(root).expanduser()
    local = root / name
    # learn2learn keeps tiered-ImageNet's pickles in a folder of this name too.
    if local.is_dir() and any(is_image(path.name) for path in local.rglob("*")):
        return _prescribe(name, read_images(local))
    root.mkdir(parents=True, exist_ok=True)
    try:
        with redirect_stdout(sys.stderr):
            return _prescribe(name, _LOADERS[name](root, download))
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise OSError(
            f"{name} could not be loaded from {root} ({type(error).__name__}: {error}). Delete any "
            f"partial download there and try again online, or put class folders in {local}."
        ) from error


def import_learn2learn(module: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(f"learn2learn.{module}")
    except ImportError as error:
        raise ImportError(
            f"{needed_for} needs learn2learn. Install it with:\n    pip install --no-deps "
            "learn2learn==0.2.0 gym cloudpickle -C--build-option=build_ext"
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
    """Read by its own lists: learn2learn's loader trips on stray files and on Windows's paths."""
    folder = root / "cubirds200" / "CUB_200_2011"
    if not folder.exists():
        import_learn2learn("vision.datasets", "CUBirds200").CUBirds200(str(root), download=download)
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
    labels = list(range(len(images.class_names)))
    if name == "cub":
        return replace(images, split=ClassSplit(labels[::2], labels[1::4], labels[3::4]))
    if name == "omniglot":
        alphabets = [class_name.rpartition("/")[0] for class_name in images.class_names]
        background = sorted({a for a in alphabets if a.startswith("images_background/")})
        # 0, 1 and 2 stand for train, val and test. Every sixth background alphabet validates.
        part_of = {alphabet: int(place % 6 == 0) for place, alphabet in enumerate(background)}
        parts = torch.tensor([part_of.get(alphabet, 2) for alphabet in alphabets])
        split = ClassSplit(*((parts == part).nonzero()[:, 0].tolist() for part in range(3)))
        return replace(images, split=split if all(split) else None)
    return images


_LOADERS: dict[str, Callable[[Path, bool], ImageSet]] = {
    "cifar10": partial(_cifar, "CIFAR10"),
    "cifar100": partial(_cifar, "CIFAR100"),
    "tiny-imagenet": _tiny_imagenet,
    "mini-imagenet": partial(_few_shot, "MiniImagenet", _mini_imagenet_classes),
    "tiered-imagenet": partial(_few_shot, "TieredImagenet", _numbered_classes),
    "cifar-fs": partial(_few_shot, "CIFARFS", _folder_classes),
    "fc100": partial(_few_shot, "FC100", _numbered_classes),
    "cub": _cub,
    "omniglot": _omniglot,
}
KNOWN = tuple(_LOADERS)
