"""The tasks on which the ablation scores a mechanism. None of them reads a test split."""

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
from benchmarks.episodes.episode_tables import cifar
from benchmarks.inputs import SPLITS
from benchmarks.network_features import LAYERS, RESNET18S, network_features
from hdfa_plugins import HDFA, Settings
from hdfa_plugins.data import FeatureSet, read_features
from hdfa_plugins.experiments.episodic.comparison import SplitTasks, split_tasks
from hdfa_plugins.learn2learn import FewShotLearner

EPISODES = 400
_MOST_QUERIES = 3000
_SCARCE_SHARE = 0.4  # of the classes, in the tasks that mix large and small ones
_ALL = 10_000  # samples a class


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


def episode_scores(data: Path, **changes: Any) -> list[float]:
    """The accuracy on each validation episode, of a learner that is fitted with these settings."""
    scores = []
    for tasks in _episodes(data):
        learner = FewShotLearner(settings=Settings.episodic(**changes), show_progress=False)
        evaluation = learner.fit(tasks.train, tasks.val).evaluate(tasks.val)
        scores += (100 * evaluation.per_episode[:, 0]).tolist()
    return scores


@cache
def _episodes(data: Path) -> list[SplitTasks]:
    return [
        split_tasks(*cifar(data, name), False, shots=shots, episodes=EPISODES)
        for name in SPLITS
        for shots in (1, 5)
    ]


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
