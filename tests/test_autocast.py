"""Every interface trains under autocast, at the class counts at which the core changes path.

Above 72 classes, a class's covariance meets only its nearest weights. Above 256, the loss runs in
blocks.
"""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from hdfa_plugins import HDFA, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.learn2learn import (
    FewShotLearner,
    FewShotTasks,
    HDFAHead,
    ZeroShotLearner,
    ZeroShotTasks,
)
from tests.avalanche.support import DIM, blobs, from_groups, naive
from tests.support import recorded_graphs

QUICK = {"inner_steps": 1}
REPEATS = 3  # after which work gets a graph
HAND_WRITTEN = {
    kind.__name__: kind
    for kind in torch.autograd.Function.__subclasses__()
    if kind.__module__.startswith("hdfa_plugins")
}


def plugin(settings, classes, epochs=1):
    model, plugin = (
        nn.Sequential(nn.Linear(DIM, DIM), nn.Linear(DIM, classes)),
        HDFAPlugin(settings),
    )
    benchmark = from_groups(range(classes - 10), range(classes - 10, classes), per_class=4)
    naive(model, plugin, train_mb_size=600, train_epochs=epochs).train(benchmark.train_stream)
    x, y = blobs(range(classes), 1).tensors
    return plugin.predictor()(x).argmax(1) == y


def classifier(settings, classes):
    x, y = blobs(range(classes), 1, seed=1).tensors
    return torch.tensor(HDFA(settings).fit(*blobs(range(classes), 5).tensors).predict(x)) == y


def few_shot(settings, classes):
    parts = [blobs(range(start, start + classes), 3) for start in (0, classes)]
    train, test = (FewShotTasks(part, shots=2, ways=classes, episodes=1) for part in parts)
    learner, episode = FewShotLearner(nn.Linear(DIM, DIM), settings).fit(train, test), test[0]
    found = learner.predict(episode.support, episode.support_labels, episode.query)
    return found.logits.argmax(1) == episode.query_labels


def zero_shot(settings, classes):
    x, y = blobs(range(2 * classes + 10), 3).tensors
    attributes, edges = x.view(-1, 3, DIM).mean(1), [3 * classes, 3 * classes + 30]
    parts = [
        TensorDataset(*own)
        for own in zip(x.tensor_split(edges), y.tensor_split(edges), strict=True)
    ]
    train, validation = (
        ZeroShotTasks(parts[0], attributes, ways=classes - 10),
        ZeroShotTasks(parts[1], attributes),
    )
    unseen, (x, y) = dict(list(enumerate(attributes))[classes + 10 :]), parts[2].tensors
    return (
        torch.as_tensor(
            ZeroShotLearner(settings=settings).fit(train, validation).predict(x, unseen)
        )
        == y
    )


def head_in_a_graph(classes):
    x, y = blobs(range(classes), 3, shape=(192,)).tensors
    head, x = HDFAHead(cuda_graph=True), x.requires_grad_()
    for _ in range(REPEATS):
        head.fit_(x[torch.arange(len(x)) % 3 > 0], y[torch.arange(len(x)) % 3 > 0])
        logits = head(x[::3])
    nn.functional.cross_entropy(logits, y[::3]).backward()
    assert x.grad.isfinite().all() and x.grad.any()
    return logits.argmax(1) == y[::3]


# Each job, and the hand-written backward passes that it must reach.
ONE_STEP = QUICK | {"meta_steps": 1, "meta_batch": 1}
JOBS = {
    "plugin": (partial(plugin, Settings(**QUICK, probes=0)), "_GatheredProduct _Fused"),
    "plugin, paper": (
        partial(plugin, Settings.paper(**QUICK, meta_steps=0)),
        "_GatheredProduct _Fused",
    ),
    "classifier": (partial(classifier, Settings(**QUICK, probes=0)), "_GatheredProduct"),
    "classifier, paper": (
        partial(classifier, Settings.paper(**ONE_STEP)),
        "_GatheredProduct _Fused _Inner",
    ),
    "few-shot": (partial(few_shot, Settings.episodic()), "_GatheredProduct _Inner"),
    "few-shot, paper": (
        partial(few_shot, Settings.paper_few_shot(**ONE_STEP)),
        "_GatheredProduct _Fused _Inner",
    ),
    "zero-shot": (partial(zero_shot, Settings.paper_zero_shot(**ONE_STEP)), "_Fused"),
    "plugin in a graph": (
        partial(plugin, Settings(**QUICK, probes=0), epochs=REPEATS + 2),
        "_GatheredProduct _ReplayedLoss",
    ),
    "head in a graph": (head_in_a_graph, "_GatheredProduct _Replayed _Inner _SquareSum"),
}


@pytest.fixture
def reached(monkeypatch):
    """The names of the hand-written backward passes that have run."""
    names = set()
    for name, kind in HAND_WRITTEN.items():

        def backward(*arguments, name=name, own=kind.backward):
            names.add(name)
            return own(*arguments)

        monkeypatch.setattr(kind, "backward", staticmethod(backward))
    return names


@pytest.mark.parametrize("classes", [100, 300])
@pytest.mark.parametrize("name", JOBS)
def test_a_job_learns_under_autocast(name, classes, reached, monkeypatch):
    job, passes = JOBS[name]
    if name.endswith("in a graph"):
        recorded_graphs.install(monkeypatch)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        right = job(classes)
    assert right.float().mean() > 0.8
    assert reached >= set(passes.split())


def test_some_job_reaches_each_hand_written_backward_pass():
    assert {name for _, passes in JOBS.values() for name in passes.split()} == HAND_WRITTEN.keys()
