"""The same space in hyperboloid coordinates, where a Möbius translation is a linear map.

A tangent vector x lifts to (X, t) = (sinh A / A · x, cosh A), with A = 2κ‖x‖. Then

    lift(p ⊕ x) = X + (4κ² P·X / (1 + t_p) + t_x) P

so all pairs of translations reduce to Gram products. These functions serve the core, whose
features have a bounded radius: they overflow beyond A = 40 and never synchronise with the host.
"""

from typing import NamedTuple

from torch import Tensor

from hdfa_plugins.geometry._distance import from_haversine
from hdfa_plugins.geometry._numerics import asinhc, dot, sinhc


class Lifted(NamedTuple):
    space: Tensor  # X: (..., N, d)
    norm2: Tensor  # ‖X‖²: (..., N, 1)
    time: Tensor  # t: (..., N, 1)


def lift(x: Tensor, kappa: Tensor) -> Lifted:
    k4, norm2 = 4 * kappa**2, dot(x, x)
    gain = sinhc(k4 * norm2)
    norm2 = norm2 * gain**2
    return Lifted(x * gain, norm2, (1 + k4 * norm2).sqrt())


def translate(p: Tensor, x: Tensor, kappa: Tensor) -> Tensor:
    """log₀(exp₀ p ⊕ exp₀ x): Möbius addition on tangent vectors (..., d)."""
    k4, base, point = 4 * kappa**2, lift(p, kappa), lift(x, kappa)
    along = k4 * dot(base.space, point.space) / (1 + base.time) + point.time
    moved = point.space + along * base.space
    return moved * asinhc(k4 * dot(moved, moved))


def seen_from(p: Lifted, x: Lifted, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """β and ‖Y‖², both (..., J, M), for Y_jm = lift(−p_j ⊕ x_m) = X_m + β_jm P_j."""
    gram = p.space @ x.space.mT
    beta = gram * (4 * kappa**2 / (1 + p.time)) - x.time.mT
    return beta, (x.norm2.mT + beta * (2 * gram + beta * p.norm2)).clamp_min(0)


def gram_distance(x: Tensor, w: Tensor, kappa: Tensor) -> Tensor:
    """All distances (..., N, M) by the matrix product alone, with no care for near pairs."""
    k2, rows, columns = kappa**2, lift(x, kappa), lift(w, kappa)
    a, b = (2 * k2 * t.norm2 / (1 + t.time) for t in (rows, columns))
    h = a + b.mT * rows.time - 2 * k2 * (rows.space @ columns.space.mT)
    return from_haversine(h, kappa)


def descend(w: Tensor, step: Tensor, kappa: Tensor) -> Tensor:
    """exp_w(−step), for a step in the frame that is transported from the origin."""
    return translate(w, -step, kappa)


def riemannian_gradient(w: Tensor, gradient: Tensor, kappa: Tensor) -> Tensor:
    """A gradient with respect to the tangent vector w, in the frame that `descend` takes.

    Across the radius, lengths at w are sinh A / A times what they are in the tangent space.
    """
    norm2 = dot(w, w)
    shrink = 1 / sinhc(4 * kappa**2 * norm2)
    return shrink * gradient + ((1 - shrink) * dot(w, gradient) / (norm2 + 1e-12)) * w
