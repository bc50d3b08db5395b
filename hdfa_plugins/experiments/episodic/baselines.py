"""The few-shot methods that HDFA is compared with. Each rejects by its nearest class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hdfa_plugins._support.messages import Table
from hdfa_plugins.core.statistics import centred
from hdfa_plugins.episodic.base_classes import BaseMetric
from hdfa_plugins.episodic.learner import Batch, Method, Scores, choose_metric, nearest_mean
from hdfa_plugins.episodic.transduction import transduce

_SCALE = 10.0  # from cosines to logits


class ProtoNet:
    """The squared distance to each class's mean (Snell et al., 2017)."""

    def __init__(self, features: Tensor, rows: Tensor, validation: Sequence[Batch]) -> None:
        pass

    def __call__(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Scores:
        logits = -torch.cdist(query, centred(support, mask)[1]).square()
        return Scores(logits, -logits.amax(-1))


class SimpleShot:
    """The cosine to each class's mean, around the base classes' centre (Wang et al., 2019)."""

    def __init__(self, features: Tensor, rows: Tensor, validation: Sequence[Batch]) -> None:
        self.centre = features.mean(0)

    def __call__(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Scores:
        return nearest_mean(lambda x: x - self.centre, support, query, mask)


class Whitened:
    """The same after whitening by the base classes' covariance, shrunk as validates best."""

    def __init__(self, features: Tensor, rows: Tensor, validation: Sequence[Batch]) -> None:
        self.metric = BaseMetric(features.shape[1]).to(features.device)
        self.metric.fit(features, rows)
        choose_metric(self.metric, validation, boosts=[0.0])

    def __call__(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Scores:
        return nearest_mean(self.metric, support, query, mask)


class WhitenedTogether(Whitened):
    """The same, and then the queries inform each other as they do in HDFA."""

    def __call__(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Scores:
        cosines, unknown = super().__call__(support, query, mask)
        return Scores(
            transduce(_SCALE * cosines, self.metric(support), self.metric(query), mask), unknown
        )


@dataclass(frozen=True)
class Own:
    """A user's method, which answers one episode: (support, labels, query) to logits."""

    answer: Callable[[Tensor, Tensor, Tensor], Tensor]

    def __call__(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Scores:
        ways, shots = support.shape[-3:-1]
        labels = torch.arange(ways, device=support.device).repeat_interleave(shots)
        found = []
        real = torch.ones_like(support[..., 0], dtype=torch.bool) if mask is None else mask
        for known, rows, asked in zip(support.flatten(1, 2), real.flatten(1), query, strict=True):
            # It may fit itself to the support, so it gets gradients, and copies of its own.
            with torch.enable_grad():
                answer = self.answer(known[rows], labels[rows], asked.clone())
            found.append(torch.as_tensor(answer).detach().to(query))
            if found[-1].shape != (len(asked), ways):
                raise ValueError(
                    f"Your method must return logits of shape {(len(asked), ways)}, one row a "
                    f"query, but gave {tuple(found[-1].shape)}."
                )
        logits = torch.stack(found)
        return Scores(logits, -logits.amax(-1))


# Each is made from the base classes' features (N, d) and class rows (N,), and validation episodes.
Baseline = Callable[[Tensor, Tensor, Sequence[Batch]], Method]
BASELINES = Table[Baseline](
    "baseline", {"protonet": ProtoNet, "simpleshot": SimpleShot, "whitened": Whitened}
)
