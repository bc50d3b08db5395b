"""The likelihood readout for the paper's estimator. The paper itself reads distances alone."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Self

import torch
from torch import Tensor

from hdfa_plugins.core.batched import woodbury
from hdfa_plugins.core.distributions import ClassNormals, Density, Readout
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.geometry.hyperboloid import lift, seen_from
from hdfa_plugins.geometry.numerics import asinhc, dot, log_sinhc

# On held-out data, an allowance in 1 / n was too much for one sample and too little for 20.
_EXTRA_COUNT = 3


@dataclass(frozen=True)
class WrappedDensity(Density, name="local"):
    """Wrapped normals with inverted covariances: Σ⁻¹ = diag(precision) − downdateᵀ downdate."""

    prototype: Tensor  # (..., C, d)
    mean: Tensor  # (..., C, d)
    precision: Tensor  # (..., C, d)
    downdate: Tensor  # (..., C, r, d)
    log_det: Tensor  # (..., C, 1)
    evidence: Tensor  # the weight of the log-likelihood in the logit

    @classmethod
    def of(
        cls, classes: ClassNormals, moments: Moments, values: SimpleNamespace, allowance: float
    ) -> Self:
        """The classes' density, with each covariance shrunk further toward the shared one.

        Of the hyperparameters' `values`, `readout_odds` weighs a class's covariance against the
        shared one, `ridge` is added in mean eigenvalues, and `log_det_weight` weighs log det Σ.

        A mean of n samples is off by enough to add about dimensions / n to each squared
        Mahalanobis distance. Without an `allowance` for that, few samples would lose to many.
        """
        spectrum, share = moments.spectrum, values.readout_odds / (1 + values.readout_odds)
        ridge = values.ridge * spectrum.mean(-1, keepdim=True)
        shared, own = (1 - share) * spectrum + ridge, share / values.strength
        precision = (own * classes.diagonal + shared).reciprocal()
        downdate, log_det = woodbury(classes.factor, (own * precision).sqrt(), jitter=0)
        downdate = downdate * precision.sqrt().unsqueeze(-2)
        log_det = values.log_det_weight * (log_det - precision.log().sum(-1, keepdim=True))
        dimensions = (spectrum / (spectrum + ridge)).sum(-1, keepdim=True)
        log_det = log_det - allowance * dimensions / (moments.count + _EXTRA_COUNT)
        return cls(classes.prototype, classes.mean, precision, downdate, log_det, values.evidence)

    def logits(self, x: Tensor, distances: Tensor, readout: Readout) -> Tensor:
        """−scale · d(x, w) + evidence · log P(x). Synthetic classes are as likely as the best."""
        likelihood = self.log_likelihood(x, readout.kappa)
        relative = self.evidence * (likelihood - likelihood.amax(-1, keepdim=True))
        synthetic = distances.shape[-1] - readout.real
        return torch.nn.functional.pad(relative, (0, synthetic)) - readout.scale * distances

    def log_likelihood(self, x: Tensor, kappa: Tensor) -> Tensor:
        """log P(x) of tangent vectors (..., N, d) -> (..., N, C), up to one constant for all."""
        # v = log₀(−p ⊕ x) = α (X + β P), so (v − μ)ᵀ Σ⁻¹ (v − μ) expands into Gram products.
        k4, p, point = 4 * kappa**2, lift(self.prototype, kappa), lift(x, kappa)
        beta, norm2 = seen_from(p, point, kappa)
        alpha = asinhc(k4 * norm2)
        columns, axis = point.space.mT, self.precision * p.space
        square = self.precision @ columns.square() + beta * (
            2 * axis @ columns + beta * dot(axis, p.space)
        )
        cross = (self.precision * self.mean) @ columns + beta * dot(axis, self.mean)
        mahalanobis = alpha * (alpha * square - 2 * cross) + dot(self.precision, self.mean**2)
        if self.downdate.shape[-2]:
            images = (self.downdate.flatten(-3, -2) @ columns).unflatten(
                -2, self.downdate.shape[-3:-1]
            )
            of_axis, of_mean = (self.downdate @ torch.stack([p.space, self.mean], -1)).chunk(2, -1)
            images = alpha.unsqueeze(-2) * images.addcmul(beta.unsqueeze(-2), of_axis) - of_mean
            mahalanobis = mahalanobis - images.square().sum(-2)
        volume = (x.shape[-1] - 1) * log_sinhc(k4 * norm2 * alpha**2)
        return (-(mahalanobis + self.log_det) / 2 - volume).mT
