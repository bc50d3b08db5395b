"""All distances between two sets by one matrix product, and their gradient in few passes.

The point exp₀ x lies at distance 2‖x‖ from the origin. With A = 2κ‖x‖, B = 2κ‖w‖ and θ the angle
between x and w, the hyperbolic law of cosines is

    cosh κd = cosh A cosh B − sinh A sinh B cos θ

Near flat space both sides are close to 1, and rounding would erase d. So write each cosh z as
1 + 2 sinh²(z/2), with h = sinh²(κd/2), a = sinh²(A/2) and b = sinh²(B/2). The ones cancel:

    1 + 2h = (1 + 2a)(1 + 2b) − sinh A sinh B cos θ
         h = a + b + 2ab − gain_x gain_w x·w,        gain_x = sinh A / (√2 ‖x‖)

since cos θ = x·w / (‖x‖‖w‖). Only x·w depends on the pair, and d = (2/κ) asinh √h.

sinh overflows far out, where the space is like a tree: a step outward adds its length to every
distance. So A is capped at FAR, and the length cut off, the excess, is added back to d.

Backward, ∂d/∂h = 1/(κ√(h(1 + h))). Through x·w that gives one matrix product for each side. The
terms a, gain and excess depend on x only through q = A², so they add a multiple of x itself.
Plain autograd would make some 30 passes over the N × M pairs, as costly as the products.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hdfa_plugins.geometry.kernels import HandWritten, dispatch
from hdfa_plugins.geometry.numerics import FAR, FLOOR, NEAR, dot, exact_inner, sinhc


def all_distances(x: Tensor, w: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """d, and which pairs are near, both (..., N, M)."""
    return dispatch("pairwise_distance", _reference, x, w, kappa, in_place=_IN_PLACE)


def _radial(
    q: Tensor, kappa: Tensor, ratio: Callable[[Tensor], Tensor] = sinhc
) -> tuple[Tensor, Tensor, Tensor]:
    """a, the gain and the excess, from q = 4κ²‖x‖²."""
    quarter, beyond = q.clamp_max(FAR**2) / 4, q.clamp_min(FAR**2).sqrt()
    half = ratio(quarter)
    a = quarter * half**2
    return a, half * (1 + a).sqrt() * (math.sqrt(2) * FAR * kappa / beyond), (beyond - FAR) / kappa


def _reference(x: Tensor, w: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    a, gain_x, excess_x = _radial(4 * kappa**2 * dot(x, x), kappa)
    b, gain_w, excess_w = _radial(4 * kappa**2 * dot(w, w), kappa)
    apart = a + b.mT * (1 + 2 * a)
    h = apart - exact_inner(x, w) * gain_x * gain_w.mT
    distances = h.clamp_min(FLOOR).sqrt().asinh() * (2 / kappa) + excess_x + excess_w.mT
    return distances, h <= NEAR * apart + FLOOR


def distances_to(w: Tensor, kappa: Tensor) -> Callable[[Tensor], Tensor]:
    """`all_distances` from (N, d) vectors that are not FAR to these (M, d), without gradients.

    All that depends on w alone is done here, which halves the time for a single vector.
    """
    b, gain, excess = (t.mT for t in _radial(4 * kappa**2 * dot(w, w), kappa))
    time, scaled_w, step = 1 + 2 * b, w.mT * (gain * math.sqrt(2)), 1 / kappa

    def distances(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(1e-15)
        # In float32, sinh would round a row by its place in the batch.
        a = (norm * kappa).double().sinh_().square_().to(x.dtype)
        h = (x * (a.addcmul(a, a).sqrt_() / norm)) @ scaled_w
        h = b.addcmul(a, time).sub_(h).clamp_min_(FLOOR)
        return excess.addcmul(h.addcmul(h, h).sqrt_().add_(h).mul_(2).log1p_(), step)

    return distances


def _sides(terms: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Terms of all vectors, (..., N + M, 1), as a column for x and a row for w."""
    return terms[..., : x.shape[-2], :], terms[..., x.shape[-2] :, :].mT


