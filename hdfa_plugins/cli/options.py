"""Options that commands share, and the checks that run before any work does."""

import json
import os
from collections.abc import Collection, Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from hdfa_plugins.core.settings import Settings

if TYPE_CHECKING:
    import torch

CACHE = Path(".cache")
# Of six timm models, this was the most accurate from 5 images a class, on CIFAR-100 and Omniglot.
BACKBONE = "vit_small_patch16_224.augreg_in21k_ft_in1k"

Data = Annotated[
    str,
    Argument(
        help="A feature file, a folder of class folders, a data set's name, or a folder of Xian "
        "et al.'s zero-shot files (xlsa17)."
    ),
]
Methods = Annotated[
    str | None, Option(help="Comma-separated methods. If left out, all but the paper's ablations.")
]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Seeds training and sampling.")]
Json = Annotated[Path | None, Option("--json", help="Write settings, versions and results here.")]
Report = Annotated[Path | None, Option(help="Write one HTML page with the table and the plots.")]
Latex = Annotated[Path | None, Option(help="Write the table as LaTeX, for booktabs.")]
_RECIPE = Option(help="On images: the backbone and the schedule.")
Recipe = Annotated[Literal["small", "paper", "strong"], _RECIPE]
CilRecipe = Annotated[Literal["small", "paper", "strong", "pretrained"], _RECIPE]
Weights = Annotated[
    Path | None,
    Option(help="On images: the recipe's backbone, trained on the base classes."),
]
Size = Annotated[int | None, Option(min=8, help="On images: their size in pixels.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1... A GPU if there is one.")]
Cache = Annotated[Path, Option(help="Where data sets and trained networks are kept.")]
Changes = Annotated[
    list[str] | None,
    Option("--set", help="Change a setting of HDFA, as in rank=32. Baselines share exemplars."),
]
Split = Annotated[
    Path | None, Option(help="Class names under train, val and test, as JSON or CSV.")
]
Backbone = Annotated[
    str | None, Option(help="Any timm model, with its pretrained weights.", show_default=BACKBONE)
]
Classifier = Annotated[Path, Argument(help="What `hdfa fit` or HDFA.save wrote.")]
Labels = Annotated[
    Path | None, Option(help="The labels, as .npy or a line each, if DATA lacks them.")
]
LabelColumn = Annotated[str | None, Option(help="In a table: the heading of the labels.")]
Ignore = Annotated[list[str] | None, Option(help="In a table: a column to leave out; repeat it.")]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether a table's first row is a heading.")
]


def parse_changes(pairs: list[str] | None) -> dict[str, Any]:
    changes, names = {}, [field.name for field in fields(Settings)]
    for pair in pairs or ():
        name, _, text = pair.partition("=")
        if name not in names:
            raise ValueError(f"There is no setting {name!r}. Choose from {', '.join(names)}.")
        try:
            changes[name] = json.loads(text.lower())
        except json.JSONDecodeError:
            changes[name] = text
    Settings(**changes)
    return changes


def parse_comparison(
    task: str, text: str | None, known: Collection[str], pairs: list[str] | None
) -> tuple[list[str], dict[str, Any]]:
    """The methods, and the changes to HDFA's settings."""
    from hdfa_plugins.experiments.results import check_methods
    from hdfa_plugins.experiments.variants import ON_REQUEST, check_changes

    names = [name for name in known if name not in ON_REQUEST]
    if text is not None:
        names = text.lower().replace("_", "-").replace(",", " ").split()
    check_methods(names, known)
    check_changes(task, names, changes := parse_changes(pairs))
    return list(dict.fromkeys(names)), changes


def parse_device(name: str | None) -> "torch.device":
    import torch

    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"The device {name} cannot be used ({error}). Try --device cpu."
        ) from error


def check_outputs(*paths: Path | None, inputs: Iterable[str | Path | None] = ()) -> None:
    """A long run must not end by finding that it cannot write, or by replacing what it read."""
    outputs = [path for path in paths if path is not None]
    sources = [Path(str(i).removeprefix("local-dir:")).expanduser() for i in inputs if i]
    for k, path in enumerate(outputs):
        if path.exists() and not (path.is_file() or path.is_dir()):
            continue  # A pipe or a device is written into.
        target = path.resolve()
        folder = (
            next(parent for parent in target.parents if parent.exists()) if target.name else path
        )
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(
                f"{path} cannot be written. Name a file in a folder that you can write to."
            )
        if any(target == other.resolve() for other in outputs[:k]):
            raise ValueError(f"{path} is named for two outputs. Give each its own file.")
        if path.exists() and any(_is_read(path, source) for source in sources):
            raise ValueError(
                f"{path} is an input of this command, and would be replaced. Name another file."
            )


def _is_read(path: Path, source: Path) -> bool:
    from hdfa_plugins.data.folders import is_image

    if source.suffix == ".mat":  # It stands for its folder.
        source = source.parent
    if not source.is_dir():
        return source.exists() and path.samefile(source)
    own = {"train.csv", "val.csv", "test.csv"}  # a folder of splits
    own |= {"model.safetensors", "config.json"} if (source / "config.json").exists() else set()
    return any(
        (is_image(p.name) or p.suffix == ".mat" or p.name.lower() in own)
        and source.resolve() in p.parent.resolve().joinpath(p.name).parents
        for p in (path, path.resolve())
    )
