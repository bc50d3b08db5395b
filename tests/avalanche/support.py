"""Small streams and models for the plugin's tests."""

import torch
from avalanche.benchmarks import benchmark_from_datasets, class_incremental_benchmark, nc_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins.avalanche import HDFAPlugin

DIM = 12
QUICK = {"exemplars": 5}


def quick(**changes):
    return HDFAPlugin(**QUICK | changes)


def blobs(ids=range(10), per_class=24, seed=0, shape=(DIM,), dtype=torch.float32):
    """Well-separated classes, whose centres depend on their ids alone."""
    noise = torch.Generator().manual_seed(1000 + seed)
    x = [
        2 * torch.randn(shape, generator=torch.Generator().manual_seed(k))
        + 0.5 * torch.randn(per_class, *shape, generator=noise)
        for k in ids
    ]
    y = torch.tensor(list(ids)).repeat_interleave(per_class)
    data = TensorDataset(torch.cat(x).to(dtype), y)
    data.targets = y.tolist()
    return data


def classic(sizes=(6, 2, 2), shuffle=False, **data):
    """The older API: (x, y, task) batches, and experiences with a `.benchmark`."""
    ids = range(sum(sizes))
    return nc_benchmark(
        blobs(ids, **data),
        blobs(ids, seed=1, **data),
        len(sizes),
        task_labels=False,
        shuffle=shuffle,
        seed=3,
        per_exp_classes=dict(enumerate(sizes)),
    )


def modern(sizes=(6, 2, 2)):
    """The newer API: (x, y) batches."""
    splits = {"train": blobs(range(sum(sizes))), "test": blobs(range(sum(sizes)), seed=1)}
    splits = {name: as_classification_dataset(data) for name, data in splits.items()}
    return class_incremental_benchmark(
        splits, class_order=range(sum(sizes)), num_classes_per_exp=sizes
    )


def from_groups(*groups, **data):
    """One experience for each group of class ids."""
    return benchmark_from_datasets(
        train=[
            as_classification_dataset(blobs(ids, seed=2 + k, **data))
            for k, ids in enumerate(groups)
        ],
        test=[as_classification_dataset(blobs(sorted({k for ids in groups for k in ids}), seed=1))],
    )


def mlp(head=None):
    return nn.Sequential(nn.Linear(DIM, 16), nn.Tanh(), nn.Linear(16, 10) if head is None else head)


def options(model, plugins, **changes):
    return {
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.02),
        "train_mb_size": 24,
        "eval_mb_size": 120,
        "plugins": list(plugins),
        "evaluator": EvaluationPlugin(accuracy_metrics(stream=True)),
    } | changes


def naive(model, *plugins, **changes):
    return Naive(model=model, **options(model, plugins, **changes))


def accuracy(strategy, stream):
    results = strategy.eval(stream)
    return next(v for k, v in results.items() if k.startswith("Top1_Acc_Stream/eval_phase/test"))


def run(strategy, benchmark):
    for experience in benchmark.train_stream:
        strategy.train(experience)
    return accuracy(strategy, benchmark.test_stream)


def logged(strategy, name):
    return strategy.evaluator.get_all_metrics()[f"HDFA/{name}"][1]


def same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
