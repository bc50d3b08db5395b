"""The demo, features of images, and a picture of features."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from hdfa_plugins.cli import options as o


def demo(
    out: Annotated[Path, Option(help="Where to save the accuracy curves.")] = Path("hdfa-demo.png"),
    seed: o.Seed = 0,
) -> None:
    """See the plugin, an episode's head and the classifier, each beside its baseline."""
    from hdfa_plugins import plots
    from hdfa_plugins.experiments.demo import run_demo
    from hdfa_plugins.experiments.report import check_figure_path, save_figure

    o.check_outputs(out)
    check_figure_path(out)
    save_figure(plots.accuracy(*run_demo(seed, print)), out)
    print(f"\nThe stream's accuracy curves are in {out}")


def features(
    images: Annotated[str, Argument(help="A folder of class folders, or a data set's name.")],
    backbone: o.Backbone = None,
    out: Annotated[Path, Option(help="The feature file to write.")] = Path("features.npz"),
    size: o.Size = None,
    batch_size: Annotated[int, Option(min=1)] = 64,
    device: o.Device = None,
    cache: o.Cache = o.CACHE,
) -> None:
    """Run images through a pretrained backbone, and save their features."""
    from hdfa_plugins.data import ImageSet, open_data, write_features
    from hdfa_plugins.service.extraction import extract_features

    o.check_outputs(out, inputs=[images, backbone])
    target, source = o.parse_device(device), open_data(images, cache)
    if not isinstance(source, ImageSet):
        raise ValueError(f"{images} holds features already. Give a folder of class folders.")
    name = backbone or o.BACKBONE
    found = extract_features(source, name, size=size, batch_size=batch_size, device=target)
    write_features(out, found)
    print(f"Wrote {len(found.labels):,} features of {len(found.class_names):,} classes to {out}")


def plot(
    data: Annotated[Path, Argument(help="A feature file.")],
    out: Annotated[Path, Option(help="The picture to write.")] = Path("disk.png"),
    classes: Annotated[
        list[str] | None, Option("--class", help="A class to show; repeat it.")
    ] = None,
    projection: Literal["co-sne", "mds", "t-sne"] = "co-sne",
    seed: o.Seed = 0,
) -> None:
    """Draw real, augmented and synthetic-class features on the Poincaré disk."""
    from hdfa_plugins.data.sources import open_features
    from hdfa_plugins.experiments.report import check_figure_path, disk_figure, save_figure

    o.check_outputs(out, inputs=[data])
    check_figure_path(out)
    save_figure(disk_figure(open_features(data)[0], classes, projection, seed), out)
    print(f"Wrote {out}")
