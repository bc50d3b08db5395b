"""A class-incremental run that needs no download."""

import torch
from sklearn.datasets import load_digits

from hdfa_plugins.data import FeatureSet
from hdfa_plugins.experiments.incremental import open_stream, run_incremental
from hdfa_plugins.experiments.incremental_recipes import DEMO
from hdfa_plugins.experiments.results import Result


def digits() -> FeatureSet:
    """The 1,797 handwritten digits of 8×8 pixels that scikit-learn ships (Alpaydin and Kaynak)."""
    pixels, labels = load_digits(return_X_y=True)
    return FeatureSet(torch.tensor(pixels).float(), torch.tensor(labels), tuple("0123456789"), None)


def run_demo(seed: int) -> list[Result]:
    stream = open_stream(digits(), base=6, steps=2)
    return run_incremental(stream, DEMO, ["naive", "replay", "no-aug", "hdfa"], seed=seed)
