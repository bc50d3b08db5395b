"""How known queries' unknown scores depend on the support's ways and shots."""

from collections.abc import Callable, Iterator

import torch
from sklearn.linear_model import GammaRegressor, Ridge
from torch import Tensor

from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.core.statistics import by_label

SAMPLES = 40  # of each validation class
# The shapes of the episodes that the model is fitted to. Beyond them, its terms level off.
_WAYS = (2, 3, 5, 10, 30)
_MOST_SHOTS = 30
_QUERIES = 6  # a class
_CLASSES = 600  # that are drawn for each number of ways
_LEVELS = 400  # quantiles that are stored
_RIDGE = 1e-6  # which only keeps the regressions regular where the episodes have few shapes
_STEPS = 8  # of the expectile regression
_UPPER = 0.97  # Only the upper tail matters, so the location is this expectile of the scores.

# A support (episodes, ways, shots, d), its mask and queries (episodes, Q, d), to scores.
Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]


class ThresholdModel(StoredModule):
    """A known query scores location + width · ε, where both follow from the classes' shots.

    The location is an expectile regression (Newey and Powell, 1987), and the width a gamma
    regression. Both are fitted to episodes of many shapes, and hold no sample.
    """

    weights: Tensor  # (terms, 2): of the location and the log-width
    levels: Tensor  # quantiles of ε. There are none before `fit`.
    rate: Tensor  # the share of known queries to reject

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weights", torch.zeros(0, 2))
        self.register_buffer("levels", torch.zeros(0))
        self.register_buffer("rate", torch.zeros(()))

    @torch.no_grad()
    def fit(self, score: Scorer, features: Tensor, rows: Tensor, rate: float) -> None:
        """From (N, d) features of the classes `rows`, which `score` has not learned."""
        all_terms, all_scores = [], []
        for support, mask, query, count in _episodes(features, rows):
            all_terms.append(_terms(mask.sum(-1).cpu()).repeat_interleave(count, -2).flatten(0, 1))
            all_scores.append(score(support, mask, query).flatten())
        terms, scores = torch.cat(all_terms), torch.cat(all_scores).cpu().double()
        ridge, weights = Ridge(_RIDGE * len(scores) / 4, fit_intercept=False), None
        for _ in range(_STEPS):
            location = torch.from_numpy(ridge.fit(terms.numpy(), scores.numpy(), weights).coef_)
            errors = scores - terms @ location
            weights = torch.where(errors > 0, _UPPER, 1 - _UPPER).numpy()
        # The mean of the tail above the location is log-linear in the terms. The first term is 1.
        gamma = GammaRegressor(alpha=_RIDGE, solver="newton-cholesky")
        gamma.fit(terms[:, 1:].numpy(), (errors.relu() + 1e-12).numpy())
        width = terms.new_tensor([gamma.intercept_, *gamma.coef_])
        shares = (torch.arange(_LEVELS).to(terms) + 0.5) / _LEVELS
        self.levels = (errors / (terms @ width).exp()).quantile(shares).float().to(self.rate)
        self.weights = torch.stack([location, width], 1).float().to(self.rate)
        self.rate = self.rate.new_tensor(rate)

    def threshold(self, shots: Tensor) -> float:
        """For classes of these `shots` (ways,), whose queries are equally many."""
        weights, levels = self.weights.cpu().double(), self.levels.cpu().double()
        terms = _terms(shots.cpu())[:, : len(weights)]  # Format 3 stored fewer.
        location, width = (terms @ weights).tensor_split(2, -1)
        return float((location + width.exp() * levels).quantile(1 - float(self.rate)))


def _terms(shots: Tensor) -> Tensor:
    """(..., ways) -> (..., ways, terms). Each tends to a limit as the shots or the ways grow."""
    noise = shots.double().rsqrt()
    usual, one = noise.mean(-1, True).expand_as(noise), torch.ones_like(noise)
    few = one / noise.shape[-1]
    by_shots = torch.stack([one, noise, noise**2, usual, noise * usual], -1)
    # All classes together show how much a class varies, by their degrees of freedom.
    unsure = one * (1 + (shots - 1).sum(-1, True).double()).rsqrt()
    pooled = torch.stack([unsure, unsure**2, unsure * noise, unsure * few**0.5], -1)
    # A query that is unlike its own class tends to be nearest to the class with the most shots.
    least = one * noise.amin(-1, True)
    by_ways = (by_shots * few[..., None] ** power for power in (0, 0.5, 1))
    return torch.cat([*by_ways, pooled, torch.stack([least, least**2], -1)], -1)


def _episodes(features: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
    """Supports with their masks, queries class by class, and how many each class has."""
    groups = list(by_label(rows.cpu()).values())
    size = sorted(map(len, groups))[(len(groups) - 1) // 2]
    groups = [group for group in groups if len(group) >= size]
    queries = max(1, min(_QUERIES, size // 3))
    most = min(_MOST_SHOTS, size - queries)
    for ways in sorted({min(ways, len(groups)) for ways in _WAYS}):
        episodes = _CLASSES // ways
        classes = torch.rand(episodes, len(groups), device="cpu").argsort(1)[:, :ways]
        drawn = [_some(groups[k], most + queries) for k in classes.flatten().tolist()]
        x = features[torch.stack(drawn).to(features.device)].unflatten(0, classes.shape)
        # Shots are log-uniform. Each episode has two numbers of them, in any proportion.
        pair = ((most + 1) ** torch.rand(episodes, 2, device="cpu")).long()
        odds = torch.rand(episodes, 1 + ways, device="cpu")
        shots = pair.gather(1, (odds[:, 1:] < 2 * odds[:, :1] - 1).long())
        mask = (torch.arange(most, device="cpu") < shots[..., None]).to(x.device)
        yield x[:, :, :most], mask, x[:, :, most:].flatten(1, 2), queries


def _some(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randperm(len(rows), device="cpu")[:count]]
