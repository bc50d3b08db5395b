"""Classes that keep arriving."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd
import torch
from torch import nn

from hdfa_plugins._support.messages import check_counts
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.compare._table import named, tabled
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.experiments.incremental.comparison import Comparison
from hdfa_plugins.experiments.incremental.methods import METHODS, Own
from hdfa_plugins.experiments.incremental.protocol import Protocol
from hdfa_plugins.experiments.incremental.setup import Training
from hdfa_plugins.experiments.training import Schedule
from hdfa_plugins.experiments.variants import check_changes
from hdfa_plugins.layers.search import Wanted, checked_layers

Choice = str | Callable[[nn.Module], Any]


def compare_incremental(
    make_model: Callable[[], nn.Module],
    benchmark: Any,
    methods: Iterable[Choice] | Mapping[str, Choice] = ("hdfa", "replay", "gaussian"),
    *,
    seeds: int = 1,
    seed: int = 0,
    shots: int | None = None,
    epochs: int | None = None,
    lr: float = 0.03,
    batch_size: int = 32,
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None,
    head: str | None = None,
    layers: Wanted = "auto",
    device: str | torch.device = "cpu",
    **changes: Any,
) -> pd.DataFrame:
    """Train each method through an Avalanche benchmark, from the same model, and score it.

    Args:
        make_model: Makes a new model. It is called once for each seed.
        benchmark: It has a `train_stream` and a `test_stream`.
        methods: Names of bundled methods, or functions that take the model and return a strategy
            of your own. A mapping gives each its row's name.
        seeds: How many runs to average, from `seed` up.
        shots: The most samples of a class, in each experience after the first.
        epochs: Of an experience. If left out they are 5, but a baseline takes more where those
            would be too few steps.
        lr: The rate of SGD with momentum, for the bundled methods.
        batch_size: Of the bundled methods.
        optimizer: Takes the parameters and makes another optimiser, in place of that SGD.
        head: The layer that takes the features, as for `HDFAPlugin`.
        layers: As for `HDFAPlugin`. The baselines that freeze the network read them too.
        device: Where the bundled methods train.
        **changes: To HDFA's settings. `exemplars` also sets the baselines' memory.

    Returns:
        A row for each method. docs/benchmarks.md explains the columns.

    Example:
        >>> from avalanche.benchmarks import nc_benchmark
        >>> from torch.utils.data import TensorDataset
        >>> y = torch.arange(80) % 4
        >>> data = TensorDataset(torch.eye(4)[y] + 0.1 * torch.rand(80, 4), y)
        >>> benchmark = nc_benchmark(data, data, 2, task_labels=False, seed=0)
        >>> table = compare_incremental(lambda: nn.Linear(4, 4), benchmark, ["hdfa", "ncm"])
        >>> table["final_accuracy"].to_dict()
        {'hdfa': 100.0, 'ncm': 100.0}
    """
    check_counts(1, seeds=seeds, shots=shots, epochs=epochs, batch_size=batch_size)
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise ValueError("make_model must make a new model at each call, as `lambda: Net()` does.")
    chosen = named(methods, METHODS)
    Settings(**changes)
    check_changes("incremental", [m for m in chosen.values() if isinstance(m, str)], changes)

    def start(own: int) -> tuple[nn.Module, float]:
        with seeded(own):
            return make_model(), 0.0

    schedule = Schedule(epochs or 5, lr, batch_size, cosine=False)
    training = Training(schedule, optimizer, stretches=epochs is None)
    options = torch.device(device), changes, shots, head, checked_layers(layers)
    comparison = Comparison(start, Protocol.of(benchmark), training, *options)
    found = {name: METHODS[m] if isinstance(m, str) else Own(m) for name, m in chosen.items()}
    return tabled(lambda: comparison.results(found, range(seed, seed + seeds)))
