"""The few-shot methods that HDFA is compared with. Each rejects by its nearest class."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hdfa_plugins.core.episodic import Batch, Method, Scores, choose_metric, nearest_mean
from hdfa_plugins.core.metric import BaseMetric

BASELINES = ("protonet", "simpleshot", "whitened")


def make_baseline(name: str, features: Tensor, rows: Tensor, validation: Sequence[Batch]) -> Method:
    """From the base classes' features (N, d) and class rows (N,)."""
    if name == "protonet":
        return _protonet
    if name == "simpleshot":
        centre = features.mean(0)
        return partial(nearest_mean, lambda x: x - centre)
    metric = BaseMetric(features.shape[1]).to(features.device)
    metric.fit(features, rows)
    choose_metric(metric, validation, boosts=[0.0])
    return partial(nearest_mean, metric)


def _protonet(support: Tensor, query: Tensor) -> Scores:
    logits = -torch.cdist(query, support.mean(-2)).square()
    return Scores(logits, -logits.amax(-1))
