"""How known queries' unknown scores depend on the support's ways and shots."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hdfa_plugins._migrations.tensors import absent_hook
from hdfa_plugins._support.devices import identity_like
from hdfa_plugins._support.modules import GrowingModule
from hdfa_plugins.core.moments import by_label

SAMPLES = 40  # of each validation class
_WAYS, _MOST_SHOTS, _QUERIES = (2, 3, 5, 10, 30), 30, 6
_CLASSES = 600  # that are drawn for each number of ways
_LEVELS, _RIDGE, _STEPS = 400, 1e-6, 8
_UPPER = 0.9  # Only the upper tail matters, so the location is this expectile of the scores.

# A support (episodes, ways, shots, d), its mask and queries (episodes, Q, d), to scores.
Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]


class ScoreLaw(GrowingModule):
    """A known query scores location + width · ε, where both follow from the classes' shots.

    It is fitted to episodes of many shapes, and holds no sample.
    """

    weights: Tensor  # (terms, 2): of the location and the log-width
    levels: Tensor  # quantiles of ε. There are none before `fit`.
    rate: Tensor  # the share of known queries to reject

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weights", torch.zeros(0, 2))
        self.register_buffer("levels", torch.zeros(0))
        self.register_buffer("rate", torch.zeros(()))
        self.register_load_state_dict_pre_hook(absent_hook)

    @torch.no_grad()
    def fit(self, score: Scorer, features: Tensor, rows: Tensor, rate: float) -> None:
        """From (N, d) features of the classes `rows`, which `score` has not learned."""
        found = [
            (_terms(mask.sum(-1).cpu()).repeat_interleave(count, -2), score(support, mask, query))
            for support, mask, query, count in _episodes(features, rows)
        ]
        terms = torch.cat([own.flatten(0, 1) for own, _ in found])
        scores = torch.cat([own.flatten() for _, own in found]).cpu().double()
        location = (solved := _regression(terms, torch.ones_like(scores))) @ scores
        for _ in range(_STEPS):
            say = torch.where(scores > terms @ location, _UPPER, 1 - _UPPER).to(scores)
            location = _regression(terms, say) @ scores
        errors = scores - terms @ location
        # The mean of the tail above it is log-linear, as in a gamma regression.
        above = errors.relu() + 1e-12
        width = solved @ above.mean().log().expand_as(above)
        for _ in range(_STEPS):
            width = width + solved @ (above / (terms @ width).exp() - 1)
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


def _regression(terms: Tensor, say: Tensor) -> Tensor:
    """The matrix that takes (N,) targets to their weighted least-squares coefficients."""
    weighted, identity = terms.mT * say, identity_like(terms.shape[1], terms)
    return torch.linalg.solve(weighted @ terms + _RIDGE * say.sum() * identity, weighted)


def _terms(shots: Tensor) -> Tensor:
    """(..., ways) -> (..., ways, terms). Each tends to a limit as the shots or the ways grow."""
    own = shots.double().rsqrt()
    usual, one = own.mean(-1, True).expand_as(own), torch.ones_like(own)
    few = one / own.shape[-1]
    by_shots = torch.stack([one, own, own**2, usual, own * usual], -1)
    # All classes together show how much a class varies, by their degrees of freedom.
    unsure = one * (1 + (shots - 1).sum(-1, True).double()).rsqrt()
    pooled = torch.stack([unsure, unsure**2, unsure * own, unsure * few**0.5], -1)
    return torch.cat([*(by_shots * few[..., None] ** power for power in (0, 0.5, 1)), pooled], -1)


def _episodes(features: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
    """Supports with their masks, queries class by class, and how many each class has."""
    groups = list(by_label(rows.cpu()).values())
    size = sorted(map(len, groups))[(len(groups) - 1) // 2]
    groups = [own for own in groups if len(own) >= size]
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
