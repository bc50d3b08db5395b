"""Does the paper's method work, in each way of using it and at every seed?"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from benchmarks.gain import ladder
from benchmarks.incremental import moving_network, moving_run
from benchmarks.pages import RESULTS, markdown, spread, write_page
from benchmarks.parallel import in_parallel
from benchmarks.published.finished import once
from benchmarks.study import CACHE
from hdfa_plugins import HDFA, HyperbolicClassifier, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.incremental import without_avalanche_warnings
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.streams import Stream

SIZES, BASELINE_SEEDS = (10, 5, 5), 3
# A name, its task, and its method there. Baselines take fewer seeds.
ROWS = (
    ("20 classes at once: `HDFA(Settings.paper())`", "twenty", "paper"),
    ("20 classes at once: the cosine to class means", "twenty", "means"),
    ("10 + 5 + 5 classes: the plugin, with a linear last layer", "twenty", "linear"),
    ("10 + 5 + 5 classes: the plugin, with a `HyperbolicClassifier`", "twenty", "hyperbolic"),
    ("50 + 5 × 10 classes: the plugin", "incremental", "paper"),
    ("CIFAR-FS, 1 shot: `FewShotLearner`", "1-shot", "paper"),
    ("A network that trains: the plugin, 20 exemplars a class", "moving", "paper"),
    ("A network that trains: Replay, 20 exemplars a class", "moving", "replay-20"),
)
BASELINES = ("means", "replay-20")


def twenty_classes(folder: Path, method: str, seed: int) -> dict[str, Any]:
    data = read_features(folder / "cifar100-resnet18.npz")
    assert data.is_train is not None
    x, y, train = (t[data.labels < sum(SIZES)] for t in (data.features, data.labels, data.is_train))
    x, settings = x.float(), Settings.paper(seed=seed)
    if method == "paper":
        predicted = torch.tensor(HDFA(settings).fit(x[train], y[train]).predict(x[~train]))
    elif method == "means":
        unit = nn.functional.normalize(x - x[train].mean(0))
        means = torch.stack([unit[train & (y == k)].mean(0) for k in y.unique()])
        predicted = (unit[~train] @ nn.functional.normalize(means).T).argmax(1)
    else:
        torch.manual_seed(seed)
        head = (nn.Linear if method == "linear" else HyperbolicClassifier)(x.shape[1], sum(SIZES))
        plugin, optimizer = HDFAPlugin(settings), torch.optim.SGD(head.parameters(), 0.01, 0.9)
        options: Any = {"train_mb_size": 64, "train_epochs": 5, "evaluator": EvaluationPlugin()}
        strategy = Naive(model=head, optimizer=optimizer, plugins=[plugin], **options)
        strategy.train(Stream(x, y, train, ~train, ~train, SIZES).benchmark().train_stream)
        predicted = plugin.predictor()(x[~train]).argmax(1)
    right, part = (
        100.0 * (predicted == y[~train]),
        np.cumsum(SIZES).searchsorted(y[~train], "right"),
    )
    worst = min(float(right[part == k].mean()) for k in range(len(SIZES)))
    return {"accuracy": float(right.mean()), "worst": worst}


def run(folder: Path, task: str, method: str, seed: int) -> Result:
    with without_avalanche_warnings():
        if task == "twenty":
            return Result(method, 0, twenty_classes(folder, method, seed))
        images = str(moving_network.CACHE / "plain.safetensors")
        final = moving_run.run(images, "plain", method, seed, "cpu", {})["final"]
        return Result(method, 0, {"accuracy": final})


def scores(folder: Path, task: str, method: str, seed: int) -> dict[str, float]:
    job = task, method, seed
    if task in ladder.TASKS:
        return {"accuracy": ladder.accuracy(folder, *job)}
    found = once(CACHE, ("paper", *job), partial(run, folder, *job))
    print(job, found, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("images", type=Path, help="CIFAR-100's folder that holds train/ and test/")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    moving_network.prepare(args.images)
    counts = [BASELINE_SEEDS if method in BASELINES else args.seeds for *_, method in ROWS]
    jobs = [(args.data, *row[1:], k) for row, n in zip(ROWS, counts, strict=True) for k in range(n)]
    results, rows = iter(in_parallel(scores, jobs, args.jobs)), []
    for (name, _, method), count in zip(ROWS, counts, strict=True):
        runs = [next(results) for _ in range(count)]
        accuracies, by_experience = (
            [r["accuracy"] for r in runs],
            method in ("linear", "hyperbolic"),
        )
        worst = f"{min(r['worst'] for r in runs):.1f}" if by_experience else ""
        rows.append([name, str(count), spread(accuracies), f"{min(accuracies):.1f}", worst])
    write_page(
        RESULTS / "paper_method.md",
        "The paper's method, seed by seed",
        "Test accuracy with the paper's presets, as the mean ± SD of the seeds. A run that "
        "diverged would stop the command. The features are CIFAR-100's through an ImageNet "
        "ResNet18, and the 20 classes are its first. The network that trains is the first of "
        "[moving_network](moving_network.md), which also has Replay with a larger memory. The "
        "last column is the lowest accuracy on one experience's classes, at any seed.",
        markdown(["Work", "Seeds", "Accuracy", "Lowest seed", "Lowest experience"], rows),
    )


if __name__ == "__main__":
    main()
