"""Telling what a command's DATA argument is."""

import re
from collections.abc import Sequence
from pathlib import Path

from hdfa_plugins.data.checks import StrPath
from hdfa_plugins.data.feature_tables import (
    TABLE_SUFFIXES,
    read_array,
    read_feature_table,
    read_labels,
)
from hdfa_plugins.data.features import FeatureSet, read_features
from hdfa_plugins.data.folders import read_images
from hdfa_plugins.data.images import ImageSet
from hdfa_plugins.data.known import KNOWN, load_known
from hdfa_plugins.data.zero_shot import FEATURES_FILE, SPLITS_FILE, ZeroShotSet, read_xlsa17

FEATURE_SUFFIXES = (".npz", ".npy", *TABLE_SUFFIXES)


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
        return read_xlsa17(path.parent) if is_xlsa17 else open_features(path)
    for name in KNOWN:
        if name.replace("-", "") == re.sub("[-_ ]", "", str(source).lower()):
            return load_known(name, root, download=download)
    raise FileNotFoundError(
        f"{source} does not exist. Give a feature file (.npz, .npy or .csv), a folder of class "
        f"folders, an xlsa17 folder, or one of {', '.join(KNOWN)}."
    )


def open_features(
    path: Path,
    *,
    need_labels: bool = True,
    exact: bool = False,
    labels: Path | None = None,
    label_column: str | None = None,
    columns: Sequence[str] | None = None,
) -> FeatureSet:
    """Features in any of their formats, with `labels` from another file if that is given."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        found = read_feature_table(path, exact, label_column, columns)
    elif label_column is not None:
        raise ValueError(f"{path} is not a table, so it has no columns. Leave --label-column out.")
    elif path.suffix.lower() == ".npy":
        found = read_array(path, exact)
    else:
        found = read_features(path, need_labels=need_labels and not labels, exact=exact)
    found = found.with_labels(read_labels(labels)) if labels else found
    if need_labels and not found.class_names:
        raise ValueError(
            f"{path} has no labels. Give a table a column named label, or save an .npz with "
            "features and labels. `fit` and `evaluate` also take --label-column and --labels."
        )
    return found
