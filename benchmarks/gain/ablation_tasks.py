"""The tasks on which the ablation scores a mechanism. None of them reads a test split."""

import copy
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import Tensor

from benchmarks.classifier.scarce import SETS
from benchmarks.classifier.suite import EMBEDDINGS, TABLES
from benchmarks.cost.workloads import Step
from benchmarks.episodes import omniglot
from benchmarks.episodes.episode_tables import cifar
from benchmarks.incremental.against_freezing import run
from benchmarks.inputs import SPLITS, cifar_images
from benchmarks.network_features import LAYERS, RESNET18S, network_features
from benchmarks.pretraining.sources import FEATURES
from hdfa_plugins import HDFA, Settings
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.data import FeatureSet, read_features
from hdfa_plugins.episodic.learner import Batch, EpisodicLearner, measure
from hdfa_plugins.experiments.episodic.comparison import SplitTasks, split_tasks
from hdfa_plugins.learn2learn import FewShotLearner

EPISODES = 400
_MOST_QUERIES = 3000
_SCARCE_SHARE = 0.4  # of the classes, in the tasks that mix large and small ones
_WORD_CLASSES = 30
_ALL = 10_000  # samples a class
_TRAINING = 200  # episodes, of the ProtoNet
_SEEDS = 3  # of the plugin
_CLASS_COUNTS = 250, 2000
_DIM = 256
# A set-up of `against_freezing`, the classes a step and the exemplars a class.
PLUGIN_CELLS = {
    "20 exemplars": [("scratch", 5, 20), ("digits", 3, 20)],
    "No exemplars": [("scratch", 10, 0), ("digits", 3, 0)],
    "No exemplars, 2 classes a step": [("scratch", 2, 0), ("digits", 2, 0)],
}


class Task(NamedTuple):
    features: Tensor
    labels: Tensor
    queries: Tensor
    answers: Tensor  # the queries' labels. Some may be of classes that the task does not teach.

    def fit(self, **changes: Any) -> HDFA:
        return HDFA(probes=0, **changes).fit(self.features, self.labels)

    def score(self, model: HDFA) -> float:
        """The balanced accuracy, or the AUROC if some queries are unknown."""
        unknown = ~torch.isin(self.answers, self.labels)
        if unknown.any():
            return 100 * roc_auc_score(unknown, model.unknown_score(self.queries))
        return 100 * balanced_accuracy_score(self.answers, model.predict(self.queries))


@cache
def classifier_tasks(data: Path) -> dict[str, list[Task]]:
    """By the column of the page."""
    suite = {n: read_features(data / f"suite/{n}.npz") for n in (*TABLES, *EMBEDDINGS)}
    large = [read_features(data / f"{name}.npz") for name in SETS.values()]
    return {
        "Tables": [task for name in TABLES for task in _regimes(suite[name], seeds=3)],
        "Embeddings": [task for name in EMBEDDINGS for task in _regimes(suite[name], seeds=2)],
        "Word counts": list(_regimes(_word_counts(data), seeds=2)),
        "Scarce classes": [_task(found, few, 100, seed=few) for found in large for few in (1, 5)],
        "ResNet18s": [
            _task(network_features(data, name, layers), _ALL, _ALL, first_class=trained)
            for name, trained in RESNET18S.items()
            for layers in LAYERS
        ],
        "Unknown inputs": [
            _task(found, few, many, seed=few)
            for found in (*suite.values(), *large)
            for few, many in ((0, 5), (0, 100))
        ],
    }


@cache
def episode_tasks(data: Path) -> dict[str, list[SplitTasks]]:
    """By the column of the page."""
    return {
        "Episodes": [
            split_tasks(*cifar(data, name), False, shots=shots, episodes=EPISODES)
            for name in SPLITS
            for shots in (1, 5)
        ],
        "ProtoNet's episodes": [_protonet_episodes(data / "omniglot.tar.xz")],
    }


