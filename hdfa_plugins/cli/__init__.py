"""The `hdfa` command. Each command imports what it needs, so that `--help` stays quick."""

import io
import logging
import sys

import typer

from hdfa_plugins.cli import classifiers, experiments, tools

app = typer.Typer(
    help="Hyperbolic Dual Feature Augmentation: learn classes from few examples, as they arrive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Drawing the help with Rich would double its time.
)
for command in (
    tools.demo,
    classifiers.fit,
    classifiers.predict,
    classifiers.evaluate,
    classifiers.classes,
    classifiers.export,
    tools.features,
    tools.plot,
    experiments.cil,
    experiments.fewshot,
    experiments.openset,
    experiments.zeroshot,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A console may lack a name's letters.
    log = logging.getLogger("hdfa_plugins.progress")  # which takes the place of bars in a file
    handler, level = logging.StreamHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="hdfa")
    except (ValueError, OSError, ImportError, FloatingPointError, MemoryError) as error:
        sys.exit(f"Error: {str(error) or 'There is not enough memory.'}")
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
