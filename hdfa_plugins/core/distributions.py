"""The distributions that stage 3 gives, and stage 4's readout, which makes logits of them.

In the ball, a class is a wrapped normal (Nagano et al., "A Wrapped Normal Distribution on
Hyperbolic Space for Gradient-Based Learning", ICML 2019).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, constraints

from hdfa_plugins._support.structures import leaves
from hdfa_plugins.core.preprocessing import bound
from hdfa_plugins.geometry import expmap0, logmap0, mobius_add
from hdfa_plugins.geometry.hyperboloid import gram_distance, lift, root, stretch, translate
from hdfa_plugins.geometry.numerics import (
    Curvature,
    dot,
    inner,
    kappa_of,
    log_sinhc,
    square_sum,
)
from hdfa_plugins.geometry.pairwise import distances_to

DENSITIES: dict[str, type["Density"]] = {}  # by the name that each is stored under
UNLIKELY = 16.0  # A log-probability below minus this counts for nothing.
_LEAST_LOG_PROBABILITY = -500.0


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


class ClassNormals(NamedTuple):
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

    def with_rank(self, rank: int) -> "ClassNormals":
        """Pad the factor with zeros, or fold its trailing rows into the diagonal."""
        missing = rank - self.factor.shape[-2]
        if missing >= 0:
            padded = torch.nn.functional.pad(self.factor, (0, 0, 0, missing))
            return self._replace(factor=padded) if missing else self
        folded = self.diagonal + square_sum(self.factor[..., rank:, :], -2).squeeze(-2)
        return self._replace(diagonal=folded, factor=self.factor[..., :rank, :])

    def select(self, index: Tensor) -> "ClassNormals":
        axis = self.prototype.ndim - 2
        return ClassNormals(*(part.index_select(axis, index) for part in self))

    def join(self, other: "ClassNormals") -> "ClassNormals":
        rank, axis = max(self.factor.shape[-2], other.factor.shape[-2]), self.prototype.ndim - 2
        parts = zip(self.with_rank(rank), other.with_rank(rank), strict=True)
        return ClassNormals(*(torch.cat(pair, axis) for pair in parts))

    def sample(self, draws: int, kappa: Tensor) -> Tensor:
        """Tangent vectors at the origin, (..., C, draws, d), differentiable in the parameters."""
        *batch, rank, dim = self.factor.shape
        noise = self.mean.new_empty(*batch, draws, rank + dim).normal_()
        v = self.mean.unsqueeze(-2) + noise[..., :rank] @ self.factor
        v = v + noise[..., rank:] * self.diagonal.clamp_min(1e-20).sqrt().unsqueeze(-2)
        return translate(self.prototype.unsqueeze(-2), v, kappa.unsqueeze(-1))


def wrap(mean: Tensor, diagonal: Tensor, factor: Tensor, kappa: Tensor) -> ClassNormals:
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
    return ClassNormals(mean, back * offset, diagonal * scale[..., 0] ** 2, scaled)


@dataclass(frozen=True)
class Density:
    """The real classes' densities, as tensors that can be stored. Queries meet them in `logits`.

    `class Mine(Density, name="mine")` lets a classifier store one under that name.
    """

    name: ClassVar[str]
    in_ball: ClassVar[bool] = True  # whether its queries are bounded features, or only standardised
    derived: ClassVar[tuple[str, ...]] = ()  # the large arrays that a file leaves to `derive`
    # Its predicted threshold for unknown inputs counts as this many calibration samples. On
    # held-out rows of six tables, 15 rejected too few where there were under 30 samples.
    prior: ClassVar[float] = 4.0

    def __init_subclass__(cls, name: str) -> None:
        cls.name, DENSITIES[name] = name, cls

    def logits(self, x: Tensor, distances: Tensor, readout: "Readout") -> Tensor:
        """From queries (..., N, d) on the principal axes, and their distances to the weights."""
        raise NotImplementedError

    def for_weights(self, weights: Tensor) -> "Density":
        """The density that goes with the real classes' fitted weights (..., C, d)."""
        return self

    def arrays(self) -> dict[str, Tensor]:
        """The tensors by name. A field's own fields are named as in `subclusters_mean`."""
        return {"_".join(keys): t for keys, t in leaves(self).items() if t is not None}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Tensor]) -> Self:
        return cls(**arrays)

    @classmethod
    def derive(cls, stored: dict[str, Tensor], moments: Any) -> dict[str, Tensor]:
        """The `derived` arrays from the others, by linear algebra that no release may change."""
        return {}

    @staticmethod
    def shorten_tail(log_probabilities: Tensor) -> Tensor:
        """Keep log-probabilities within what any loss can take."""
        return log_probabilities.clamp_min(_LEAST_LOG_PROBABILITY)


