"""Carrying a model along when the network that makes its features has changed."""

import torch
from torch import Tensor

from hdfa_plugins._support import distributed
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.statistics.classes import Block


def follow(model: Model, before: Tensor, after: Tensor, labels: Tensor) -> Model:
    """The model for features that moved, by the same samples' `before` and `after`.

    `after` may be twice as wide: the old features, and then the new ones.
    """
    parts = zip(*distributed.gather((before.cpu(), after.cpu(), labels.cpu())), strict=True)
    before, after, labels = (torch.cat(part).to(after.device) for part in parts)
    before, statistics = model.embed(before), model.statistics
    if after.shape[1] > before.shape[1]:
        model = _of_columns(model, torch.arange(after.shape[1]) % before.shape[1])
    if model.settings.refit:  # Weights that are kept must keep their frame.
        model.estimator.space.recentre(model.classifier.embedding, after)
    after, known, limit = model.embed(after), statistics.classes, model.settings.estimate_from
    if limit and torch.isin(known, labels).all():
        model.statistics = model.statistics.empty()
        model.statistics.add(Block(k, after[labels == k][:limit]) for k in known.tolist())
    else:
        carry = model.estimator.space.carry
        model.statistics = carry(statistics, before, after, labels, model.statistics.empty())
    return model


def last_columns(model: Model, count: int) -> Model:
    """A fitted model that reads only the last `count` features."""
    columns = torch.arange(model.classifier.in_features)[-count:]
    narrow = _of_columns(model, columns)
    picks = torch.eye(model.classifier.in_features).to(model.statistics.mean)
    narrow.statistics = model.statistics.mapped(picks[:, -count:], narrow.statistics)
    narrow.refit()
    return narrow


def _of_columns(model: Model, columns: Tensor) -> Model:
    """A model without classes, whose embedding treats each feature as `model` does that column."""
    new = Model.of_width(len(columns), model.settings, model.classifier.geometry)
    state = model.classifier.embedding.state_dict().items()
    new.classifier.embedding.load_state_dict(
        {n: t[..., columns] if t.ndim else t for n, t in state}
    )
    new.classifier.settled.fill_(True)
    return new
