"""The same space in hyperboloid coordinates, where a Möbius translation is a linear map.

A tangent vector x lifts to (X, t) = (sinh A / A · x, cosh A), with A = 2κ‖x‖. Then

    lift(p ⊕ x) = X + (4κ² P·X / (1 + t_p) + t_x) P

so all pairs of translations reduce to Gram products. These functions serve the core, whose
features have a bounded radius: they overflow beyond A = 40 and never synchronise with the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins.geometry.kernels import dispatch
from hdfa_plugins.geometry.numerics import dot, inner, promote, square_sum
from hdfa_plugins.geometry.pairwise import all_distances


class Lifted(NamedTuple):
    space: Tensor  # X: (..., N, d)
    norm2: Tensor  # ‖X‖²: (..., N, 1)
    time: Tensor  # t: (..., N, 1)


def root(z2: Tensor) -> Tensor:
    """z, kept off zero by a rounding error, so that f(z)/z needs no series.

    That ratio's derivative in z² is then noisy near zero, but it only ever acts multiplied by z².
    """
    return (z2 + torch.finfo(z2.dtype).eps).sqrt()


def stretch(z2: Tensor) -> tuple[Tensor, Tensor]:
    """sinh A / A and cosh A, from A²."""
    z = root(z2)
    return z.sinh() / z, z.cosh()


def lift(x: Tensor, kappa: Tensor) -> Lifted:
    gain, norm2, time = dispatch("lift", _lift, x, kappa).split(1, -1)
    return Lifted(x * gain, norm2, time)


def _lift(x: Tensor, kappa: Tensor) -> Tensor:
    """sinh A / A, ‖X‖² and t, side by side."""
    norm2 = square_sum(x)
    gain, time = stretch(4 * kappa**2 * norm2)
    return torch.cat([gain, norm2 * gain**2, time], -1)


def translate(p: Tensor, x: Tensor, kappa: Tensor) -> Tensor:
    """log₀(exp₀ p ⊕ exp₀ x): Möbius addition on tangent vectors (..., d)."""
    return dispatch("translate", _translate, p, x, kappa)


def _translate(p: Tensor, x: Tensor, kappa: Tensor) -> Tensor:
    k4 = 4 * kappa**2
    (gain_p, time_p), (gain_x, time_x) = stretch(k4 * square_sum(p)), stretch(k4 * square_sum(x))
    # The lifted sum, over gain_x: that spares a pass over the vectors.
    along = (k4 * gain_p * dot(p, x) / (1 + time_p) + time_x / gain_x) * gain_p
    moved = x + along * p
    z = root(k4 * gain_x**2 * square_sum(moved))
    return moved * (gain_x * z.asinh() / z)


def seen_from(p: Lifted, x: Lifted, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """β and ‖Y‖², both (..., J, M), for Y_jm = lift(−p_j ⊕ x_m) = X_m + β_jm P_j."""
    gram = inner(p.space, x.space)
    beta = gram * (4 * kappa**2 / (1 + p.time)) - x.time.mT
    return beta, (x.norm2.mT + beta * (2 * gram + beta * p.norm2)).clamp_min(0)


def gram_distance(x: Tensor, w: Tensor, kappa: Tensor) -> Tensor:
    """All distances (..., N, M) by the matrix product alone, with no care for near pairs."""
    with full_precision(x.device):
        return all_distances(*promote(x, w, kappa))[0]


def riemannian_gradient(w: Tensor, gradient: Tensor, kappa: Tensor) -> Tensor:
    """A gradient with respect to the tangent vector w, in the frame transported from the origin.

    Across the radius, lengths at w are sinh A / A times what they are in the tangent space.
    `translate(w, step)` follows the geodesic along a step in that frame.
    """
    return dispatch("riemannian_gradient", _riemannian_gradient, w, gradient, kappa)


def _riemannian_gradient(w: Tensor, gradient: Tensor, kappa: Tensor) -> Tensor:
    k4 = 4 * kappa**2
    z = root(k4 * square_sum(w))
    shrink = z / z.sinh()
    return shrink * gradient + ((k4 - k4 * shrink) * dot(w, gradient) / z**2) * w
