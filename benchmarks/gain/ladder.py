"""The paper's ablation, with the paper's method, on ResNet18 features of CIFAR-100."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.episodes.episode_tables import cifar
from benchmarks.finished import once
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, paired, spread, write_page
from benchmarks.parallel import in_parallel
from benchmarks.published.tables import NAMES, Cell, figures
from hdfa_plugins.experiments.episodes import run_episodes
from hdfa_plugins.experiments.incremental_methods import METHODS, Hdfa
from hdfa_plugins.experiments.incremental_recipes import FEATURES, run_incremental
from hdfa_plugins.experiments.incremental_setup import Setup
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.streams import open_stream
from hdfa_plugins.experiments.variants import LADDER, VARIANTS, Variant

# Our task, and the paper's cell whose steps stand beside it.
TASKS = {
    "incremental": Cell("incremental", "tiny-imagenet", "B100-S5", "resnet18"),
    "1-shot": Cell("fewshot", "mini-imagenet", "1-shot", "resnet12"),
}
EXEMPLAR_WEIGHT = 8.0  # It validated best of 2, 4, 8 and 16.


class Reweighted(Hdfa):
    """A control: no augmentation, but exemplars count for more in the cross-entropy."""

    def strategy(self, setup: Setup) -> Any:
        strategy = super().strategy(setup)

        def criterion() -> Tensor:
            labels = strategy.mb_y
            new = torch.isin(labels, torch.tensor(strategy.experience.classes_in_this_experience))
            losses = nn.functional.cross_entropy(strategy.mb_output, labels, reduction="none")
            return (losses * torch.where(new, 1.0, EXEMPLAR_WEIGHT)).mean()

        strategy.criterion = criterion
        return strategy


METHODS["reweighted"] = Reweighted(VARIANTS["paper-no-aug"])
METHODS["all-samples"] = Hdfa(Variant(True, {"rehearse_from": 0}))
CONTROLS = {
    "incremental": {
        "reweighted": f"No augmentation, exemplars weighted × {EXEMPLAR_WEIGHT:g}",
        "all-samples": "The paper's method, estimating from all samples",
        "hdfa": NAMES["hdfa"],
    },
    "fewshot": {"whitened": "`whitened`", "hdfa": NAMES["hdfa"]},
}


def run(folder: Path, task: str, method: str, seed: int) -> Result:
    data, split = cifar(folder, "CIFAR-FS")
    if task != "incremental":
        return run_episodes(data, split, methods=[method], shots=int(task[0]), seed=seed)[0]
    (result,) = run_incremental(open_stream(data, 50, 5), FEATURES, [method], seed=seed)
    return Result(method, result.seconds, {"accuracy": result.scores["final_accuracy"]})


def accuracy(folder: Path, *job: Any) -> float:
    score = once(job, partial(run, folder, *job))["accuracy"]
    print(job, f"{score:.2f}", flush=True)
    return score


def section(folder: Path, task: str, seeds: int, jobs: int) -> Sequence[str]:
    cell = TASKS[task]
    methods = [*LADDER, *CONTROLS[cell.task]]
    runs = [(folder, task, method, seed) for method in methods for seed in range(seeds)]
    ours = np.reshape(in_parallel(accuracy, runs, jobs), (-1, seeds))
    metric = "final_accuracy" if task == "incremental" else "accuracy"
    theirs = [figures()[cell, method, metric] for method in LADDER]
    rows = []
    for k, method in enumerate(methods):
        rung = 0 < k < len(LADDER)
        rows.append(
            [
                (NAMES | CONTROLS[cell.task])[method],
                spread(ours[k], 2),
                paired(ours[k] - ours[k - 1]) if rung else "",
                f"{theirs[k] - theirs[k - 1]:+.2f}" if rung else "",
                paired(ours[k] - ours[0]) if k else "",
                f"{theirs[k] - theirs[0]:+.2f}" if rung else "",
            ]
        )
    title = "CIFAR-100, 50 + 5 × 10 classes" if task == "incremental" else f"CIFAR-FS, {task}"
    heading = [
        "Method",
        "Accuracy",
        "Step",
        "The paper's step",
        "Over the first row",
        "The paper's",
    ]
    source = f"The paper's steps are from {cell.dataset}, {cell.setting}."
    return f"## {title}", source, markdown(heading, rows)


def main() -> None:
    args = arguments(__doc__, seeds=3, jobs=2)
    write_page(
        "ladder",
        "The paper's ablation ladder",
        "The first five rows of each table are the paper's rungs, run with the paper's method on "
        "fixed features from an ImageNet ResNet18. The rows below them are controls. Accuracy is "
        f"the mean ± SD of {args.seeds} seeds on the test data. A step is the gain over the row "
        "above, paired by seed, with its 95% interval. Incremental runs replay 20 exemplars a "
        "class. An episodic seed has "
        "2,000 five-way episodes, which all rows share. The paper trains its own networks on other "
        "data, so only the sizes of the steps compare.",
        *(p for task in TASKS for p in section(args.data, task, args.seeds, args.jobs)),
    )


if __name__ == "__main__":
    main()
