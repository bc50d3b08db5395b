"""How well known distributions are recovered from five samples each.

Distributions come in sets of five, as classes come in an episode, and a set has one curvature.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins.core.estimators.paper import PaperEstimator
from hdfa_plugins.core.inner_loop import fit_readout
from hdfa_plugins.core.meta_training import meta_train
from hdfa_plugins.core.settings import EPISODIC_CONSTANTS, Settings
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.geometry.hyperboloid import translate
from hdfa_plugins.geometry.numerics import dot, log_sinhc

DIM, WAYS, SHOTS, GROUPS = 16, 5, 5, 8
FLAT, LEAST_CURVED, MOST_CURVED = 1e-8, 0.1, 1.0  # |c|
_QUERIES, _BATCH, _TUNING_SETS, _VALIDATION_SETS = 15, 32, 2000, 200


class Parameters(NamedTuple):
    """Distributions x = mean ⊕ exp₀(v), v ~ N(0, covariance), in tangent vectors at the origin."""

    mean: Tensor  # (sets, WAYS, d)
    covariance: Tensor  # (sets, WAYS, d, d)
    curvature: Tensor  # (sets, 1, 1): |c|

    def sample(self, count: int) -> Tensor:
        noise = torch.randn(*self.mean.shape[:-1], count, DIM)
        v = noise @ torch.linalg.cholesky(self.covariance).mT
        return translate(self.mean.unsqueeze(-2), v, self.curvature.sqrt().unsqueeze(-1))

    def errors(self, truth: "Parameters") -> Tensor:
        """The squared error of each parameter, summed over its entries, (3,)."""
        mean, covariance, curvature = ((a - b).square() for a, b in zip(self, truth, strict=True))
        return torch.stack([mean.sum(-1).mean(), covariance.sum((-2, -1)).mean(), curvature.mean()])


Recover = Callable[[Tensor], Parameters]  # from samples (sets, WAYS, SHOTS, d)


class Family:
    """Random distributions that, like real classes, fall into groups and spread in related ways.

    A mean is one of 8 group centres plus noise. A covariance is a decaying spectrum, randomly
    mixed, times a size that is partly its group's and partly its own.
    """

    def __init__(self, curved: bool) -> None:
        self.curved = curved
        self.least, self.most = (LEAST_CURVED, MOST_CURVED) if curved else (FLAT, FLAT)
        self.centres = 0.7 * nn.functional.normalize(torch.randn(GROUPS, DIM), dim=-1)
        self.log_sizes = 0.2 * torch.randn(GROUPS, 1, 1)
        decay = 1 / torch.arange(1.0, DIM + 1)
        self.deviations = (0.5 * decay / decay.sum()).sqrt()

    def draw(self, sets: int) -> Parameters:
        group = torch.randint(GROUPS, (sets, WAYS))
        mean = self.centres[group] + torch.randn(sets, WAYS, DIM) * (0.4 / DIM**0.5)
        mixing = torch.eye(DIM) + torch.randn(sets, WAYS, DIM, DIM) * (0.5 / DIM**0.5)
        size = (self.log_sizes[group] + 0.2 * torch.randn(sets, WAYS, 1, 1)).exp()
        root = size * self.deviations[:, None] * mixing
        curvature = torch.empty(sets, 1, 1).uniform_(self.least, self.most)
        covariance = root @ root.mT + 1e-5 * torch.eye(DIM)
        return Parameters(mean, covariance, curvature)

    def likeliest(self, samples: Tensor) -> Tensor:
        """Each set's curvature by maximum likelihood, within the family's range."""
        grid = torch.linspace(self.least, self.most, 10 if self.least < self.most else 1)
        likelihoods = torch.stack([_likelihood(samples, c.sqrt()) for c in grid])
        return grid[likelihoods.argmax(0)].view(-1, 1, 1)


def run_recovery(
    curved: bool, *, distributions: int = 1000, steps: int = 600, seed: int = 0
) -> dict[str, list[float]]:
    """Each method's squared errors of mean, covariance and curvature, on the same new samples."""
    with seeded(seed):
        family = Family(curved)
        truth, tuning = family.draw(math.ceil(distributions / WAYS)), family.draw(_TUNING_SETS)
        samples = truth.sample(SHOTS)
        methods: dict[str, Recover] = {"direct": lambda x: direct(x, family.likeliest(x))}
        if curved:
            methods["direct, told the curvature"] = lambda x: direct(x, truth.curvature)
        methods["tuned shrinkage"] = tuned_shrinkage(family, tuning)
        spectrum = tuning.covariance.mean((0, 1)).diagonal()
        methods["untrained ODEs"] = train_odes(family, spectrum, 0, seed)
        methods["ODEs, squared error"] = train_odes(family, spectrum, steps, seed)
        if curved:
            methods["ODEs, bi-level"] = train_odes(family, spectrum, steps // 2, seed, True)
        with torch.no_grad():
            return {name: f(samples).errors(truth).tolist() for name, f in methods.items()}


def direct(samples: Tensor, curvature: Tensor) -> Parameters:
    """The Fréchet mean and the sample covariance about it."""
    mean, v = _centred(samples, curvature.sqrt().unsqueeze(-1))
    return Parameters(mean.squeeze(-2), v.mT @ v / (v.shape[-2] - 1), curvature)


def _centred(samples: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """The Fréchet mean, and the samples as seen from it. Whole steps overshoot in curved space."""
    mean = samples.mean(-2, keepdim=True)
    for _ in range(6):
        mean = translate(mean, translate(-mean, samples, kappa).mean(-2, keepdim=True) / 2, kappa)
    return mean, translate(-mean, samples, kappa)


def _likelihood(samples: Tensor, kappa: Tensor) -> Tensor:
    """Of each set, under round wrapped normals: five samples cannot fix a whole covariance.

    The density is per volume of the samples' own coordinates, so that curvatures compare.
    """
    _, v = _centred(samples, kappa)
    volume = log_sinhc(4 * kappa**2 * dot(samples, samples)) - log_sinhc(4 * kappa**2 * dot(v, v))
    log_variance = v.square().mean((-2, -1), keepdim=True).log()
    return ((DIM - 1) * volume - DIM / 2 * log_variance).sum((1, 2, 3))


def tuned_shrinkage(family: Family, truth: Parameters) -> Recover:
    """Shrink direct estimates toward the family's averages, with the least error on `truth`.

    The mean gets a whole matrix. The covariance weighs itself, and the average one both as it is
    and scaled to the sample's trace.
    """
    average = truth.covariance.mean((0, 1))

    def designs(samples: Tensor) -> list[Tensor]:
        # The likeliest curvature is noisy enough to spoil the moments, so they take the average.
        mean, covariance, _ = direct(samples, truth.curvature.mean(0, keepdim=True))
        trace = covariance.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        return [
            nn.functional.pad(mean, (0, 1), value=1.0),
            torch.stack([covariance, average.expand_as(covariance), trace * average], -1),
            nn.functional.pad(family.likeliest(samples), (0, 1), value=1.0),
        ]

    weights = []
    for design, target in zip(designs(truth.sample(SHOTS)), truth, strict=True):
        rows = design.flatten(0, -2).double()
        moment = rows.mT @ target.reshape(len(rows), -1).double()
        weights.append((torch.linalg.pinv(rows.mT @ rows) @ moment).float())

    def recover(samples: Tensor) -> Parameters:
        mean, covariance, curvature = map(torch.matmul, designs(samples), weights)
        return Parameters(mean, covariance.squeeze(-1), curvature)

    return recover


def train_odes(
    family: Family, spectrum: Tensor, steps: int, seed: int, bi_level: bool = False
) -> Recover:
    """Train F1 to F3 on the parameters' squared error, or bi-level, which sees only labels."""
    settings = Settings.episodic(
        pairs=0,
        readout="distance",
        curvature=-(family.least + family.most) / 2,
        learn_curvature=family.curved,
        meta_steps=steps,
        meta_lr=1e-3 if bi_level else 3e-3,
        seed=seed,
    )
    estimator = PaperEstimator(DIM, settings, EPISODIC_CONSTANTS)

    def recover(samples: Tensor) -> Parameters:
        real, _, kappa, *_ = estimator(Moments.from_samples(samples, spectrum))
        covariance = real.diagonal.diag_embed() + real.factor.mT @ real.factor
        return Parameters(translate(real.prototype, real.mean, kappa), covariance, kappa**2)

    def loss(sets: int) -> Tensor:
        truth = family.draw(sets)
        support, query = truth.sample(SHOTS + _QUERIES).split([SHOTS, _QUERIES], -2)
        if not bi_level:
            # In logarithms, so that no parameter's unit decides its weight.
            return recover(support).errors(truth)[: 3 if family.curved else 2].log().sum()
        readout = fit_readout(estimator(Moments.from_samples(support, spectrum)), settings)
        labels = torch.arange(WAYS).repeat_interleave(_QUERIES).expand(sets, -1)
        return nn.functional.cross_entropy(readout.logits(query.flatten(1, 2)).mT, labels)

    def validate() -> float:
        with seeded(seed + 2**20):
            return -float(loss(_VALIDATION_SETS))

    meta_train(estimator, lambda: loss(_BATCH), validate, settings)
    return recover
