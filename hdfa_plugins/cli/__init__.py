"""The `hdfa` command."""

import sys

import typer

from hdfa_plugins.cli import experiments, tools

app = typer.Typer(
    help="Hyperbolic Dual Feature Augmentation: learn classes from few examples, as they arrive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    experiments.demo,
    experiments.cil,
    experiments.fewshot,
    experiments.openset,
    experiments.zeroshot,
    tools.features,
    tools.fit,
    tools.predict,
    tools.plot,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="hdfa")
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        sys.exit(f"Error: {error}")
