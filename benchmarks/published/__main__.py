"""python -m benchmarks.published TABLE --recipe small|paper|strong --data ROOT"""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from benchmarks.pages import section
from benchmarks.published.comparison import choose_cells, compare, markdown
from benchmarks.published.needs import listing
from benchmarks.published.runs import Plan
from benchmarks.published.tables import TABLES
from hdfa_plugins._support.atomic import atomic_path

TableName = StrEnum("TableName", list(TABLES))  # type: ignore[misc]
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Recipe(StrEnum):
    small = "small"
    paper = "paper"
    strong = "strong"


@app.command()
def main(
    table: TableName,
    recipe: Annotated[Recipe, Option(help="For a CPU, the paper's, or our best.")] = Recipe.small,
    data: Annotated[Path, Option(help="The folder that holds the data sets.")] = Path(
        ".cache/data"
    ),
    only: Annotated[str, Option(help="Words that a cell must have, as in cifar100,B50-S5.")] = "",
    methods: Annotated[str, Option(help="In place of the table's own, as in replay,hdfa.")] = "",
    weights: Annotated[
        Path | None, Option(help="The backbone, already trained on the base classes.")
    ] = None,
    seed: int = 0,
    seeds: Annotated[int, Option(min=1, help="Average so many, from --seed on.")] = 1,
    device: Annotated[str, Option(help="By default a GPU, if there is one.")] = "",
    cache: Annotated[Path, Option(help="Checkpoints and finished runs.")] = Path(".cache/runs"),
    download: Annotated[bool, Option(help="Fetch the data sets that are not there.")] = True,
    trial: Annotated[bool, Option("--trial", help="A step or two, to check the set-up.")] = False,
    out: Annotated[Path | None, Option(help="Write the table to this file too.")] = None,
    cells: Annotated[
        bool, Option("--list", help="Run nothing, and list the cells' needs.")
    ] = False,
) -> None:
    """Run a table of the HDFA paper, and print our figures beside the published ones."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if recipe != "small" and device == "cpu" and not trial:
        print(f"The {recipe} recipe is meant for a GPU, and this run is on a CPU.", file=sys.stderr)
    folders = data.expanduser(), cache.expanduser()
    plan = Plan(recipe.value, *folders, seed, device, download, trial, weights)
    try:
        if cells:
            print(listing(choose_cells(table.value, plan.recipe, _words(only)), plan))
            return
        rows = compare(table.value, plan, _words(only), _words(methods), seeds)
        used = f"seed {seed}" if seeds == 1 else f"the mean of {seeds} seeds"
        title = f"{table.value}: {recipe.value} recipe, {used}, {device}"
        print(text := section(title, markdown(rows)))
        if out:
            with atomic_path(out) as scratch:
                scratch.write_text(text, encoding="utf-8")
    except (ValueError, OSError, ImportError, MemoryError, FloatingPointError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(1) from error


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


if __name__ == "__main__":
    app()
