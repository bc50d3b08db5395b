"""How a task's classes lie: their common spread, a whitened space, and their neighbours in it.

Numbers of a task have shape (..., 1, 1), and numbers of a class (..., C, 1).
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from hdfa_plugins.core.estimators.flows import Neighbours, State
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.geometry.numerics import cholesky, dot, exact_inner, square_sum

_BASE_FREEDOM = 10_000.0  # A covariance of base classes counts as this many samples.
_FREEDOM_PER_AXIS = 0.25  # With this many samples a dimension, half of the spectrum is believed.
_MOST_POWER = 1.25  # of the whitening, where 1 is exact
_ATTENTION = 8.0  # per unit of likeness
_NEIGHBOURS = 4
_LIKENESS_FLOOR = 0.1  # Two means that are both shorter than this are alike.
_SPREAD_PRIOR = 2  # samples of the pooled spread, which are added to a class's own
_ROWS = 1024  # classes that are compared with all others at once


class Spread(NamedTuple):
    centre: Tensor  # (..., 1, d): the mean of the class means
    origin: Tensor  # (..., 1, d): a feature of zeros
    between: Tensor  # (..., 1, d): the means' variance along each axis
    freedom: Tensor  # the degrees of freedom behind the shared covariance
    level: Tensor  # the mean within-class variance; without any, a share of that between classes
    within: Tensor  # (..., 1, d): the shared variances, shrunk toward `level` as far as is prudent

    @classmethod
    def of(cls, moments: Moments) -> Self:
        dim, centre = moments.mean.shape[-1], moments.mean.mean(-2, keepdim=True)
        origin = torch.zeros_like(centre) if moments.origin is None else moments.origin
        between = (moments.mean - centre).square().mean(-2, keepdim=True)
        freedom = (moments.count - 1).sum(-2, keepdim=True)
        freedom = freedom + _BASE_FREEDOM if moments.shared_from == "base" else freedom
        trust, spectrum, apart = freedom / (freedom + 0.5), moments.spectrum, between.mean(-1, True)
        level = (trust * spectrum.mean(-1, True)).addcmul((1 - trust).square(), apart, value=0.5)
        level = level.add(apart, alpha=1e-6) + 1e-9 / dim
        belief = freedom / (freedom + _FREEDOM_PER_AXIS * dim)
        return cls(centre, origin, between, freedom, level, level.lerp(spectrum, belief))


class Layout(NamedTuple):
    """The classes in a space where a sample lies at a squared distance of about 1 from its mean."""

    gain: Tensor  # (..., 1, d): into that space, from the centre
    variance: Tensor  # (..., 1, d): within classes; it sums to 1
    dimensions: Tensor  # how many equal axes would vary as much
    means: Tensor  # (..., C, d)
    energy: Tensor  # their mean squared norm
    spanned: Tensor  # (..., C, d): what the other means can explain of each
    background: Tensor  # (..., min(C, d), d): the downdate of one Gaussian of all classes
    neighbours: Neighbours
    likeness: Tensor  # (..., C, k): to those
    gap: Tensor  # the squared distance to the most alike
    log_spread: Tensor  # a class's variance against the pooled one
    cut_off: Tensor  # the share of its variance that its factor lacks

    @classmethod
    def of(cls, moments: Moments, spread: Spread, state: State) -> Self:
        """`state` is the task flow's."""
        count, spectrum, classes = moments.count, moments.spectrum, moments.mean.shape[-2]
        gain2 = whitening(spectrum / spread.level, spread.freedom, state)
        gain2 = gain2 / dot(gain2, spread.within)
        gain, variance = gain2.sqrt(), gain2 * spread.within
        means, dimensions = (moments.mean - spread.centre) * gain, 1 / square_sum(variance)
        energy = square_sum(means).mean(-2, keepdim=True)
        noise = state["noise"].exp() * (classes / dimensions).sqrt() * (0.5 + 1 / count)
        spanned, background = _regress_on_others(means, noise + 1e-4 * classes * energy)
        rows, likeness, gaps = _nearest_classes(means)
        counts = count.log().squeeze(-1).gather(-1, rows.flatten(-2)).view(rows.shape)
        attention = (_ATTENTION * state["attention"].exp() * likeness + counts / 2).softmax(-1)
        held, cut = (dot(own, gain2) for own in (axis_variances(moments.factor), moments.residual))
        relative = (held + cut) / (dot(gain2, spectrum) + 1e-6)
        log_spread = ((relative * (count - 1) + _SPREAD_PRIOR) / (count - 1 + _SPREAD_PRIOR)).log()
        return cls(
            *(gain, variance, dimensions, means, energy, spanned, background),
            *(Neighbours(rows, attention), likeness, gaps[..., :1]),
            *(log_spread, cut / (held + cut + 1e-6)),
        )

    def moved(self, state: State, count: Tensor) -> Tensor:
        """The paper's F2: the means, each moved in proportion to how much of it may be noise."""
        means = self.means
        moves = (state["own_mean"] * means).addcmul(state["span_mean"], self.spanned - means)
        moves = moves.addcmul(state["neighbour_mean"], self.neighbours.mean(means) - means)
        return means.addcmul(moves, (1 + count * self.energy).rsqrt(), value=0.5)


