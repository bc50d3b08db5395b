"""Geodesic distances between features, taken from their tangent vectors at the origin.

With A = 2κ‖x‖, B = 2κ‖w‖ and θ the angle between x and w, the law of cosines reads

    h = sinh²(κd/2) = sinh²((A − B)/2) + sinh A sinh B sin²(θ/2)
                    = a + b + 2ab − ½ sinh A sinh B cos θ,     a = sinh²(A/2), b = sinh²(B/2)

The first line does not cancel; the second is one matrix product.
"""

import math

import torch
from torch import Tensor

from hdfa_plugins.geometry._numerics import (
    Curvature,
    dot,
    full_precision,
    kappa_of,
    log_sinhc,
    promote,
    sinhc,
)

# Beyond A = 18, going further out adds just that length to every distance that is not near.
_FAR = 18.0
# A pair is near, and is measured again on its own, when h is this share of a + b + 2ab or less.
_NEAR = 2e-3
_MAX_NEAR_ELEMENTS = 2**23
_TINY = 1e-100


def distance(x: Tensor, w: Tensor, c: Curvature = -1.0) -> Tensor:
    """d(exp₀ x, exp₀ w), pair by pair: (..., d), (..., d) -> (...).

    Computed in float64 and in logarithms, so that it neither cancels nor overflows.
    """
    x, w = promote(x, w)
    dtype, x, w = x.dtype, x.double(), w.double()
    kappa = kappa_of(c, x)
    norm_x, norm_w = (dot(x, x) + _TINY).sqrt(), (dot(w, w) + _TINY).sqrt()
    big_a, big_b = 2 * kappa * norm_x, 2 * kappa * norm_w
    half_chord = (x / norm_x - w / norm_w) / 2
    sin2, gap2 = dot(half_chord, half_chord), ((big_a - big_b) / 2) ** 2
    radial = (gap2 + _TINY).log() + 2 * log_sinhc(gap2)
    angular = (big_a * big_b).log() + log_sinhc(big_a**2) + log_sinhc(big_b**2)
    # Far out, sinh A sinh B would magnify even _TINY into a distance.
    on_one_ray = (sin2 == 0) & (big_a + big_b > 100)
    angular = (angular + (sin2 + _TINY).log()).masked_fill(on_one_ray, -1e30)
    log_root = torch.stack([radial, angular]).logsumexp(0) / 2
    half = log_root.clamp_max(30).exp().asinh() + (log_root - 30).relu()
    return (2 * half / kappa).squeeze(-1).to(dtype)


def pairwise_distance(x: Tensor, w: Tensor, c: Curvature = -1.0) -> Tensor:
    """d(exp₀ x_n, exp₀ w_m) for all pairs: (..., N, d), (..., M, d) -> (..., N, M).

    `c` is a number, or a tensor that broadcasts against (..., 1, 1). One matrix product serves
    all pairs but those that nearly coincide, where it cancels: `distance` measures these again
    (the nearest 2²³/d of them, if there are more).
    """
    if x.ndim < 2 or w.ndim < 2 or x.shape[-1] != w.shape[-1]:
        raise ValueError(
            f"Expected shapes (..., N, d) and (..., M, d), got {tuple(x.shape)} and "
            f"{tuple(w.shape)}. Give a single vector a leading dimension of 1."
        )
    x, w = promote(x, w)
    with full_precision(x.device):
        kappa = kappa_of(c, x)
        a, gain_x, excess_x = _radial_terms(x, kappa)
        b, gain_w, excess_w = _radial_terms(w, kappa)
        apart = a + b.mT * (1 + 2 * a)
        h = apart - (x @ w.mT) * gain_x * gain_w.mT
        result = from_haversine(h, kappa) + excess_x + excess_w.mT
        return _remeasure_near(result, (h / apart.clamp_min(1e-30)).detach(), x, w, kappa)


def from_haversine(h: Tensor, kappa: Tensor) -> Tensor:
    """d from h = sinh²(κd/2). The floor keeps two derivatives finite at h = 0."""
    return h.clamp_min(1e-22).sqrt().asinh() * (2 / kappa)


def _radial_terms(x: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per vector, with A capped at _FAR: a, sinh A / (√2 ‖x‖), and the length cut off."""
    full2 = 4 * kappa**2 * dot(x, x)
    capped2 = full2.clamp_max(_FAR**2)
    beyond = full2.clamp_min(_FAR**2).sqrt()
    a = capped2 / 4 * sinhc(capped2 / 4) ** 2
    return a, math.sqrt(2) * kappa * sinhc(capped2) * (_FAR / beyond), (beyond - _FAR) / kappa


def _remeasure_near(result: Tensor, share: Tensor, x: Tensor, w: Tensor, kappa: Tensor) -> Tensor:
    near = (share <= _NEAR).nonzero()
    if not len(near):
        return result
    limit = max(1, _MAX_NEAR_ELEMENTS // x.shape[-1])
    if len(near) > limit:
        near = near[share[near.unbind(1)].topk(limit, largest=False).indices]
    *batch, rows, columns = index = near.unbind(1)
    x, w = (t.expand(*result.shape[:-2], -1, -1) for t in (x, w))
    c = -(kappa.expand(result.shape)[index].unsqueeze(-1) ** 2)
    return result.index_put(index, distance(x[*batch, rows], w[*batch, columns], c))
