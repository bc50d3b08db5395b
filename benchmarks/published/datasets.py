"""The published data sets, from under one root."""

from pathlib import Path

import numpy as np
import torch
from scipy.io import loadmat
from torch import Tensor

from hdfa_plugins.core.batched import places_in_class
from hdfa_plugins.data import ClassSplit, ImageSet, ZeroShotSet, read_xlsa17
from hdfa_plugins.data.zero_shot import FEATURES_FILE
from hdfa_plugins.experiments.fingerprints import fingerprint

XLSA17 = Path("xlsa17/data/CUB")  # as Xian et al.'s archive unpacks
_TRIAL_CLASSES, _TRIAL_PART, _TRIAL_IMAGES = 8, 6, 6


def identity(data: ImageSet | ZeroShotSet) -> str:
    """Tells one copy of a data set from another, without decoding all its images."""
    if isinstance(data, ZeroShotSet):
        return fingerprint(*vars(data).values())
    some = data.decode(8, torch.linspace(0, len(data) - 1, min(len(data), 32)).long())
    return fingerprint(data.labels, data.class_names, data.is_train, data.split, data.boxes, some)


def first_of_each(groups: Tensor, count: int) -> Tensor:
    """Mark the first `count` rows of each group."""
    return torch.from_numpy(places_in_class(groups.numpy()) < count)


def few(images: ImageSet) -> ImageSet:
    """A few images of a few classes, for a trial."""
    split, classes = None, list(range(len(images.class_names)))[:_TRIAL_CLASSES]
    if images.split:
        parts = [part[:_TRIAL_PART] for part in images.split]
        classes = sorted(label for part in parts for label in part)
        split = ClassSplit(*([classes.index(label) for label in part] for part in parts))
    groups = images.labels if images.is_train is None else 2 * images.labels + images.is_train
    kept = torch.isin(images.labels, torch.tensor(classes)) & first_of_each(groups, _TRIAL_IMAGES)
    rows = kept.nonzero()[:, 0].tolist()
    return ImageSet(
        [images.sources[row] for row in rows],
        images.labels[rows].unique(return_inverse=True)[1],
        tuple(images.class_names[label] for label in classes),
        None if images.is_train is None else images.is_train[rows],
        split,
        images.boxes and [images.boxes[row] for row in rows],
    )


def zero_shot_cub(root: Path) -> ZeroShotSet:
    if not (root / XLSA17).is_dir():
        raise FileNotFoundError(
            f"{root / XLSA17} does not exist. Unpack xlsa17.zip of Xian et al. (2017) in {root}."
        )
    return read_xlsa17(root / XLSA17)


def in_xlsa17_order(cub: ImageSet, data: ZeroShotSet, root: Path) -> ImageSet:
    """CUB's uncropped images, one for each row of `data`."""
    path = root / XLSA17 / FEATURES_FILE
    listed = loadmat(path, variable_names=["image_files"]).get("image_files")
    if listed is None:
        raise ValueError(f"{path} lacks 'image_files', which ties its rows to CUB's images.")
    names = [Path(str(np.squeeze(name))).name for name in listed.ravel()]
    files = {source.name: source for source in cub.sources if isinstance(source, Path)}
    if missing := [name for name in names if name not in files]:
        raise FileNotFoundError(
            f"{path} lists {len(missing)} images that CUB lacks, such as {missing[0]}. Use the "
            "whole of CUB-200-2011."
        )
    sources = [files[name] for name in names]
    return ImageSet(sources, data.labels, data.class_names)