def plugin_scores(data: Path) -> dict[str, np.ndarray]:
    """The plugin's final accuracies, by the column of the page."""
    source = data, cifar_images(data), True
    return {
        name: np.array(
            [
                run(*cell, seed, *source).scores["accuracy"]
                for cell in cells
                for seed in range(_SEEDS)
            ]
        )
        for name, cells in PLUGIN_CELLS.items()
    }


def timed_work() -> dict[str, Step]:
    """Jobs on random features, each of the size at which one shortcut acts."""
    few, many = (_random_classifier(classes) for classes in _CLASS_COUNTS)
    learner, episode = EpisodicLearner(_DIM, Settings.episodic()), torch.randn(5, 20, _DIM)
    query = torch.randn(1, _DIM)
    return {
        "An episode": lambda: learner(episode[:, :5], episode[:, 5:].flatten(0, 1)),
        "A refit of 250 classes": lambda: copy.copy(few).remove_classes([]).predict(query),
        "A refit of 2,000 classes": lambda: copy.copy(many).remove_classes([]).predict(query),
        "One query among 2,000 classes": lambda: many.predict(query),
    }


def fit_learner(tasks: SplitTasks, **changes: Any) -> FewShotLearner:
    return FewShotLearner(show_progress=False, **changes).fit(tasks.train, tasks.val)


@torch.no_grad()
def episode_scores(learner: FewShotLearner, tasks: SplitTasks) -> list[float]:
    """The accuracy on each validation episode."""
    scores = (measure(learner._core(b.support, b.query), b.labels) for b in _batches(tasks))
    return (100 * torch.cat(list(scores))[:, 0]).tolist()


@cache
def _batches(tasks: SplitTasks) -> list[Batch]:
    return list(FewShotLearner()._encoder.batches(tasks.val, EPISODES))


def _random_classifier(classes: int) -> HDFA:
    labels = torch.arange(classes).repeat(30)
    features = torch.randn(classes, _DIM)[labels] + 2 * torch.randn(len(labels), _DIM)
    return HDFA(probes=0).fit(features, labels)


def _protonet_episodes(archive: Path) -> SplitTasks:
    """On the features of a network that was trained on episodes, whose lengths matter."""
    with seeded(0):
        tasks, network = omniglot.make_tasks(archive, EPISODES, 0), omniglot.new_network()
        omniglot.train_protonet(network, (tasks.train[i] for i in range(_TRAINING)), omniglot.RATE)
    images, names, labels, split = omniglot.characters(archive)
    with torch.no_grad():
        features = torch.cat([network.eval()(part) for part in images.split(500)])
    found = FeatureSet(features, labels, names)
    return split_tasks(found, split, False, omniglot.WAYS, 1, omniglot.QUERIES, EPISODES)


def _word_counts(data: Path) -> FeatureSet:
    """Of the training texts of some of CLINC150's classes."""
    counts, labels = FEATURES["clinc-words"](data)
    rows, names = labels < _WORD_CLASSES, tuple(map(str, range(_WORD_CLASSES)))
    return FeatureSet(counts[rows].float(), labels[rows], names, rows[rows])


def _regimes(found: FeatureSet, seeds: int) -> Iterator[Task]:
    yield _task(found, _ALL, _ALL)
    for seed in range(seeds):
        for few, many in ((5, _ALL), (20, 20), (5, 5)):
            yield _task(found, few, many, seed)


def _task(found: FeatureSet, few: int, many: int, seed: int = 0, first_class: int = 0) -> Task:
    """A fifth of each class's training rows are queries. Some classes get `few` of the others."""
    assert found.is_train is not None
    random, classes = np.random.default_rng(seed), range(first_class, len(found.class_names))
    scarce = random.permutation(len(classes)) < round(_SCARCE_SHARE * len(classes))
    taught, asked = [], []
    for label, is_scarce in zip(classes, scarce, strict=True):
        rows = random.permutation(np.flatnonzero(found.is_train & (found.labels == label)))
        held_out = max(1, len(rows) // 5)
        asked += rows[: min(held_out, _MOST_QUERIES // len(classes))].tolist()
        taught += rows[held_out:][: few if is_scarce else many].tolist()
    features = found.features.float()
    return Task(features[taught], found.labels[taught], features[asked], found.labels[asked])
