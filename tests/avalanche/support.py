"""Small streams and models for the plugin's tests."""

import torch
from avalanche.benchmarks import benchmark_from_datasets, class_incremental_benchmark, nc_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins.avalanche import HDFAPlugin

DIM = 12
QUICK = {"exemplars": 5}
# The noise saturates a new `mlp`, so it must train, and by itself it then forgets. The controls are
# in test_plugin.py.
HARD, ENOUGH = {"loud": 8.0}, 0.85


def quick(**changes):
    return HDFAPlugin(**QUICK | changes)


def blobs(ids=range(10), per_class=24, seed=0, shape=(DIM,), dtype=torch.float32, loud=0.0):
    """Well-separated classes, whose centres depend on their ids alone.

    With `loud`, the last third of the columns holds noise of that size and nothing else.
    """
    noise = torch.Generator().manual_seed(1000 + seed)
    x = [
        2 * torch.randn(shape, generator=torch.Generator().manual_seed(k))
        + 0.5 * torch.randn(per_class, *shape, generator=noise)
        for k in ids
    ]
    y = torch.tensor(list(ids)).repeat_interleave(per_class)
    x = torch.cat(x)
    if loud:
        x[:, 2 * DIM // 3 :] = loud * torch.randn(len(x), DIM // 3, generator=noise)
    data = TensorDataset(x.to(dtype), y)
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


def modern(sizes=(6, 2, 2), **data):
    """The newer API: (x, y) batches."""
    splits = {
        name: blobs(range(sum(sizes)), seed=k, **data) for k, name in enumerate(["train", "test"])
    }
    splits = {name: as_classification_dataset(own) for name, own in splits.items()}
    return class_incremental_benchmark(
        splits, class_order=range(sum(sizes)), num_classes_per_exp=sizes
    )


def from_groups(*groups, **data):
    """One experience for each group of class ids."""
    every, loud = sorted({k for ids in groups for k in ids}), data.get("loud", 0.0)
    return benchmark_from_datasets(
        train=[
            as_classification_dataset(blobs(ids, seed=2 + k, **data))
            for k, ids in enumerate(groups)
        ],
        test=[as_classification_dataset(blobs(every, seed=1, loud=loud))],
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


def learning(model, *plugins, rate=0.03, **changes):
    """A strategy that trains hard enough to learn HARD data, and to forget it."""
    optimizer = torch.optim.Adam(model.parameters(), rate)
    return naive(model, *plugins, **{"optimizer": optimizer, "train_epochs": 4} | changes)


class BackboneGradient(SupervisedPlugin):
    """What has been added to the loss since `earlier` saw it, as a gradient of the network."""

    def __init__(self, earlier=None):
        super().__init__()
        self.earlier, self.added = earlier, []

    def before_backward(self, strategy, **kwargs):
        if not self.earlier:
            self.loss = strategy.loss.clone()
            return
        weights = [p for p in strategy.model.parameters() if p.requires_grad]
        added = strategy.loss - self.earlier.loss
        gradients = torch.autograd.grad(added, weights, retain_graph=True, materialize_grads=True)
        self.added.append(float(torch.nn.utils.get_total_norm(gradients)))


def protected(strategy, benchmark=None):
    """Whether the plugin's losses train the network, and it ends with all of the HARD classes."""
    place = next(k for k, own in enumerate(strategy.plugins) if isinstance(own, HDFAPlugin))
    watch = BackboneGradient(before := BackboneGradient())
    strategy.plugins[place : place + 1] = before, strategy.plugins[place], watch
    score = run(strategy, benchmark or classic(**HARD))
    assert score > ENOUGH, score
    return watch.added[-1] > 1e-4


def plugins_cross_entropy(rehearsal, features, labels):
    rehearsal.classifier.settled.fill_(True)
    return rehearsal.losses(0, 0, features, labels, None)[1][1]
