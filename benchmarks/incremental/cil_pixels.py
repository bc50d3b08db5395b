"""CIFAR-100, 50 base classes + 5 steps, from pixels with the small recipe and no pretraining."""

import argparse
from dataclasses import replace
from pathlib import Path

from benchmarks.pages import RESULTS, markdown, write_page
from benchmarks.study import Choice, Study
from hdfa_plugins.data import read_images
from hdfa_plugins.experiments.incremental_recipes import RECIPES, run_incremental
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.streams import open_stream
from hdfa_plugins.experiments.training import fingerprint

RECIPE, CACHE, SEED = RECIPES["small"], Path(".cache/runs"), 0
RATES = {"hdfa": (0.005, 0.02), "replay": (0.005, 0.02), "icarl": (0.1, 1.0)}
EPOCHS = {"hdfa": (2, 4), "replay": (2, 6), "icarl": (0, 2, 6)}
TUNING_EXPERIENCES = 3
TUNED = {  # The baselines' are what `tune` chose, for a base network of half as many epochs.
    "hdfa": Choice("hdfa", RECIPE.step.lr, {"epochs": RECIPE.step.epochs}),
    "replay": Choice("replay", 0.02, {"epochs": 2}),
    "icarl": Choice("icarl", 1.0, {"epochs": 0}),
}
FROZEN = {"fecam": "fecam", "gaussian": "gaussian", "hdfa-frozen": "hdfa"}
BASELINES = [name for name in TUNED | FROZEN if name != "hdfa"]


def tune(study: Study) -> dict[str, Choice]:
    """For each method that trains, the rate of a step and then its epochs."""
    chosen = {}
    for method, rates in RATES.items():
        rate = study.best(Choice(method, lr, {"epochs": 2}) for lr in rates)
        chosen[method] = study.best(rate.but(method, epochs=n) for n in EPOCHS[method])
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds train/ and test/")
    parser.add_argument("--tune", action="store_true", help="choose the settings again")
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    options = parser.parse_args()
    stream = open_stream(read_images(options.data), 50, 5)
    validation = replace(stream, train=stream.train & ~stream.held_out, test=stream.held_out)

    def run(choice: Choice, seed: int, final: bool) -> Result:
        recipe = replace(RECIPE, step=replace(RECIPE.step, lr=choice.lr, **choice.options))
        data, stop = (stream, None) if final else (validation, TUNING_EXPERIENCES)
        changes = {} if recipe.step.epochs else {"keep_first": False}
        return run_incremental(
            data, recipe, [choice.method], seed=seed, changes=changes, cache=CACHE, experiences=stop
        )[0]

    name = fingerprint(*vars(stream).values(), RECIPE.backbone, RECIPE.base)
    study = Study(run, name, tuning_seed=SEED, measure="final_accuracy")
    frozen = {name: Choice(method, 0, {"epochs": 0}) for name, method in FROZEN.items()}
    chosen = (tune(study) if options.tune else TUNED) | frozen
    names = ["hdfa", *options.baselines]
    scores = {name: study.scores(chosen[name], SEED, True) for name in names}
    rows = [
        [
            name,
            str(chosen[name]) if chosen[name].options["epochs"] else "no training",
            f"{own['final_accuracy']:.2f}",
            f"{own['average_accuracy']:.2f}",
            f"{own['bytes_per_class']:,}",
            f"{own['seconds'] / 60:.0f}",
        ]
        for name, own in scores.items()
    ]
    write_page(
        RESULTS / "cil_pixels.md",
        "Class-incremental CIFAR-100 from pixels",
        "50 base classes + 5 steps, 20 exemplars a class, no pretrained weights. One seed and one "
        "base network, whose training is in every method's minutes. With 10,000 test images, an "
        "accuracy's 95% interval is about ± 1.0. Each method's steps were chosen on held-out "
        "training images. Without `--tune`, the baselines' are those chosen for a base network of "
        "half as many epochs.",
        markdown(["Method", "A step", "Final", "Average", "Bytes per class", "Minutes"], rows),
        study.settings_tried(),
    )


if __name__ == "__main__":
    main()
