"""Scoring how unlike every known class a query is."""

from collections.abc import Sequence

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from hdfa_plugins._support.devices import like
from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.episodic.thresholds import ThresholdModel

_FEATURES = 5
_SHARPNESS = 20.0  # The cosines and distances are near 1, and differ by about 0.05.
_RIDGE = 3e-3  # of the logistic regression, for each pair of queries


def ood_features(
    closeness: Tensor,
    query: Tensor,
    means: Tensor,
    base_directions: Tensor,
    kept: Tensor | None,
    unknown: Tensor | None = None,
) -> Tensor:
    """(..., Q, 5 or 6) OOD features, from a query's `closeness` (..., Q, C) to the classes.

    They are its closeness to the best class, and how that stands against the average class, all
    classes softly, the plain class means and the base classes. The sixth is the readout's own
    `unknown` score, if it has one.
    """
    best = closeness.amax(-1)
    cosine = (query @ nn.functional.normalize(means, dim=-1).mT).amax(-1)
    base = query @ base_directions.mT
    if kept is not None:
        base = base.masked_fill(~kept.unsqueeze(-2), -1)

    def soft_best(values: Tensor) -> Tensor:
        if not values.shape[-1]:
            return best
        return (_SHARPNESS * values).logsumexp(-1) / _SHARPNESS

    others = [closeness.mean(-1), soft_best(closeness)]
    features = [best, *(best - other for other in others), cosine, soft_best(base)]
    return torch.stack(features if unknown is None else [*features, -unknown / _SHARPNESS], -1)


def auroc(score: Tensor, unknown: Tensor) -> Tensor:
    """How often an unknown query outscores a known one, per episode: (..., Q) -> (...)."""
    known, score = score.masked_fill(unknown, torch.inf).sort().values, score.contiguous()
    # Each query's count of known ones below it, twice, so that a tie counts half.
    below = torch.searchsorted(known, score) + torch.searchsorted(known, score, right=True)
    return (below * unknown).sum(-1) / (2 * unknown.sum(-1) * (~unknown).sum(-1))


def ranking_loss(score: Tensor, unknown: Tensor) -> Tensor:
    """A smooth stand-in for 1 − AUROC; zero where no query is unknown."""
    gap = score.unsqueeze(-1) - score.unsqueeze(-2)
    pairs = unknown.unsqueeze(-1) & ~unknown.unsqueeze(-2)
    return (nn.functional.softplus(-_SHARPNESS * gap) * pairs).sum() / pairs.sum().clamp_min(1)


class Rejector(StoredModule):
    """A weighted sum of OOD features. It starts as the readout's score, or the least distance."""

    weights: Tensor
    threshold: Tensor  # for the ways and shots that it was fitted on. `thresholds` has the others.

    def __init__(self, reads_unknown: bool = False) -> None:
        super().__init__()
        self.register_buffer(
            "weights",
            torch.tensor([-1.0, 0, 0, 0, 0, 1]) if reads_unknown else torch.zeros(_FEATURES),
        )
        self.register_buffer("threshold", torch.tensor(torch.inf))
        self.thresholds = ThresholdModel()

    def forward(self, features: Tensor) -> Tensor:
        return -features[..., 0] - features @ self.weights

    def fit(
        self, features: Sequence[Tensor], unknown: Sequence[Tensor], false_rejection: float
    ) -> None:
        """Refit the weights, then set the threshold that rejects that share of known queries.

        Without unknown queries the weights stay as they are.
        """
        gaps = []
        for values, flags in zip(features, unknown, strict=True):
            values = values.reshape(-1, *values.shape[-2:])
            flags = flags.reshape(-1, flags.shape[-1])
            # Neighbours at several offsets stand in for all pairs.
            for offset in range(1, flags.shape[1], max(1, flags.shape[1] // 12)):
                pairs = ~flags & flags.roll(offset, 1)
                gaps.append((values - values.roll(offset, 1))[pairs])
        if any(map(len, gaps)):
            self._regress(_SHARPNESS * torch.cat(gaps))
        known = torch.cat(
            [self(values)[~flags] for values, flags in zip(features, unknown, strict=True)]
        )
        self.threshold = known.detach().cpu().quantile(1 - false_rejection).to(known.device)

    def _regress(self, gaps: Tensor) -> None:
        """Logistic regression on known-minus-unknown differences, as in RankNet (Burges, 2005)."""
        both, count = torch.cat([gaps, -gaps]).detach().cpu().double().numpy(), 2 * len(gaps)
        # The features are nearly collinear, which a second-order solver takes in a few steps.
        options = {"C": 1 / (_RIDGE * count), "fit_intercept": False, "solver": "newton-cholesky"}
        fitted = LogisticRegression(**options).fit(both, [1] * len(gaps) + [0] * len(gaps))
        weights = torch.from_numpy(fitted.coef_[0])
        weights[0] -= 1  # `forward` always counts the first feature once.
        self.weights = like(weights, self.weights)