def _plain_sinhc(z2: Tensor) -> Tensor:
    """Only the derivative of sinh z / z needs a series."""
    z = (z2 + 1e-30).sqrt()
    return z.sinh() / z


def _forward(x: Tensor, w: Tensor, kappa: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    batch = torch.broadcast_shapes(x.shape[:-2], w.shape[:-2], kappa.shape[:-2])
    norms = [torch.linalg.vector_norm(t, dim=-1, keepdim=True) for t in (x, w)]
    q = (torch.cat([t.expand(*batch, -1, 1) for t in norms], -2) * (2 * kappa)).square_()
    terms = _radial(q, kappa, _plain_sinhc)
    (a, b), (gain_x, gain_w), (excess_x, excess_w) = (_sides(t, x) for t in terms)

    apart = (b * (1 + 2 * a)).add_(a)
    h = exact_inner(x.expand(*batch, -1, -1), w).mul_(gain_x)
    torch.addcmul(apart, h, gain_w, value=-1, out=h)
    near = h <= apart.mul_(NEAR).add_(FLOOR)
    root = torch.addcmul(h.clamp_min_(FLOOR), h, h, out=apart).sqrt_()
    # 2 asinh √h, several times faster than PyTorch's asinh.
    distances = h.add_(root).mul_(2).log1p_().mul_(1 / kappa).add_(excess_x).add_(excess_w)
    torch.threshold_(root, 1.01 * FLOOR**0.5, math.inf)
    saved = [root, q, *terms[:2]]
    return [distances, near], [*saved, distances.clone()] if kappa.requires_grad else saved


def _backward(
    gradient: Tensor,
    x: Tensor,
    w: Tensor,
    kappa: Tensor,
    root: Tensor,
    q: Tensor,
    a: Tensor,
    gain: Tensor,
    distances: Tensor | None = None,
) -> list[Tensor | None]:
    """∂d/∂h = 1/(κ√(h(1 + h))). Each of a, the gain and the excess then acts through q."""
    far, z = q > FAR**2, q.clamp_min(0.1).sqrt()
    a_slope = (gain / (4 * math.sqrt(2) * kappa**2)).masked_fill_(far, 0)
    excess_slope = far / (2 * kappa * z)
    series = 1 / 6 + q * (-1 / 90 + q * (1 / 945 + q * (-1 / 9450 + q / 93555)))
    closed = ((z / z.tanh()).masked_fill_(far, 0) - 1) / (2 * q)
    log_gain_slope = torch.where(q < 0.1, series, closed)

    d_product = torch.div(gradient, root, out=torch.empty_like(root))
    time_x, time_w = _sides(1 + 2 * a, x)
    da = [(time_w @ d_product.mT).mT, (time_x.mT @ d_product).mT]
    gain_x, gain_w = _sides(gain, x)
    d_product.mul_(gain_x / -kappa).mul_(gain_w)

    learned = distances is not None
    found = [
        d_product @ w if x.requires_grad or learned else None,
        d_product.mT @ x if w.requires_grad or learned else None,
        None,
    ]
    del d_product  # Its memory serves the products below.

    dkappa = 0 if distances is None else -(gradient * distances).sum((-2, -1), keepdim=True)
    rows = [slice(None, x.shape[-2]), slice(x.shape[-2], None)]
    for side, (this, d_this) in enumerate(zip((x, w), found, strict=False)):
        if d_this is not None:
            at, d_log_gain = (..., rows[side], slice(None)), dot(d_this, this)
            dq = da[side] * a_slope[at] + d_log_gain * log_gain_slope[at]
            dq += gradient.sum(-1 - side).unsqueeze(-1) * excess_slope[at]
            d_this.addcmul_(this, 8 * kappa**2 * dq)
            dkappa = dkappa + (2 * q[at] * dq + d_log_gain).sum(-2, keepdim=True)
    return [*found[:2], dkappa / kappa] if learned else found


_IN_PLACE = HandWritten(_forward, _backward)
