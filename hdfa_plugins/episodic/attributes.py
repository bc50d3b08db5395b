"""Regressing class means on attributes, and scoring the result.

The regression follows Changpinyo et al., "Predicting Visual Exemplars of Unseen Classes for
Zero-Shot Learning", ICCV 2017. The penalty on seen classes is calibrated stacking (Chao et al.,
ECCV 2016).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision, identity_like, in_float64, like
from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.episodic.base_classes import NO_WHITENING, SHRINKAGES, BaseMetric, ascend

# The grids from which validation classes choose.
RIDGES = (0.3, 0.003, 0.03, 0.1, 1.0, 3.0)
POWERS = (1.0, 0.5)
_PENALTIES = 200  # that are tried


class Samples(NamedTuple):
    features: Tensor  # (N, d)
    rows: Tensor  # (N,): each sample's row of `attributes`
    attributes: Tensor  # (C, a)

    def join(self, other: "Samples") -> "Samples":
        shifted = other._replace(rows=other.rows + len(self.attributes))
        return Samples(*map(torch.cat, zip(self, shifted, strict=True)))


class ZeroShotScores(NamedTuple):
    """Each class's accuracy, (..., classes): unseen among unseen, then both kinds among all."""

    t1: Tensor
    unseen: Tensor
    seen: Tensor

    def harmonic(self) -> Tensor:
        unseen, seen = self.unseen.nanmean(-1), self.seen.nanmean(-1)
        return 2 * unseen * seen / (unseen + seen).clamp_min(1e-12)


def class_accuracies(
    logits: Tensor, rows: Tensor, seen: int, penalty: Tensor | float = 0.0
) -> ZeroShotScores:
    """From (N, C + U) logits, `seen` classes first. A class without samples scores NaN.

    `penalty`, one number or (P, 1), is taken off the seen classes' logits.
    """
    old, new = logits[:, :seen].max(-1), logits[:, seen:].max(-1)
    choice = torch.where(old.values - penalty > new.values, old.indices, seen + new.indices)
    counts = rows.bincount(minlength=logits.shape[1])

    def per_class(predicted: Tensor) -> Tensor:
        right = (predicted == rows).to(logits)
        return right.new_zeros(*right.shape[:-1], len(counts)).index_add_(-1, rows, right) / counts

    among_all = per_class(choice)
    t1 = per_class(seen + new.indices)[seen:]
    return ZeroShotScores(t1, among_all[..., seen:], among_all[..., :seen])


