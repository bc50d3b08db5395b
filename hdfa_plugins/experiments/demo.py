"""The three uses of the package, each beside its baseline, on data that needs no download."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics import StreamAccuracy
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from hdfa_plugins._support.messages import import_learn2learn
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.classifier.hdfa import HDFA
from hdfa_plugins.experiments.incremental.comparison import without_avalanche_warnings
from hdfa_plugins.learn2learn import FewShotTasks, HDFAHead

_EXPERIENCES, _EXEMPLARS = 5, 5
_WAYS, _SHOTS, _EPISODES = 5, 5, 200
Say = Callable[[str], None]
Samples = tuple[Tensor, Tensor]


def run_demo(seed: int, say: Say) -> tuple[dict[str, list[float]], list[int]]:
    """The accuracy of each strategy after each experience, and the number of classes then."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(y))
    halves = torch.tensor(x[order] / 16).float().chunk(2), torch.tensor(y[order]).chunk(2)
    train, test = zip(*halves, strict=True)
    say("All three parts use scikit-learn's handwritten digits, of 8 x 8 pixels.")
    # Such small tensors gain nothing from threads, which wait long for each other on a busy CPU.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        curves = _stream(train, test, seed, say)
        _episodes(test, seed, say)
        _classifier(train, test, say)
    finally:
        torch.set_num_threads(threads)
    return curves, [10 // _EXPERIENCES * (k + 1) for k in range(_EXPERIENCES)]


def _stream(train: Samples, test: Samples, seed: int, say: Say) -> dict[str, list[float]]:
    say(f"\n1. An Avalanche stream: a network learns the digits in {_EXPERIENCES} experiences.")
    plugins: dict[str, list[Any]] = {
        "Naive": [],
        f"Replay of {10 * _EXEMPLARS} images": [ReplayPlugin(10 * _EXEMPLARS)],
        f"HDFAPlugin, {_EXEMPLARS} images a class": [HDFAPlugin(exemplars=_EXEMPLARS, seed=seed)],
    }
    curves: dict[str, list[float]] = {name: [] for name in plugins}
    for name, own in plugins.items():
        with seeded(seed), without_avalanche_warnings():
            data = TensorDataset(*train), TensorDataset(*test)
            benchmark = nc_benchmark(*data, _EXPERIENCES, task_labels=False, shuffle=False)
            model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
            strategy = Naive(
                model=model,
                optimizer=torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
                train_mb_size=16,
                train_epochs=8,
                eval_mb_size=500,
                plugins=own,
                evaluator=EvaluationPlugin(accuracy := StreamAccuracy()),
            )
            for done, experience in enumerate(benchmark.train_stream, 1):
                strategy.train(experience)
                strategy.eval(benchmark.test_stream[:done])
                curves[name].append(100 * float(accuracy.result()))
        say(f"   {name}: {curves[name][-1]:.1f}% right at the end")
    return curves


def _episodes(samples: Samples, seed: int, say: Say) -> None:
    say(f"\n2. learn2learn episodes: {_WAYS} digits at a time, from {_SHOTS} images each.")
    try:
        protonet = import_learn2learn("nn", "This part").PrototypicalClassifier()
    except ImportError as error:
        say(f"   Skipped. {error}")
        return
    tasks = FewShotTasks(TensorDataset(*samples), _SHOTS, ways=_WAYS, episodes=_EPISODES, seed=seed)
    for name, head in {"ProtoNet's head": protonet, "HDFAHead": HDFAHead()}.items():
        right = []
        for episode in tasks:
            head.fit_(episode.support, episode.support_labels)
            right.append(head(episode.query).argmax(1) == episode.query_labels)
        say(
            f"   {name}: {100 * torch.cat(right).float().mean():.1f}% right in {_EPISODES} episodes"
        )


def _classifier(train: Samples, test: Samples, say: Say) -> None:
    say(f"\n3. The classifier alone: it knows 0 to 7, and then gets {_SHOTS} images of an 8.")
    (x, y), (queries, truth) = train, (t[test[1] < 9].numpy() for t in test)
    model, eights = HDFA().fit(x[y < 8], y[y < 8]), x[y == 8][:_SHOTS]
    rejected = model.is_unknown(queries, false_rejection=0.05)
    say(
        f"   At first it answers 'unknown' for {rejected[truth == 8].mean():.0%} of the 8s, and "
        f"for {rejected[truth < 8].mean():.0%} of the others, where 5% was asked for."
    )
    means = torch.stack([*(x[y == digit].mean(0) for digit in range(8)), eights.mean(0)])
    answers = {
        "Nearest class mean": torch.cdist(torch.tensor(queries), means).argmin(1).numpy(),
        "HDFA": model.add_classes(eights, [8] * _SHOTS).predict(queries),
    }
    for name, own in answers.items():
        right = 100 * (own == truth)
        say(f"   {name}: {right.mean():.1f}% right, and {right[truth == 8].mean():.0f}% of the 8s")
