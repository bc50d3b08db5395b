"""Exponential and logarithmic maps, Möbius addition and transport, on (..., d) tensors."""

from torch import Tensor

from hdfa_plugins.geometry.kernels import dispatch
from hdfa_plugins.geometry.numerics import (
    Curvature,
    atanhc,
    boundary,
    dot,
    inside,
    kappa_of,
    promote,
    tanhc,
)


def expmap0(v: Tensor, c: Curvature = -1.0) -> Tensor:
    """The ball point of a tangent vector at the origin: tanh(κ‖v‖) v / (κ‖v‖)."""
    (v,) = promote(v)
    return dispatch("expmap0", lambda v, kappa: v * tanhc(kappa**2 * dot(v, v)), v, kappa_of(c, v))


def logmap0(x: Tensor, c: Curvature = -1.0) -> Tensor:
    """The tangent vector at the origin of a ball point: artanh(κ‖x‖) x / (κ‖x‖)."""
    (x,) = promote(x)
    return dispatch("logmap0", lambda x, kappa: x * atanhc(kappa**2 * dot(x, x)), x, kappa_of(c, x))


def mobius_add(x: Tensor, y: Tensor, c: Curvature = -1.0) -> Tensor:
    """x ⊕ y for ball points.

    With s = x + y and g = 1 − κ²‖·‖², this is (g_x s + κ²‖s‖² x) / (g_x g_y + κ²‖s‖²). Unlike
    the usual form it does not cancel at y ≈ −x, which is where distances are measured.
    """
    x, y = promote(x, y)
    return dispatch("mobius_add", _mobius_add, x, y, kappa_of(c, x))


def _mobius_add(x: Tensor, y: Tensor, kappa: Tensor) -> Tensor:
    k2, total = kappa**2, x + y
    spread, gap = k2 * dot(total, total), _gap(x, k2)
    denominator = gap * _gap(y, k2) + spread
    return inside((gap / denominator) * total + (spread / denominator) * x, kappa)


def expmap(x: Tensor, v: Tensor, c: Curvature = -1.0) -> Tensor:
    """Follow the geodesic from the ball point x along its tangent vector v."""
    x, v = promote(x, v)
    return mobius_add(x, expmap0(v / _gap(x, kappa_of(c, x) ** 2), c), c)


def logmap(x: Tensor, y: Tensor, c: Curvature = -1.0) -> Tensor:
    """The tangent vector at the ball point x that `expmap` takes to y."""
    x, y = promote(x, y)
    return logmap0(mobius_add(-x, y, c), c) * _gap(x, kappa_of(c, x) ** 2)


def transport(x: Tensor, y: Tensor, v: Tensor, c: Curvature = -1.0) -> Tensor:
    """Carry the tangent vector v from the ball point x to y along their geodesic."""
    x, y, v = promote(x, y, v)
    k2 = kappa_of(c, x) ** 2
    gap_x, gap_y, step = _gap(x, k2), _gap(y, k2), y - x
    # The gyration gyr[y, −x] v, written in y − x so that it is exactly v at y = x.
    xv, sv, xs, ss = dot(x, v), dot(step, v), dot(x, step), dot(step, step)
    along_step = -k2 * (gap_x * xv + k2 * dot(x, x) * sv) + 2 * k2**2 * xv * xs
    along_x = k2 * gap_x * sv - k2**2 * ss * xv
    gyrated = v + 2 * (along_step * step + along_x * x) / (gap_x * gap_y + k2 * ss)
    return gyrated * (gap_y / gap_x)


def _gap(x: Tensor, k2: Tensor) -> Tensor:
    """1 − κ²‖x‖², which is 2 over the conformal factor."""
    return (1 - k2 * dot(x, x)).clamp_min(1 - boundary(x))
