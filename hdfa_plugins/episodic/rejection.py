"""Scoring how unlike every known class a query is."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import like
from hdfa_plugins.episodic.thresholds import ScoreLaw

_CUES = 5
_SHARPNESS = 20.0  # Cues are cosines and distances near 1, whose differences are about 0.05.
_RIDGE = 3e-3


def cues_of(
    closeness: Tensor,
    query: Tensor,
    means: Tensor,
    landmarks: Tensor,
    kept: Tensor | None,
    unknown: Tensor | None = None,
) -> Tensor:
    """(..., Q, 5 or 6) signs that a query is known, from its `closeness` (..., Q, C) to classes.

    They are its closeness to the best class, and how that stands against the average class, all
    classes softly, the plain class means and the base classes. The sixth is the readout's own
    `unknown` score, if it has one.
    """
    best = closeness.amax(-1)
    cosine = (query @ nn.functional.normalize(means, dim=-1).mT).amax(-1)
    base = query @ landmarks.mT
    if kept is not None:
        base = base.masked_fill(~kept.unsqueeze(-2), -1)

    def soft_best(values: Tensor) -> Tensor:
        if not values.shape[-1]:
            return best
        return (_SHARPNESS * values).logsumexp(-1) / _SHARPNESS

    others = [closeness.mean(-1), soft_best(closeness)]
    cues = [best, *(best - other for other in others), cosine, soft_best(base)]
    return torch.stack(cues if unknown is None else [*cues, -unknown / _SHARPNESS], -1)


def auroc(score: Tensor, unknown: Tensor) -> Tensor:
    """The chance that an unknown query outscores a known one, per episode: (..., Q) -> (...)."""
    known, score = score.masked_fill(unknown, torch.inf).sort().values, score.contiguous()
    # Each query's count of known ones below it, twice, so that a tie counts half.
    below = torch.searchsorted(known, score) + torch.searchsorted(known, score, right=True)
    return (below * unknown).sum(-1) / (2 * unknown.sum(-1) * (~unknown).sum(-1))


def ranking_loss(score: Tensor, unknown: Tensor) -> Tensor:
    """A smooth stand-in for 1 − AUROC; zero where no query is unknown."""
    gap = score.unsqueeze(-1) - score.unsqueeze(-2)
    pairs = unknown.unsqueeze(-1) & ~unknown.unsqueeze(-2)
    return (nn.functional.softplus(-_SHARPNESS * gap) * pairs).sum() / pairs.sum().clamp_min(1)


class Rejector(nn.Module):
    """A weighted sum of the cues. It starts as the readout's score, or the least distance."""

    weights: Tensor
    threshold: Tensor  # for the ways and shots that it was fitted on. `law` has those of others.

    def __init__(self, reads_unknown: bool = False) -> None:
        super().__init__()
        self.register_buffer(
            "weights", torch.tensor([-1.0, 0, 0, 0, 0, 1]) if reads_unknown else torch.zeros(_CUES)
        )
        self.register_buffer("threshold", torch.tensor(torch.inf))
        self.law = ScoreLaw()

    def forward(self, cues: Tensor) -> Tensor:
        return -cues[..., 0] - cues @ self.weights

    def fit(
        self, cues: Sequence[Tensor], unknown: Sequence[Tensor], false_rejection: float
    ) -> None:
        """Refit the weights, then set the threshold that rejects that share of known queries.

        Without unknown queries the weights stay as they are.
        """
        gaps = []
        for values, flags in zip(cues, unknown, strict=True):
            values = values.reshape(-1, *values.shape[-2:])
            flags = flags.reshape(-1, flags.shape[-1])
            # Neighbours at several offsets stand in for all pairs.
            for offset in range(1, flags.shape[1], max(1, flags.shape[1] // 12)):
                pairs = ~flags & flags.roll(offset, 1)
                gaps.append((values - values.roll(offset, 1))[pairs])
        if any(map(len, gaps)):
            self._regress(_SHARPNESS * torch.cat(gaps))
        known = torch.cat(
            [self(values)[~flags] for values, flags in zip(cues, unknown, strict=True)]
        )
        self.threshold = known.detach().cpu().quantile(1 - false_rejection).to(known.device)

    def _regress(self, gaps: Tensor) -> None:
        """Logistic regression on known-minus-unknown differences of cues."""
        # The cues are nearly collinear: in float32 the search stops short.
        gaps = gaps.cpu().double()
        weights = gaps.new_zeros(len(self.weights), requires_grad=True)
        optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            value = nn.functional.softplus(-gaps[:, 0] - gaps @ weights).mean()
            value = value + _RIDGE / 2 * weights.square().sum()
            value.backward()
            return value.detach()

        optimizer.step(loss)
        self.weights = like(weights.detach(), self.weights)
