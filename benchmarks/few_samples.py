"""New classes of few samples, after base classes of many, on cached CIFAR-100 features."""

import argparse
import copy
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.pages import RESULTS, markdown, write_page
from hdfa_plugins import HDFA
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.incremental import open_stream
from hdfa_plugins.experiments.incremental_baselines import GaussianClassifier
from hdfa_plugins.experiments.streams import Stream
from hdfa_plugins.method.model import Model

SHOTS, DRAWS, BASE = (1, 5, 20), range(3), 50
BASELINES = {
    "gaussian": {},
    "shared covariance": {"own": 0.0},
    "nearest mean": {"own": 0.0, "ridge": 1e3},
}


def draw(stream: Stream, shots: int, seed: int) -> Tensor:
    """`shots` training rows of each class after the base ones."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for label in range(BASE, sum(stream.sizes)):
        own = (stream.train & (stream.labels == label)).nonzero()[:, 0]
        rows.append(own[torch.randperm(len(own), generator=generator)[:shots]])
    return torch.cat(rows)


def predictions(stream: Stream, base: HDFA, rows: Tensor) -> dict[str, np.ndarray]:
    new, queries = (stream.inputs[rows], stream.labels[rows]), stream.inputs[stream.test]
    found = {"hdfa": copy.copy(base).add_classes(*new).predict(queries)}
    with patch.object(Model, "_few_sample_allowance", return_value=0):
        found["hdfa, no allowance"] = copy.copy(base).add_classes(*new).predict(queries)
    for name, options in BASELINES.items():
        baseline = GaussianClassifier(sum(stream.sizes), **options)
        baseline.learn(stream.inputs[stream.base], stream.labels[stream.base])
        baseline.learn(*new)
        found[name] = baseline(queries).argmax(1).numpy()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the feature file")
    stream = open_stream(read_features(parser.parse_args().data), BASE, 1)
    base = HDFA().fit(stream.inputs[stream.base], stream.labels[stream.base])
    truth, table = stream.labels[stream.test].numpy(), []
    for shots in SHOTS:
        hits = defaultdict(list)
        for seed in DRAWS:
            for name, found in predictions(stream, base, draw(stream, shots, seed)).items():
                hits[name].append(100.0 * (found == truth))
        for name, own in hits.items():
            parts = (slice(None), truth < BASE, truth >= BASE)
            scores = [np.array(own)[:, part].mean(1) for part in parts]
            table.append(
                [str(shots), name, *(f"{s.mean():.1f} ± {s.std(ddof=1):.1f}" for s in scores)]
            )
    write_page(
        RESULTS / "few_samples.md",
        "New classes of few samples",
        f"{BASE} base classes with all their samples, then the rest with a few each. Accuracy "
        f"among all classes, mean ± SD of {len(DRAWS)} draws. The baselines have no allowance for "
        "few samples, so HDFA without it is the row that compares like with like.",
        markdown(["Samples a new class", "Method", "All", "Base classes", "New classes"], table),
    )


if __name__ == "__main__":
    main()
