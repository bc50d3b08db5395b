"""Do classes of mixed images, as in IL2A, leave a network better features for later classes?"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from scipy import stats
from torch import Tensor, nn

from benchmarks.incremental import moving_network
from benchmarks.incremental.moving_run import BATCH, CLASSES, EXPERIENCES, RATE, network
from benchmarks.pages import RESULTS, markdown, spread, write_page
from benchmarks.published.finished import once
from hdfa_plugins import HDFA
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.training import Schedule, run_network, train

FIRST = CLASSES // EXPERIENCES


def with_mixtures(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Add a blend of each two neighbours in the batch. Each pair of classes is a further class."""
    pairs = len(labels) // 2
    low, high = labels[: 2 * pairs].view(2, pairs).aminmax(dim=0)
    share = 0.4 + 0.2 * torch.rand(pairs, 1, 1, 1)
    blends, differ = images[:pairs].lerp(images[pairs : 2 * pairs], share), low < high
    ids = FIRST + high * (high - 1) // 2 + low
    return torch.cat([images, blends[differ]]), torch.cat([labels, ids[differ]])


def run(mixed: bool, epochs: int, seed: int) -> Result:
    data = load_file(moving_network.CACHE / "validation.safetensors")
    torch.manual_seed(seed)
    labels, body = torch.randperm(CLASSES)[data["y"]], network("plain")[0]
    model = nn.Sequential(body, nn.Linear(128, FIRST * (FIRST + 1) // 2 if mixed else FIRST))

    def loss(images: Tensor, targets: Tensor) -> Tensor:
        images, targets = with_mixtures(images, targets) if mixed else (images, targets)
        return nn.functional.cross_entropy(model(images), targets)

    first, schedule = labels < FIRST, Schedule(epochs, RATE, BATCH)
    seconds = train(model, loss, data["x"][first], labels[first], schedule, seed)
    fitted = HDFA().fit(run_network(body, data["x"]), data["y"])
    right = fitted.predict(run_network(body, data["test_x"])) == data["test_y"].numpy()
    return Result("mixed" if mixed else "plain", seconds, {"accuracy": 100 * float(right.mean())})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-100's folder that holds train/ and test/")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    moving_network.prepare(args.data)

    def accuracy(*job: Any) -> float:
        return once(moving_network.CACHE, job, partial(run, *job))["accuracy"]

    plain, mixed = np.transpose(
        [[accuracy(m, args.epochs, seed) for m in (False, True)] for seed in range(args.seeds)]
    )
    half = stats.t.ppf(0.975, args.seeds - 1) * stats.sem(mixed - plain)
    write_page(
        RESULTS / "synthetic_classes.md",
        "Synthetic classes in a long first experience",
        f"The five convolutions of [moving_network](moving_network.md) train on {FIRST} classes "
        f"for {args.epochs} epochs, and are then frozen. HDFA learns all {CLASSES} classes from "
        "their features, and is scored on held-out training images. With synthetic classes, each "
        "batch gains nearly half as many blends of two images, and each pair of classes is a class "
        f"of its own. Cells are the mean and standard deviation of {args.seeds} seeds, each with "
        "its own first classes. The paired gain has a 95% interval.",
        markdown(
            ["Without", "With", "Gain", "Needed to switch them on"],
            [[spread(plain), spread(mixed), f"{(mixed - plain).mean():+.1f} ± {half:.1f}", "0.5"]],
        ),
    )


if __name__ == "__main__":
    main()