def regress(
    seen: Tensor, unseen: Tensor, ridge: Tensor | float, power: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Ridge regression from attributes (C, a) and (U, a), as two maps of the seen classes' means.

    The first, (U, C), gives the unseen classes' means. The second, (C, C), gives the error that
    each seen class's mean would have if it were predicted from the others.

    Let A hold the centred attributes, scaled to a mean squared norm of 1, and M the seen means.
    Minimising ‖[A 1] W − M‖² + λ‖W‖² gives W = [A 1]ᵀ G M, with G = (K + λI)⁻¹ and K = AAᵀ + 1.
    That inverts classes × classes, not attributes × attributes. A class with attributes a is then
    predicted as (aAᵀ + 1) G M: the first map, times M.

    For the second, replace row c of M by its prediction from the other classes, m̂. A fit to that
    has no residual in row c, and the residuals are λ G M. So (G M)_c − G_cc (m_c − m̂) = 0, and the
    error m_c − m̂ is (G M)_c / G_cc, with no fit repeated.
    """
    both = in_float64(torch.cat([seen, unseen]))
    ridge, power = (torch.as_tensor(value).to(both.device).to(both) for value in (ridge, power))
    both, count = both.sign() * both.abs() ** power, len(seen)
    both = both - both[:count].mean(0)
    kernel = both @ both[:count].mT / both[:count].square().sum(-1).mean().clamp_min(1e-30) + 1
    inverse = torch.linalg.inv(kernel[:count] + ridge * identity_like(count, kernel))
    return like(kernel[count:] @ inverse, seen), like(inverse / inverse.diagonal()[:, None], seen)


class AttributeRegression(StoredModule):
    """Regresses class means on attributes, and scores a feature by its cosine to each mean."""

    attributes: Tensor
    counts: Tensor
    choices: Tensor  # The ridge, the power of the attributes, and whatever a subclass adds.
    penalty: Tensor
    _grids: tuple[tuple[float, ...], ...] = (RIDGES, POWERS)

    def __init__(self, dim: int, whiten: bool) -> None:
        super().__init__()
        self.metric, self.whiten = BaseMetric(dim), whiten
        self.register_buffer("attributes", torch.zeros(0, 0))
        self.register_buffer("counts", torch.zeros(0))
        self.register_buffer("choices", torch.tensor([grid[0] for grid in self._grids]))
        self.register_buffer("penalty", torch.tensor(0.0))

    def fit(self, seen: Samples) -> None:
        self.metric.fit(seen.features, seen.rows)
        self.attributes = seen.attributes.to(self.penalty)
        self.counts = seen.rows.bincount().to(self.penalty)

    def fit_most(self, seen: Samples) -> Samples:
        """Fit four in five of each class's samples, and return the others."""
        order, counts = seen.rows.argsort(stable=True), seen.rows.bincount()
        left_out = (order.argsort() - (counts.cumsum(0) - counts)[seen.rows]) % 5 == 1
        if not left_out.any():
            raise ValueError(
                "Every training class has one sample, which leaves none to choose the seen-class "
                "penalty on. Add samples."
            )
        self.fit(seen._replace(features=seen.features[~left_out], rows=seen.rows[~left_out]))
        return seen._replace(features=seen.features[left_out], rows=seen.rows[left_out])

    def forward(self, features: Tensor, unseen: Tensor) -> Tensor:
        """Logits (N, C + U) of the seen classes, penalised, and those with attributes `unseen`."""
        with full_precision(features.device):
            logits = self._logits(self.metric.rotate(features), unseen.to(self.attributes))
        logits[:, : len(self.attributes)] -= self.penalty
        return logits

    @torch.no_grad()
    def choose(self, held_out: Samples, validation: Samples) -> float:
        """Set the shrinkage and the regression that validate best, and return their T1 + H."""
        trial = self._trial(held_out, validation)

        def merit(shrinkage: float, *choices: float) -> float:
            self.metric.adjust(shrinkage, 0.0)
            self.choices.copy_(torch.tensor(choices))
            return trial(self._cosines)

        return merit(*ascend(merit, SHRINKAGES if self.whiten else [NO_WHITENING], *self._grids))

    @torch.no_grad()
    def validate(self, held_out: Samples, validation: Samples) -> float:
        """Set the seen-class penalty that gives the best harmonic mean, and return T1 + H."""
        return self._trial(held_out, validation)(self._logits)

    def _trial(self, held_out: Samples, validation: Samples) -> Callable[..., float]:
        both, seen = held_out.join(validation), len(self.attributes)
        x, unseen = self.metric.rotate(both.features), validation.attributes.to(self.attributes)

        def trial(logits_of: Callable[[Tensor, Tensor], Tensor]) -> float:
            logits = logits_of(x, unseen)
            lead = logits[:, :seen].amax(-1) - logits[:, seen:].amax(-1)
            penalties = (
                lead.cpu().quantile(torch.linspace(0, 1, _PENALTIES).to(lead.dtype)).to(lead)
            )
            scores = class_accuracies(logits, both.rows, seen, penalties[:, None])
            # The peak is flat and jagged, so it is found on a running mean.
            smooth = nn.functional.avg_pool1d(scores.harmonic()[None], 15, 1, 7)[0]
            self.penalty = penalties[smooth.argmax()]
            return float(scores.t1.nanmean() + smooth.max())

        return trial

    def _cosines(self, x: Tensor, unseen: Tensor) -> Tensor:
        seen = self.metric.class_means * self.metric.gain
        predict, _ = regress(self.attributes, unseen, *self.choices[:2])
        return cosine(x * self.metric.gain, torch.cat([seen, predict @ seen]))

    def _logits(self, x: Tensor, unseen: Tensor) -> Tensor:
        return self._cosines(x, unseen)


def cosine(x: Tensor, means: Tensor) -> Tensor:
    return nn.functional.normalize(x, dim=-1) @ nn.functional.normalize(means, dim=-1).mT
