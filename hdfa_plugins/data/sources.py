"""Telling what a command's DATA argument is."""

import re
from pathlib import Path

from hdfa_plugins.data.checks import StrPath
from hdfa_plugins.data.features import FeatureSet, read_features
from hdfa_plugins.data.folders import read_images
from hdfa_plugins.data.images import ImageSet
from hdfa_plugins.data.known import KNOWN, load_known
from hdfa_plugins.data.zero_shot import FEATURES_FILE, SPLITS_FILE, ZeroShotSet, read_xlsa17


def open_data(
    source: StrPath, root: StrPath, *, download: bool = True
) -> FeatureSet | ImageSet | ZeroShotSet:
    """Open a feature file, an xlsa17 folder, a folder of images, or a data set kept under `root`.

    A path that exists wins over a data set of the same name.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        is_xlsa17 = (path / SPLITS_FILE).exists() or (path / FEATURES_FILE).exists()
        return read_xlsa17(path) if is_xlsa17 else read_images(path)
    if path.exists():
        is_xlsa17 = path.name in (SPLITS_FILE, FEATURES_FILE)
        return read_xlsa17(path.parent) if is_xlsa17 else read_features(path)
    for name in KNOWN:
        if name.replace("-", "") == re.sub("[-_ ]", "", str(source).lower()):
            return load_known(name, root, download=download)
    raise FileNotFoundError(
        f"{source} does not exist. Give a feature file (.npz), a folder of class folders, an "
        f"xlsa17 folder, or one of {', '.join(KNOWN)}."
    )
