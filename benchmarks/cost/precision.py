"""What bfloat16 saves in training the small recipe's network, and what it costs in accuracy."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.finished import once
from benchmarks.inputs import arguments, cifar_images
from benchmarks.pages import markdown, spread, write_page
from hdfa_plugins.data import read_images
from hdfa_plugins.experiments import training
from hdfa_plugins.experiments.fingerprints import fingerprint
from hdfa_plugins.experiments.incremental.recipes import RECIPES, base_network, run_incremental
from hdfa_plugins.experiments.incremental.streams import Stream, open_stream
from hdfa_plugins.experiments.results import Result

BASE, STEPS, RECIPE, CPU = 50, 5, RECIPES["small"], torch.device("cpu")
CACHE = Path(".cache/runs")


def run(stream: Stream, half: bool, seed: int) -> Result:
    """The seconds are those of one epoch on the base classes."""
    assert RECIPE.base is not None
    with nullcontext() if half else patch.object(training, "_CPU_BFLOAT16", ()):
        _, seconds = base_network(stream, RECIPE, seed, CPU, CACHE)
        (result,) = run_incremental(stream, RECIPE, ["hdfa"], seed=seed, cache=CACHE)
    return replace(result, seconds=seconds / RECIPE.base.epochs)


def main() -> None:
    args = arguments(__doc__, seeds=2)
    if not training.has_bfloat16(CPU):
        raise SystemExit("This CPU has no bfloat16, so the recipes use float32 on it.")
    stream = open_stream(read_images(cifar_images(args.data)), BASE, STEPS, size=RECIPE.size)
    data, rows, seconds = fingerprint(*vars(stream).values()), [], []
    for name, half in (("float32", False), ("bfloat16", True)):
        jobs = [(half, seed) for seed in range(args.seeds)]
        runs = [once(("precision", *job), partial(run, stream, *job), data) for job in jobs]
        keys = "seconds", "final_accuracy", "average_accuracy"
        rows.append([name, *(spread(scores[key] for scores in runs) for key in keys)])
        seconds.append(np.mean([scores["seconds"] for scores in runs]))
    write_page(
        "precision",
        "bfloat16 on a CPU",
        f"The `small` recipe with our default, on CIFAR-100 with {BASE} base classes and {STEPS} "
        f"steps. ± is the standard deviation of {args.seeds} seeds. In bfloat16, an epoch on the "
        f"base classes is {seconds[0] / seconds[1]:.2f} times as fast.",
        markdown(["Precision", "Seconds an epoch", "Final accuracy", "Average accuracy"], rows),
    )


if __name__ == "__main__":
    main()
