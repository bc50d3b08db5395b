"""Choosing the settings of the baselines that read frozen features, on held-out training data."""

import copy
from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np
import torch
from avalanche.models.fecam import compute_covariance, compute_means

from benchmarks.classifier import scarce
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_section
from hdfa_plugins.experiments.incremental.baselines import (
    CalibratedMeans,
    GaussianClassifier,
    RandomRidge,
    RowwiseFeCAM,
)

SHOTS, MOST, WIDTH = (1, 5, 10**6), 150, 2048
BALANCES, RIDGES = (0.0, 0.5, 1.0), (0.1, 1.0, 10.0)


class Fecam(RowwiseFeCAM):
    """Outside a strategy, whose plugin would give it the classes."""

    def learn(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        features = self.apply_transforms(features)
        self.class_means_dict |= compute_means(features, labels)
        self.class_cov_dict |= self.apply_cov_transforms(compute_covariance(features, labels))
        self.max_class = max(self.class_means_dict)


def main() -> None:
    data, scores = arguments(__doc__).data, defaultdict(list)
    torch.manual_seed(0)
    for name in scarce.SETS:
        split = scarce.read_split(data, name, validate=True)
        train, count = [x[:MOST] for x in split.train], split.base
        (x, y), shape = scarce.flat(split.test), (train[0].shape[1], len(train))
        heads: dict[str, Any] = {
            f"balance {b:g}": RandomRidge(*shape, 1.0, b, WIDTH) for b in BALANCES
        }
        for own, sharpness in product((0.3, 0.5, 0.7, 0.9), (8, 16, 32)):
            heads[f"teen, own {own}, sharpness {sharpness}"] = CalibratedMeans(
                *shape, own, sharpness
            )
        for own in (0.0, 0.01, 0.05, 0.2):
            heads[f"gaussian, own {own:g}"] = GaussianClassifier(len(train), own)
        for shrink in (1, 10, 100):
            heads[f"fecam, shrinkage {shrink}"] = Fecam(bool(x.min() >= 0), shrink=shrink)
        for title, base in heads.items():
            base.learn(*map(torch.as_tensor, scarce.flat(train[:count])))
            for shots in SHOTS:
                head, new = (
                    copy.deepcopy(base),
                    scarce.drawn(train[count:], shots, np.random.default_rng(0)),
                )
                head.learn(*map(torch.as_tensor, scarce.flat(new, count)))
                for ridge in RIDGES if isinstance(head, RandomRidge) else [0]:
                    if ridge:
                        head.weight = head.solve(ridge)
                    key = f"ridge {ridge:g}, {title}" if ridge else title
                    scores[key].append(100 * (head(x).argmax(1).numpy() == y).mean())
    rows = [
        [key, *(f"{value:.1f}" for value in (*np.reshape(own, (-1, 3)).mean(0), np.mean(own)))]
        for key, own in scores.items()
    ]
    write_section(
        "recipes",
        "The baselines' settings",
        "Accuracy on a held-out tenth of the training data, as the mean of CIFAR-100, Banking77 "
        f"and CLINC150, with at most {MOST} samples a class and {WIDTH:,} random features. `acil` "
        "and `teen` take the best row of their kind. `ranpac` takes the same balance, and chooses "
        "its ridge in each run, as its paper does. `gaussian` and `fecam` take their setting from "
        "the samples that a new class has.",
        markdown(["Settings", "New classes of 1", "Of 5", "Full", "Mean"], rows),
    )


if __name__ == "__main__":
    main()
