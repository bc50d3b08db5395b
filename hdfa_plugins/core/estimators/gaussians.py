"""The densities that the paper's engine can add to its distances."""

from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.core.readout import Readout
from hdfa_plugins.geometry.hyperboloid import lift, seen_from
from hdfa_plugins.geometry.numerics import asinhc, dot, log_sinhc


class Gaussians(NamedTuple):
    """Wrapped normals with inverted covariances: Σ⁻¹ = diag(precision) − downdateᵀ downdate."""

    prototype: Tensor  # (..., C, d)
    mean: Tensor  # (..., C, d)
    precision: Tensor  # (..., C, d)
    downdate: Tensor  # (..., C, r, d)
    log_det: Tensor  # (..., C, 1)
    evidence: Tensor  # the weight of the log-likelihood in the logit

    @classmethod
    def of(cls, classes: Classes, evidence: Tensor) -> "Gaussians":
        """Invert by Woodbury's identity."""
        precision = classes.diagonal.reciprocal()
        scaled = classes.factor * precision.unsqueeze(-2)
        inner = scaled @ classes.factor.mT
        identity = torch.eye(inner.shape[-1], dtype=inner.dtype, device=inner.device)
        root = torch.linalg.cholesky_ex(inner + identity).L
        log_det = classes.diagonal.log().sum(-1) + 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        downdate = torch.linalg.solve_triangular(root, scaled, upper=False)
        return cls(
            classes.prototype, classes.mean, precision, downdate, log_det.unsqueeze(-1), evidence
        )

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
