"""Wrapped normals: one as a torch distribution, and a set of classes as the core holds them."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, constraints

from hdfa_plugins.geometry import expmap0, logmap0, mobius_add
from hdfa_plugins.geometry.hyperboloid import lift, root, stretch, translate
from hdfa_plugins.geometry.numerics import (
    Curvature,
    dot,
    inner,
    kappa_of,
    log_sinhc,
    square_sum,
)


class WrappedNormal(Distribution):
    """Ball points x = p ⊕ exp₀(v), with v ~ N(mean, shared + factorᵀ factor + diag(diagonal)).

    `log_prob` is the density per Riemannian volume. The covariance is formed in full, so this
    class is for a few distributions at a time. Any of its three parts may be left out.

    Args:
        prototype: The ball point p, (..., d).
        mean: (..., d).
        shared: (d, d).
        factor: (..., r, d).
        diagonal: (..., d).
        c: The curvature; negative.

    Example:
        >>> normal = WrappedNormal(torch.zeros(2), torch.zeros(2), diagonal=torch.ones(2) / 9)
        >>> normal.log_prob(normal.sample((5,))).shape
        torch.Size([5])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        prototype: Tensor,
        mean: Tensor,
        *,
        shared: Tensor | None = None,
        factor: Tensor | None = None,
        diagonal: Tensor | None = None,
        c: Curvature = -1.0,
    ) -> None:
        if (kappa_of(c, prototype) ** 2 * dot(prototype, prototype) >= 1).any():
            raise ValueError("The prototype is outside the ball. Map a feature in with `expmap0`.")
        covariance = mean.new_zeros(mean.shape[-1], mean.shape[-1]) if shared is None else shared
        if factor is not None:
            covariance = covariance + factor.mT @ factor
        if diagonal is not None:
            covariance = covariance + diagonal.diag_embed()
        lower, failed = torch.linalg.cholesky_ex(covariance)
        if failed.any():
            raise ValueError("The covariance is not positive definite. Add a positive `diagonal`.")
        self.prototype, mean = torch.broadcast_tensors(prototype, mean)
        self.tangent, self.c = MultivariateNormal(mean, scale_tril=lower), c
        super().__init__(self.tangent.batch_shape, self.tangent.event_shape, validate_args=False)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        # torch's own `rsample` would copy a batch's (d, d) matrices for every draw.
        mean, lower = self.tangent.loc, self.tangent.scale_tril
        noise = mean.new_empty(*sample_shape, *mean.shape).normal_()
        v = mean + torch.einsum("...ij,...j->...i", lower, noise)
        return mobius_add(self.prototype, expmap0(v, self.c), self.c)

    def log_prob(self, value: Tensor) -> Tensor:
        """log N(v) − n log 2 − (n − 1) log(sinh τ / τ), with v = log₀(−p ⊕ x) and τ = 2κ‖v‖."""
        v = logmap0(mobius_add(-self.prototype, value, self.c), self.c)
        n, tau2 = v.shape[-1], (4 * kappa_of(self.c, v) ** 2 * dot(v, v)).squeeze(-1)
        return self.tangent.log_prob(v) - n * math.log(2) - (n - 1) * log_sinhc(tau2)


class Classes(NamedTuple):
    """Wrapped normals of C classes, on the principal axes of their shared covariance.

    On those axes the shared part is diagonal, so `diagonal` holds it along with the class's own:
    Σ = diag(diagonal) + factorᵀ factor. Prototypes are tangent vectors at the origin.
    """

    prototype: Tensor  # (..., C, d)
    mean: Tensor  # (..., C, d)
    diagonal: Tensor  # (..., C, d)
    factor: Tensor  # (..., C, r, d)

    def variance(self) -> Tensor:
        """The diagonal of Σ."""
        return self.diagonal + square_sum(self.factor, -2).squeeze(-2)

    def with_rank(self, rank: int) -> "Classes":
        """Pad the factor with zeros, or fold its trailing rows into the diagonal."""
        missing = rank - self.factor.shape[-2]
        if missing >= 0:
            padded = torch.nn.functional.pad(self.factor, (0, 0, 0, missing))
            return self._replace(factor=padded) if missing else self
        folded = self.diagonal + square_sum(self.factor[..., rank:, :], -2).squeeze(-2)
        return self._replace(diagonal=folded, factor=self.factor[..., :rank, :])

    def select(self, index: Tensor) -> "Classes":
        axis = self.prototype.ndim - 2
        return Classes(*(part.index_select(axis, index) for part in self))

    def join(self, other: "Classes") -> "Classes":
        rank, axis = max(self.factor.shape[-2], other.factor.shape[-2]), self.prototype.ndim - 2
        parts = zip(self.with_rank(rank), other.with_rank(rank), strict=True)
        return Classes(*(torch.cat(pair, axis) for pair in parts))

    def sample(self, draws: int, kappa: Tensor) -> Tensor:
        """Tangent vectors at the origin, (..., C, draws, d), differentiable in the parameters."""
        *batch, rank, dim = self.factor.shape
        noise = self.mean.new_empty(*batch, draws, rank + dim).normal_()
        v = self.mean.unsqueeze(-2) + noise[..., :rank] @ self.factor
        v = v + noise[..., rank:] * self.diagonal.clamp_min(1e-20).sqrt().unsqueeze(-2)
        return translate(self.prototype.unsqueeze(-2), v, kappa.unsqueeze(-1))


def wrap(mean: Tensor, diagonal: Tensor, factor: Tensor, kappa: Tensor) -> Classes:
    """The wrapped normals of features x whose moments at the origin are given.

    The prototype is the mean feature, and (μ, Σ) are the moments of v = log₀(−p ⊕ x). With ‖x‖
    and ‖v‖ held at their typical values that map is affine, so statistics gathered once serve
    any curvature. Its stretch along p is applied to the factor only.
    """
    k4, p = 4 * kappa**2, lift(mean, kappa)
    trace = diagonal.sum(-1, keepdim=True) + square_sum(factor.flatten(-2))
    (gain, time), bend = stretch(k4 * (square_sum(mean) + trace)), k4 / (1 + p.time)
    offset = (gain * mean).addcmul(gain * bend * dot(p.space, mean) - time, p.space)
    z = root(k4 * square_sum(offset).addcmul(gain**2, trace))
    back = z.asinh() / z
    axis, scale = p.space.unsqueeze(-2), (back * gain).unsqueeze(-1)
    along = inner(factor, axis) * (scale * bend.unsqueeze(-1))
    scaled = (factor * scale).addcmul_(along, axis)
    return Classes(mean, back * offset, diagonal * scale[..., 0] ** 2, scaled)