def whitening(relative: Tensor, freedom: Tensor, state: State) -> Tensor:
    """The squared gains (λ + ρ)^−p, from variances λ whose mean is about 1."""
    ridge = (relative.shape[-1] / (freedom + 1)).sqrt() * (2 * state["ridge"]).exp() + 1e-5
    return (relative + ridge) ** (-_MOST_POWER * (state["power"] + 1).sigmoid())


def _regress_on_others(means: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each mean's ridge regression on the other means, and the downdate B of I + Mᵀ N⁻¹ M.

    The regression keeps what lies in the span of the other classes, where noise seldom does. With
    K = M Mᵀ + N, leaving class c out gives m_c − (K⁻¹M)_c / (K⁻¹)_cc. With A = N^−½ M, both that
    and B come from I + A Aᵀ or from I + Aᵀ A, whichever is smaller.
    """
    scaled, (classes, dim) = means * noise.rsqrt(), means.shape[-2:]
    small = scaled if classes <= dim else scaled.mT
    identity = torch.eye(small.shape[-2], dtype=means.dtype, device=means.device)
    root = cholesky(exact_inner(small, small) + identity)
    inverse = torch.linalg.solve_triangular(root, identity.expand_as(root), upper=False)
    if classes <= dim:
        downdate = inverse @ scaled
        solved, diagonal = inverse.mT @ downdate, inverse.square().sum(-2).unsqueeze(-1)
    else:
        half = exact_inner(scaled, inverse)
        solved, diagonal = half @ inverse, (1 - square_sum(half)).clamp_min(1e-4)
        downdate = cholesky(identity * 1.0001 - exact_inner(inverse.mT, inverse.mT)).mT
    return means - noise.sqrt() * solved / diagonal, downdate


def _nearest_classes(means: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The most alike other classes (..., C, k), their likeness, and their squared distances.

    Likeness is 1 − ‖a − b‖² / (‖a‖² + ‖b‖² + floor): a cosine that also tells lengths apart. A
    class that is alone is its own neighbour.
    """
    count, norm2 = means.shape[-2], square_sum(means)
    found, columns = [], torch.arange(count, device=means.device)
    for start in range(0, count, _ROWS):
        at = slice(start, start + _ROWS)
        both = norm2[..., at, :] + norm2.mT + _LIKENESS_FLOOR
        likeness = (2 * means[..., at, :] @ means.mT + _LIKENESS_FLOOR) / both
        likeness = likeness.masked_fill(columns[at, None] == columns, -1.0)
        best, rows = likeness.topk(max(1, min(_NEIGHBOURS, count - 1)))
        found.append((rows, best, (1 - best).clamp_min(0) * both.gather(-1, rows)))
    rows, likeness, gaps = (torch.cat(parts, -2) for parts in zip(*found, strict=True))
    return rows, likeness, gaps


def axis_variances(factor: Tensor) -> Tensor:
    """The diagonal (..., C, d) of factorᵀ factor."""
    return square_sum(factor, -2).squeeze(-2)


def unit(x: Tensor) -> Tensor:
    return x * (square_sum(x) + 1e-4).rsqrt()
