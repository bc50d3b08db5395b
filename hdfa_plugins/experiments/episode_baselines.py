"""The few-shot methods that HDFA is compared with. Each rejects by its nearest class."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hdfa_plugins._support.table import Table
from hdfa_plugins.method.statistics.metric import BaseMetric
from hdfa_plugins.tasks.episodic.learner import Batch, Method, Scores, choose_metric, nearest_mean


class ProtoNet:
    """The squared distance to each class's mean (Snell et al., 2017)."""

    def __init__(self, features: Tensor, rows: Tensor, validation: Sequence[Batch]) -> None:
        pass

    def __call__(self, support: Tensor, query: Tensor) -> Scores:
        logits = -torch.cdist(query, support.mean(-2)).square()
        return Scores(logits, -logits.amax(-1))


class SimpleShot:
    """The cosine to each class's mean, around the base classes' centre (Wang et al., 2019)."""

    def __init__(self, features: Tensor, rows: Tensor, validation: Sequence[Batch]) -> None:
        self.centre = features.mean(0)

    def __call__(self, support: Tensor, query: Tensor) -> Scores:
        return nearest_mean(lambda x: x - self.centre, support, query)


class Whitened:
    """The same after whitening by the base classes' covariance, shrunk as validates best."""

    def __init__(self, features: Tensor, rows: Tensor, validation: Sequence[Batch]) -> None:
        self.metric = BaseMetric(features.shape[1]).to(features.device)
        self.metric.fit(features, rows)
        choose_metric(self.metric, validation, boosts=[0.0])

    def __call__(self, support: Tensor, query: Tensor) -> Scores:
        return nearest_mean(self.metric, support, query)


# Each is made from the base classes' features (N, d) and class rows (N,), and validation episodes.
BASELINES = Table[Callable[[Tensor, Tensor, Sequence[Batch]], Method]](
    "baseline", {"protonet": ProtoNet, "simpleshot": SimpleShot, "whitened": Whitened}
)
