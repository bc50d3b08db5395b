"""Commands for a user's own images: features, a saved classifier, its predictions, a picture."""

import csv
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import numpy as np
from typer import Argument, Option

from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.cli import options as o
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.tasks.incremental.hdfa import HDFA

if TYPE_CHECKING:
    from hdfa_plugins.data import FeatureSet

_BACKBONE = "resnet18.a1_in1k"


class Projection(StrEnum):
    cosne = "co-sne"
    mds = "mds"
    tsne = "t-sne"


def features(
    images: Annotated[str, Argument(help="A folder of class folders, or a data set's name.")],
    backbone: o.Backbone = _BACKBONE,
    out: Annotated[Path, Option(help="The feature file to write.")] = Path("features.npz"),
    size: o.Size = None,
    batch_size: Annotated[int, Option(min=1)] = 64,
    device: o.Device = None,
    cache: o.Cache = o.CACHE,
) -> None:
    """Run images through a pretrained backbone, and save their features."""
    from hdfa_plugins.data import ImageSet, open_data, write_features
    from hdfa_plugins.experiments.extraction import extract_features

    o.check_outputs(out)
    target, source = o.parse_device(device), open_data(images, cache)
    if not isinstance(source, ImageSet):
        raise ValueError(f"{images} holds features already. Give a folder of class folders.")
    found = extract_features(source, backbone, size=size, batch_size=batch_size, device=target)
    write_features(out, found)
    print(f"Wrote {len(found.labels):,} features of {len(found.class_names):,} classes to {out}")


def fit(
    data: o.Data,
    out: Annotated[Path, Option(help="The classifier to write.")] = Path("classifier.safetensors"),
    add_to: Annotated[Path | None, Option(help="A saved classifier to go on from.")] = None,
    backbone: o.Backbone = _BACKBONE,
    size: o.Size = None,
    changes: o.Changes = None,
    device: o.Device = None,
    cache: o.Cache = o.CACHE,
) -> None:
    """Fit a classifier to the training images or features, or add their classes to a saved one."""
    from hdfa_plugins.data import ImageSet, open_data

    o.check_outputs(out)
    if add_to and (changes or size or backbone != _BACKBONE):
        raise ValueError("--add-to keeps the saved backbone and settings. Leave the others out.")
    model = HDFA.load(add_to) if add_to else HDFA(Settings(**o.parse_changes(changes)))
    source = open_data(data, cache)
    if isinstance(source, ImageSet) and not add_to:
        model.notes = {"backbone": backbone, "size": size}
    found = _features_for(model, source, device)
    rows = slice(None) if found.is_train is None else found.is_train
    model.add_classes(found.features[rows], np.array(found.class_names)[found.labels[rows].numpy()])
    model.save(out)
    print(f"Wrote a classifier of {len(model.classes):,} classes to {out}")


def predict(
    classifier: Annotated[Path, Argument(help="What `hdfa fit` or HDFA.save wrote.")],
    data: Annotated[Path, Argument(help="An image, a folder of images, or a feature file.")],
    out: Annotated[Path | None, Option(help="Write the CSV here, not to the screen.")] = None,
    device: o.Device = None,
) -> None:
    """Give each image or feature its most probable class, as CSV."""
    from hdfa_plugins.data import ImageSet, list_images, read_features

    o.check_outputs(out)
    model, paths = HDFA.load(classifier), None
    if data.suffix.lower() != ".npz":
        paths = [data] if data.is_file() else list_images(data)
    source = read_features(data) if paths is None else ImageSet.unlabelled(paths)
    probabilities = model.predict_proba(_features_for(model, source, device).features)
    classes = model.classes

    def write(file: TextIO) -> None:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["input", "class", "probability"])
        for name, row in zip(paths or range(len(probabilities)), probabilities, strict=True):
            writer.writerow([_as_text(name), _as_text(classes[row.argmax()]), f"{row.max():.4f}"])

    if out is None:
        return write(sys.stdout)
    with atomic_path(out) as scratch, scratch.open("w", encoding="utf-8") as file:
        return write(file)


def plot(
    data: Annotated[Path, Argument(help="A feature file.")],
    out: Annotated[Path, Option(help="The picture to write.")] = Path("disk.png"),
    classes: Annotated[
        list[str] | None, Option("--class", help="A class to show; repeat it.")
    ] = None,
    projection: Projection = Projection.cosne,
    seed: o.Seed = 0,
) -> None:
    """Draw real, augmented and synthetic-class features on the Poincaré disk."""
    from hdfa_plugins.data import read_features
    from hdfa_plugins.experiments.pictures import check_figure_path, disk_figure, save_figure

    o.check_outputs(out)
    check_figure_path(out)
    save_figure(disk_figure(read_features(data), classes, projection.value, seed), out)
    print(f"Wrote {out}")


def _features_for(model: HDFA, source: object, device: str | None) -> "FeatureSet":
    from hdfa_plugins.data import FeatureSet, ImageSet
    from hdfa_plugins.experiments.extraction import extract_features

    if isinstance(source, FeatureSet):
        return source
    if not isinstance(source, ImageSet):
        raise ValueError("An xlsa17 folder serves `hdfa zeroshot`. Give images or a feature file.")
    if "backbone" not in model.notes:
        raise ValueError(
            "This classifier was fitted to features, so it knows no backbone for images. "
            "Run `hdfa features` with the backbone that made them, and give that file."
        )
    notes = model.notes
    return extract_features(
        source, notes["backbone"], size=notes["size"], device=o.parse_device(device)
    )


def _as_text(value: object) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    text = str(value)
    return f"'{text}" if not isinstance(value, int) and text.startswith(tuple("=+-@\t\r")) else text