class InnerLoopParameters(NamedTuple):
    """The learned hyperparameters with which weights are fitted to the distributions."""

    scale: Tensor  # of the logits, in the augmentation loss
    step_size: Tensor
    damping: Tensor  # of the preconditioner, in mean eigenvalues
    start_gain: Tensor  # the starting weights' length, as a share of the class means'
    readout_scale: Tensor  # of the logits, in the distance readout


class ClassDistributions(NamedTuple):
    """What an estimator makes of the classes' moments."""

    real: ClassNormals
    synthetic: ClassNormals | None  # unseen classes, between pairs of real ones
    kappa: Tensor  # (..., 1, 1): √|curvature|
    penalty: Tensor  # (...): the hierarchy regulariser of the synthetic classes
    spectrum: Tensor  # the shared covariance's variances, in the ball
    gain: Tensor | float  # (..., C, 1): the scale of a class in the ball, against its moments'
    inner_loop: InnerLoopParameters
    density: Density | None = None
    in_ball: bool = True  # whether queries are bounded features, or only standardised
    # The multiple of each class's covariance that `real` holds for the loss, as ISDA's λ.
    strength: Tensor | float = 1.0

    def all_classes(self) -> ClassNormals:
        return self.real if self.synthetic is None else self.real.join(self.synthetic)


class Readout(NamedTuple):
    """logit = −scale · d(x, w), as in the paper, or what a `density` makes of those distances."""

    weights: Tensor  # (..., C + P, d): of the real classes, then of the synthetic ones
    real: int  # C
    kappa: Tensor  # (..., 1, 1)
    scale: Tensor
    density: Any = None  # a Density
    basis: Tensor | None = None  # (d, d): the density's axes, where they are not the weights'
    in_ball: bool = True  # whether queries are bounded features, or only standardised

    def logits(self, x: Tensor) -> Tensor:
        """(..., N, d) -> (..., N, C), over the real classes."""
        return self.all_logits(x)[..., : self.real]

    def all_logits(self, x: Tensor) -> Tensor:
        """The real classes' logits, followed by those of any synthetic classes that are scored."""
        if self.density is None:
            return -self.scale * self.distances(x)
        return self.density.logits(self._rotated(x), self.distances(x), self)

    def logits_and_unknown(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits (..., N, C), and a score (..., N) that is higher for no known class."""
        return self.density.logits_and_unknown(self._rotated(x), self.distances(x))

    def fixed(self) -> Callable[[Tensor], Tensor]:
        """`logits` of (N, d) queries, for weights that will not change and need no gradient."""
        if self.density is None or not self.weights.is_cpu:  # A GPU's kernel takes one launch.
            return self.logits
        distances = distances_to(self.weights, self.kappa)
        return lambda x: self.density.logits(self._rotated(x), distances(self._bounded(x)), self)

    def distances(self, x: Tensor) -> Tensor:
        """From the queries to all weights, (..., N, C + P)."""
        return gram_distance(self._bounded(x), self.weights, self.kappa)

    def _bounded(self, x: Tensor) -> Tensor:
        return x if self.in_ball else bound(x)

    def _rotated(self, x: Tensor) -> Tensor:
        return x if self.basis is None else x @ self.basis
