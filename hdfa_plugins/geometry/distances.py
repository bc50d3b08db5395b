"""Geodesic distances between features, taken from their tangent vectors at the origin.

With A = 2κ‖x‖, B = 2κ‖w‖ and θ the angle between x and w, the law of cosines reads

    h = sinh²(κd/2) = sinh²((A − B)/2) + sinh A sinh B sin²(θ/2)
                    = a + b + 2ab − ½ sinh A sinh B cos θ,     a = sinh²(A/2), b = sinh²(B/2)

The first line does not cancel; the second is one matrix product.
"""

import torch
from torch import Tensor

from hdfa_plugins._support.devices import full_precision, in_float64, like
from hdfa_plugins.geometry.maps import logmap0
from hdfa_plugins.geometry.numerics import Curvature, dot, kappa_of, log_sinhc, promote, tanhc
from hdfa_plugins.geometry.pairwise import all_distances

_MAX_NEAR_ELEMENTS = 2**23
_TINY = 1e-100


def distance(x: Tensor, w: Tensor, c: Curvature = -1.0) -> Tensor:
    """d(exp₀ x, exp₀ w), pair by pair: (..., d), (..., d) -> (...).

    Computed in float64 and in logarithms, so that it neither cancels nor overflows.
    """
    return distance_at(x, w, kappa_of(c, in_float64(x[..., :0])))


def ball_distance(x: Tensor, y: Tensor, c: Curvature = -1.0) -> Tensor:
    """The geodesic distance between ball points, pair by pair, as geoopt's `dist` gives it."""
    x, y = promote(x, y)
    return like(distance(logmap0(in_float64(x), c), logmap0(in_float64(y), c), c), x)


def distance_at(x: Tensor, w: Tensor, kappa: Tensor) -> Tensor:
    """`distance`, for a κ that needs no check, which would make a GPU wait for the host."""
    x, w = promote(x, w)
    given, x, w, kappa = x, in_float64(x), in_float64(w), in_float64(kappa)
    norm_x, norm_w = (dot(x, x) + _TINY).sqrt(), (dot(w, w) + _TINY).sqrt()
    # A and B go through each function together.
    big = torch.stack(torch.broadcast_tensors(2 * kappa * norm_x, 2 * kappa * norm_w))
    (big_a, big_b), log_gain = big, log_sinhc(big**2)

    half_chord = (x / norm_x - w / norm_w) / 2
    sin2, gap2 = dot(half_chord, half_chord), ((big_a - big_b) / 2) ** 2
    radial = (gap2 + _TINY).log() + 2 * log_sinhc(gap2)
    angular = (big.log() + log_gain).sum(0) + (sin2 + _TINY).log()
    # Far out, sinh A sinh B would magnify even _TINY into a distance.
    angular = angular.masked_fill((sin2 == 0) & (big_a + big_b > 40), -1e30)
    log_h = torch.stack([radial, angular]).logsumexp(0)

    # A direction has no derivative at the origin, so there the second line takes over, divided
    # by sinh A sinh B / AB. It cannot cancel while one vector is much shorter than the other.
    a, b = big**2 / 4 * tanhc(big**2 / 4)
    shrink_x, shrink_w = (-log_gain).exp()
    scaled = a * shrink_w + b * shrink_x + 2 * a * b - 2 * kappa**2 * dot(x, w)
    at_origin = big.amin(0) < 1e-4 * big.amax(0).clamp_max(1)
    log_root = log_h.where(~at_origin, scaled.where(at_origin, 1).log() + log_gain.sum(0)) / 2

    half = log_root.clamp_max(30).exp().asinh() + (log_root - 30).relu()
    half = half.masked_fill((x == w).all(-1, keepdim=True), 0)
    return like((2 * half / kappa).squeeze(-1), given)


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
        return _remeasure_near(*all_distances(x, w, kappa), x, w, kappa)


def _remeasure_near(result: Tensor, is_near: Tensor, x: Tensor, w: Tensor, kappa: Tensor) -> Tensor:
    # The largest byte is found far faster than `any` or `nonzero` find a true value.
    if not is_near.numel() or not is_near.view(torch.uint8).max():
        return result
    near, limit = is_near.nonzero(), max(1, _MAX_NEAR_ELEMENTS // x.shape[-1])
    if len(near) > limit:
        near = near[result.detach()[near.unbind(1)].topk(limit, largest=False).indices]
    *batch, rows, columns = index = near.unbind(1)
    x, w = (t.expand(*result.shape[:-2], -1, -1) for t in (x, w))
    kappa = kappa.expand(result.shape)[index].unsqueeze(-1)
    return result.index_put(index, distance_at(x[*batch, rows], w[*batch, columns], kappa))
