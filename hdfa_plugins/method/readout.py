"""From fitted weights and distributions to logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.table import Table
from hdfa_plugins._support.torch_internals import is_traced
from hdfa_plugins.geometry._hyperboloid import gram_distance, lift, seen_from
from hdfa_plugins.geometry._numerics import asinhc, dot, log_sinhc
from hdfa_plugins.method.distributions import Classes
from hdfa_plugins.method.embedding import bound
from hdfa_plugins.method.knobs import Knobs
from hdfa_plugins.method.shipped.student import StudentT

_CHUNK_ELEMENTS = 2**23


class Density(NamedTuple):
    """Wrapped normals with inverted covariances: Σ⁻¹ = diag(precision) − downdateᵀ downdate."""

    prototype: Tensor  # (..., C, d)
    mean: Tensor  # (..., C, d)
    precision: Tensor  # (..., C, d)
    downdate: Tensor  # (..., C, r, d)
    log_det: Tensor  # (..., C, 1)

    @classmethod
    def of(cls, classes: Classes) -> "Density":
        """Invert by Woodbury's identity."""
        precision = classes.diagonal.reciprocal()
        scaled = classes.factor * precision.unsqueeze(-2)
        inner = scaled @ classes.factor.mT
        identity = torch.eye(inner.shape[-1], dtype=inner.dtype, device=inner.device)
        root = torch.linalg.cholesky_ex(inner + identity).L
        log_det = classes.diagonal.log().sum(-1) + 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        downdate = torch.linalg.solve_triangular(root, scaled, upper=False)
        return cls(classes.prototype, classes.mean, precision, downdate, log_det.unsqueeze(-1))

    def log_likelihood(self, x: Tensor, kappa: Tensor) -> Tensor:
        """log P(x) of tangent vectors (..., N, d) -> (..., N, C), up to one constant for all."""
        if is_traced():
            return self._chunk(x, kappa).mT
        rows = max(1, _CHUNK_ELEMENTS // max(1, self.downdate.shape[:-1].numel()))
        return torch.cat([self._chunk(part, kappa) for part in x.split(rows, -2)], -1).mT

    def _chunk(self, x: Tensor, kappa: Tensor) -> Tensor:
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
        return -(mahalanobis + self.log_det) / 2 - volume


class Readout(NamedTuple):
    """logit = −scale · d(x, w) + what the class's density adds.

    A Gaussian `density` adds evidence · log P(x). The shipped estimator's `student` also gives each
    class a scale of its own. With neither, this is the paper's readout.
    """

    weights: Tensor  # (..., C + P, d): real classes, then synthetic ones
    real: int  # C
    kappa: Tensor  # (..., 1, 1)
    scale: Tensor
    evidence: Tensor
    density: Density | None = None
    student: StudentT | None = None
    basis: Tensor | None = None  # (d, d): the densities' axes, where they are not the weights'
    bounded: bool = True  # whether inputs are in the ball already

    def logits(self, x: Tensor) -> Tensor:
        """(..., N, d) -> (..., N, C), over the real classes."""
        return self.all_logits(x)[..., : self.real]

    def all_logits(self, x: Tensor) -> Tensor:
        """(..., N, d) -> (..., N, C + P). Synthetic classes are as likely as the best real one."""
        if self.student is not None:
            return self.student.terms(self._turned(x), self.nearness(x)).logits
        logits = -self.scale * self.distances(x)
        if self.density is None:
            return logits
        likelihood = self.density.log_likelihood(self._turned(x), self.kappa)
        relative = self.evidence * (likelihood - likelihood.amax(-1, keepdim=True))
        return logits + torch.nn.functional.pad(relative, (0, logits.shape[-1] - self.real))

    def logits_and_unknown(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits (..., N, C), and the shipped estimator's unknown score (..., N)."""
        assert self.student is not None
        nearness = self.nearness(x)
        terms = self.student.terms(self._turned(x), nearness)
        return terms.logits, self.student.unknown(terms, nearness)

    def distances(self, x: Tensor) -> Tensor:
        return gram_distance(x if self.bounded else bound(x, 1.0), self.weights, self.kappa)

    def nearness(self, x: Tensor) -> Tensor:
        """How much nearer each real class's weight is than the average one."""
        distances = self.distances(x)[..., : self.real]
        return distances.mean(-1, keepdim=True) - distances

    def _turned(self, x: Tensor) -> Tensor:
        return x if self.basis is None else x @ self.basis


class ByDistance:
    """The paper's readout: the distances to the weights alone."""

    reads_density = False

    def density(self, classes: Classes, spectrum: Tensor, knobs: Knobs) -> Density | None:
        return None


class ByLikelihood(ByDistance):
    """Adds each class's log-density, with its covariance shrunk further toward the shared one."""

    reads_density = True

    def density(self, classes: Classes, spectrum: Tensor, knobs: Knobs) -> Density:
        share = knobs.readout_odds / (1 + knobs.readout_odds)
        shared = (1 - share) * spectrum + knobs.ridge * spectrum.mean(-1, keepdim=True)
        share = share / knobs.strength
        smooth = classes._replace(
            diagonal=share * classes.diagonal + shared, factor=share.sqrt() * classes.factor
        )
        density = Density.of(smooth)
        return density._replace(log_det=knobs.log_det_weight * density.log_det)


READOUTS = Table("readout", {"likelihood": ByLikelihood(), "distance": ByDistance()})
