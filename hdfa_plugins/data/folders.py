"""Folders of images.

Each innermost folder is a class, named by its path. Beside `train/`, a folder `test/` or else
`val/` holds the test images. Where all three have the same classes, `val` joins the training
images, and where they share none, they are a class split. Names such as `training_set/` serve too.
Hidden files, other kinds of file and images beside the class folders are skipped.
"""

import os
import re
from itertools import combinations
from pathlib import Path

import torch

from hdfa_plugins._support.messages import some
from hdfa_plugins.data.checks import NameIndex, StrPath, plain, reading, tidy
from hdfa_plugins.data.images import ImageSet
from hdfa_plugins.data.splits import PARTS, resolve_split

# HEIC is here so that a phone's photos, which Pillow cannot read, are named and not skipped.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm"),
}

_PART = re.compile(rf"(.+_)?({'|'.join(PARTS)})(_?(set|data|dataset|images|imgs|split))?")
# The images in each folder that has any, under the names of the folders that lead to it.
Tree = dict[tuple[str, ...], list[Path]]
# The images of each class, under its name.
Classes = dict[str, list]


def list_images(path: StrPath) -> list[Path]:
    """List the images at any depth of a folder, in order of name. A file lists itself."""
    with reading(path) as source:
        if source.is_file():
            return [source]
        return [image for images in _tree(source).values() for image in images]


def read_images(folder: StrPath) -> ImageSet:
    """Read a folder of class folders, or one that has them under train, val and test."""
    with reading(folder) as source:
        tree = _tree(source)
        # Images beside the class folders, such as a preview, belong to no class.
        tree.pop((), None)
        if not tree:
            raise ValueError("the images are not in class folders. Make a folder for each class.")
        while len({key[0] for key in tree}) == 1 and all(len(key) > 1 for key in tree):
            tree = {key[1:]: images for key, images in tree.items()}
        tops = {key[0]: PARTS.get(key[0].lower()) for key in tree}
        matches = {top: match for top in tops if (match := _PART.fullmatch(plain(top)))}
        # One folder called train may be a class, but not beside only test or training_set.
        if only_parts := len(matches) == len(tops) > 1:
            tops = {top: PARTS[match[2]] for top, match in matches.items()}
        if "train" not in tops.values() or not (only_parts or any(len(key) > 1 for key in tree)):
            return from_classes(_classes(tree))
        if None in tops.values() or len(set(tops.values())) < len(tops):
            raise ValueError(
                f"there are images in {some(tops)}. Keep one folder each of train, val and test, "
                "and move the others away."
            )
        if loose := [key[0] for key in tree if len(key) == 1]:
            raise ValueError(
                f"{some(loose)} has images outside any class folder. Move them into one, or away."
            )
        return _from_parts(
            {
                str(part): _classes({key[1:]: tree[key] for key in tree if key[0] == top})
                for top, part in tops.items()
            }
        )


def from_classes(train: Classes, test: Classes | None = None) -> ImageSet:
    """Number the classes in order of name. The `test` images, if any, come last."""
    names = sorted(train)
    groups = [
        (label, part[name])
        for part in (train, test or {})
        for label, name in enumerate(names)
        if name in part
    ]
    sources = [image for _, images in groups for image in images]
    labels = torch.tensor([label for label, images in groups for _ in images])
    is_train = torch.arange(len(sources)) < sum(map(len, train.values())) if test else None
    return ImageSet(sources, labels, tuple(names), is_train)


def from_class_split(parts: dict[str, Classes]) -> ImageSet:
    """Join the parts train, val and test, which have no class in common."""
    whole = from_classes({name: part[name] for part in parts.values() for name in part})
    entries = [(part, name) for part, classes in parts.items() for name in classes]
    split = resolve_split(entries, NameIndex(whole.class_names))
    return ImageSet(whole.sources, whole.labels, whole.class_names, split=split)


def _from_parts(parts: dict[str, Classes]) -> ImageSet:
    train, val, test = (parts.get(part, {}) for part in ("train", "val", "test"))
    if val and test and not any(a.keys() & b.keys() for a, b in combinations(parts.values(), 2)):
        return from_class_split(parts)
    if new := sorted((val.keys() | test.keys()) - train.keys()):
        shared = sorted(n for a, b in combinations(parts.values(), 2) for n in a.keys() & b.keys())
        raise ValueError(
            f"train lacks the classes {some(new)}, and the folders share {some(shared)}. Either "
            "put every class in train, or give train, val and test no class in common."
        )
    if val and test:
        train = {name: images + val.get(name, []) for name, images in train.items()}
    return from_classes(train, test or val)


def _classes(tree: Tree) -> Classes:
    """Make a class of each folder that holds images, named by its path."""
    parents = {key[:depth] for key in tree for depth in range(1, len(key))}
    if mixed := ["/".join(key) for key in tree if key in parents]:
        raise ValueError(
            f"{some(mixed)} holds both images and folders of images, so it is unclear which are "
            "the classes. Move the images into one or the other."
        )
    # As in Tiny-ImageNet's n01443537/images.
    wrapped = all(len(key) > 1 and key[-1].lower() == "images" for key in tree)
    return {"/".join(key[:-1] if wrapped else key): images for key, images in tree.items()}


def _tree(root: Path) -> Tree:
    def refuse(error: OSError) -> None:
        raise error

    tree: Tree = {}
    for name, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(name)
        # A link back to a folder on the way here would be followed for ever.
        if here != root and here.is_symlink() and here.resolve() in map(Path.resolve, here.parents):
            folders.clear()
            continue
        folders[:] = sorted(folder for folder in folders if not _is_hidden(folder))
        if images := [here / file for file in sorted(files) if is_image(file)]:
            tree.setdefault(tuple(map(tidy, here.relative_to(root).parts)), []).extend(images)
    if not tree:
        raise ValueError("there are no images here. JPEG, PNG, WebP, BMP, GIF and TIFF are read.")
    return tree


def is_image(name: str) -> bool:
    return not _is_hidden(name) and name[name.rfind(".") :].lower() in _SUFFIXES


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
