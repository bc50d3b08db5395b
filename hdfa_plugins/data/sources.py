"""Telling what a command's DATA argument is."""

import re
from pathlib import Path

import numpy as np

from hdfa_plugins.data.checks import StrPath, reading
from hdfa_plugins.data.feature_tables import Layout, read_feature_table, read_labels
from hdfa_plugins.data.features import FeatureSet, read_features, unlabelled
from hdfa_plugins.data.folders import read_images
from hdfa_plugins.data.images import ImageSet
from hdfa_plugins.data.known import KNOWN, load_known
from hdfa_plugins.data.zero_shot import FEATURES_FILE, SPLITS_FILE, ZeroShotSet, read_xlsa17

_TABLES = (".csv", ".tsv", ".txt")
FEATURE_SUFFIXES, _UNSAID = (".npz", ".npy", *_TABLES), Layout()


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
        return read_xlsa17(path.parent) if is_xlsa17 else open_features(path)[0]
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
    given: Layout = _UNSAID,
    known: Layout = _UNSAID,
) -> tuple[FeatureSet, Layout | None]:
    """Features in any of their formats, with `labels` from another file, and a table's layout."""
    layout, suffix = None, path.suffix.lower()
    if suffix in _TABLES:
        with reading(path) as source:
            found, layout = read_feature_table(source, exact, need_labels, given, known)
    elif given != _UNSAID:
        raise ValueError(f"{path} is not a table. Leave out --label-column, --ignore and --header.")
    elif suffix == ".npy":
        with reading(path) as source:
            found = unlabelled(_mapped(source), exact)
    else:
        found = read_features(path, need_labels=need_labels and not labels, exact=exact)
    if labels:
        with reading(labels) as source:
            is_array = source.suffix.lower() == ".npy"
            found = found.with_labels(
                np.array(_mapped(source)) if is_array else read_labels(source)
            )
    if need_labels and not found.class_names:
        raise ValueError(
            f"{path} has no labels. Give a table a column named label, or save an .npz with "
            "features and labels. `fit` and `evaluate` also take --label-column and --labels."
        )
    return found, layout


def _mapped(source: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(source, mode="c")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"this is not a whole .npy array of numbers or text ({error}). Write it again with "
            "numpy.save."
        ) from error
