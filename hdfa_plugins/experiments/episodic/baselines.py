"""The few-shot methods that HDFA is compared with. Each rejects by its nearest class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hdfa_plugins._support.devices import identity_like
from hdfa_plugins._support.messages import Table, require_memory
from hdfa_plugins.core.statistics import centred
from hdfa_plugins.episodic.base_classes import BaseMetric, ascend
from hdfa_plugins.episodic.learner import Batch, Method, Scores, choose_metric, merit, nearest_mean
from hdfa_plugins.episodic.transduction import transduce

_SCALE = 10.0  # from cosines to logits
_INVERSE_PENALTIES = (1.0, 0.1, 10.0, 100.0)
_LOGISTIC_STEPS = 60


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


class Logistic:
    """Logistic regression on the support's unit vectors (Tian et al., "Rethinking Few-Shot Image
    Classification", 2020). Validation chooses its C, and whether to centre by the base classes.
    """

    def __init__(self, features: Tensor, rows: Tensor, validation: Sequence[Batch]) -> None:
        base_centre = features.mean(0)

        def merit_at(inverse_penalty: float, centring: float) -> float:
            self.inverse_penalty, self.centre = inverse_penalty, centring * base_centre
            return merit(self, validation)

        merit_at(*ascend(merit_at, _INVERSE_PENALTIES, (1.0, 0.0)))

    def __call__(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Scores:
        ways, shots = support.shape[-3:-1]
        needed = 16 * support[..., 0].numel() * ways * shots
        require_memory(needed, "Comparing the support's samples", "Leave logistic out.")
        x, query = (normalize(t - self.centre, dim=-1) for t in (support.flatten(-3, -2), query))
        real = torch.ones_like(x[..., :1]) if mask is None else mask.flatten(-2)[..., None].to(x)
        targets = identity_like(ways, x).repeat_interleave(shots, 0)
        # The weights are combinations of the support's samples, and the 1 gives an intercept.
        kernel = (x @ x.mT + 1) * real * real.mT
        logits = (query @ x.mT + 1) @ (_dual_weights(kernel, targets, self.inverse_penalty) * real)
        return Scores(logits, -logits.amax(-1))


def _dual_weights(kernel: Tensor, targets: Tensor, inverse_penalty: float) -> Tensor:
    """The A that minimises tr(AᵀKA) / 2C + the summed cross-entropy of the logits KA.

    scikit-learn would take one episode at a time. This is Böhning's (1992) bound on the Hessian,
    with Nesterov's momentum, for all episodes of a batch at once.
    """
    bound = kernel / 2 + identity_like(kernel.shape[-1], kernel) / inverse_penalty
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(bound))
    weights = ahead = torch.zeros_like(kernel @ targets)
    for step in range(_LOGISTIC_STEPS):
        gradient = (kernel @ ahead).softmax(-1) - targets + ahead / inverse_penalty
        earlier, weights = weights, ahead - inverse @ gradient
        ahead = weights + step / (step + 3) * (weights - earlier)
    return weights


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
    "baseline",
    {"protonet": ProtoNet, "simpleshot": SimpleShot, "whitened": Whitened, "logistic": Logistic},
)
