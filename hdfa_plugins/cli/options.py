"""Options that commands share, and the checks that run before any work does."""

import json
import os
from collections.abc import Collection
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

from hdfa_plugins.method.settings import Settings

CACHE = Path(".cache")


class RecipeName(StrEnum):
    small = "small"
    paper = "paper"


class ReadoutName(StrEnum):
    distance = "distance"
    likelihood = "likelihood"


Data = Annotated[
    str,
    Argument(
        help="A feature file, a folder of class folders, an xlsa17 folder, or a data set's name."
    ),
]
Methods = Annotated[str | None, Option(help="Comma-separated methods. All of them if left out.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Seeds training and sampling.")]
Json = Annotated[Path | None, Option("--json", help="Write settings, versions and results here.")]
Report = Annotated[Path | None, Option(help="Write one HTML page with the table and the plots.")]
Recipe = Annotated[RecipeName, Option(help="On images: the backbone and the schedule.")]
Size = Annotated[int | None, Option(min=8, help="On images: their size in pixels.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1... A GPU if there is one.")]
Cache = Annotated[Path, Option(help="Where data sets and trained networks are kept.")]
Changes = Annotated[
    list[str] | None, Option("--set", help="Change one of HDFA's settings, as in pairs=0.")
]
Split = Annotated[
    Path | None, Option(help="Class names under train, val and test, as JSON or CSV.")
]
Backbone = Annotated[str, Option(help="Any timm model, with its pretrained weights.")]


def parse_methods(text: str | None, known: Collection[str]) -> list[str]:
    from hdfa_plugins.experiments.results import check_methods

    names = (
        list(known) if text is None else text.lower().replace("_", "-").replace(",", " ").split()
    )
    check_methods(names, known)
    return list(dict.fromkeys(names))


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


def parse_device(name: str | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"The device {name} cannot be used ({error}). Try --device cpu."
        ) from error


def check_outputs(*paths: Path | None) -> None:
    """A long run must not end by finding that it cannot write."""
    for path in filter(None, paths):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(
                f"{path} cannot be written. Name a file in a folder that you can write to."
            )
