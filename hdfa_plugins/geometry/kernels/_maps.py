# Triton reads a kernel's annotations as its own types, so only constants have them.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""exp₀, log₀, the lift to the hyperboloid, and Möbius addition. One program a vector."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hdfa_plugins.geometry.kernels._shared import (
    asinhc,
    atanhc,
    clamp_min,
    dense,
    launch_rows,
    row_of,
    sinhc,
    tanhc,
)
from hdfa_plugins.geometry.numerics import boundary

_BOUNDARY = tl.constexpr(boundary(torch.empty(0, dtype=torch.float32)))


@triton.jit
def _ratio(q, INVERSE: tl.constexpr):
    if INVERSE:
        value, slope = atanhc(q, _BOUNDARY)
    else:
        value, slope = tanhc(q, _BOUNDARY)
    return value, slope


@triton.jit
def _radial_forward(V, KAPPA, OUT, dim, BLOCK: tl.constexpr, INVERSE: tl.constexpr):
    row, at, inside = row_of(dim, BLOCK)
    v, kappa = tl.load(V + at, inside, 0.0), tl.load(KAPPA + row)
    gain, _ = _ratio(kappa * kappa * tl.sum(v * v), INVERSE)
    tl.store(OUT + at, gain * v, inside)


@triton.jit
def _radial_backward(V, KAPPA, G, DV, DKAPPA, dim, BLOCK: tl.constexpr, INVERSE: tl.constexpr):
    row, at, inside = row_of(dim, BLOCK)
    v, g, kappa = tl.load(V + at, inside, 0.0), tl.load(G + at, inside, 0.0), tl.load(KAPPA + row)
    norm2 = tl.sum(v * v)
    gain, slope = _ratio(kappa * kappa * norm2, INVERSE)
    dq = slope * tl.sum(g * v)
    tl.store(DV + at, gain * g + (2 * kappa * kappa * dq) * v, inside)
    tl.store(DKAPPA + row, 2 * kappa * norm2 * dq)


@triton.jit
def _lift_forward(X, KAPPA, OUT, dim, BLOCK: tl.constexpr):
    row, at, inside = row_of(dim, BLOCK)
    x, k4 = tl.load(X + at, inside, 0.0), 4 * tl.load(KAPPA + row) * tl.load(KAPPA + row)
    norm2 = tl.sum(x * x)
    gain, _ = sinhc(k4 * norm2)
    tl.store(OUT + 3 * row, gain)
    tl.store(OUT + 3 * row + 1, norm2 * gain * gain)
    tl.store(OUT + 3 * row + 2, tl.sqrt(1 + k4 * norm2 * gain * gain))


@triton.jit
def _lift_backward(X, KAPPA, G, DX, DKAPPA, dim, BLOCK: tl.constexpr):
    row, at, inside = row_of(dim, BLOCK)
    x, kappa = tl.load(X + at, inside, 0.0), tl.load(KAPPA + row)
    d_gain, d_norm2, d_time = (
        tl.load(G + 3 * row),
        tl.load(G + 3 * row + 1),
        tl.load(G + 3 * row + 2),
    )
    norm2, k4 = tl.sum(x * x), 4 * kappa * kappa
    gain, slope = sinhc(k4 * norm2)
    dq = slope * (d_gain + 2 * d_norm2 * norm2 * gain) + d_time * gain / 2
    tl.store(DX + at, 2 * (k4 * dq + d_norm2 * gain * gain) * x, inside)
    tl.store(DKAPPA + row, 8 * kappa * norm2 * dq)


@triton.jit
def _mobius(x, y, g, k2):
    """x ⊕ y, and the gradients of g·(x ⊕ y) in x, y and κ². A forward pass compiles these away."""
    total = x + y
    xx, yy, ss = tl.sum(x * x), tl.sum(y * y), tl.sum(total * total)
    floor = 1 - _BOUNDARY
    gap_x, gap_y = clamp_min(1 - k2 * xx, floor), clamp_min(1 - k2 * yy, floor)
    denominator = gap_x * gap_y + k2 * ss
    of_total, of_x = gap_x / denominator, k2 * ss / denominator

    along_total, along_x = tl.sum(g * total) / denominator, tl.sum(g * x) / denominator
    d_denominator = -(of_total * along_total + of_x * along_x)
    d_spread = along_x + d_denominator
    d_gap_x = tl.where(gap_x > floor, along_total + d_denominator * gap_y, 0.0)
    d_gap_y = tl.where(gap_y > floor, d_denominator * gap_x, 0.0)
    d_total = of_total * g + (2 * k2 * d_spread) * total
    dx = d_total + of_x * g - (2 * k2 * d_gap_x) * x
    dy = d_total - (2 * k2 * d_gap_y) * y
    out = of_total * total + of_x * x
    out *= _BOUNDARY / clamp_min(tl.sqrt(k2 * tl.sum(out * out)), _BOUNDARY)
    return out, dx, dy, d_spread * ss - d_gap_x * xx - d_gap_y * yy


@triton.jit
def translation(p, x, g, k2):
    """log₀(exp₀ p ⊕ exp₀ x) and its gradients, as `_mobius` gives them."""
    k4 = 4 * k2
    pp, xx, px = tl.sum(p * p), tl.sum(x * x), tl.sum(p * x)
    gain_p, slope_p = sinhc(k4 * pp)
    gain_x, slope_x = sinhc(k4 * xx)
    time_p, time_x = tl.sqrt(1 + k4 * pp * gain_p * gain_p), tl.sqrt(1 + k4 * xx * gain_x * gain_x)
    bend = gain_p * gain_x / (1 + time_p)
    along = k4 * px * bend + time_x
    moved = gain_x * x + (along * gain_p) * p
    mm = tl.sum(moved * moved)
    back, slope = asinhc(k4 * mm)

    dq = slope * tl.sum(g * moved)
    d_moved = back * g + (2 * k4 * dq) * moved
    on_p, on_x = tl.sum(d_moved * p), tl.sum(d_moved * x)
    d_along = on_p * gain_p
    d_log_bend = d_along * k4 * px * bend
    # d cosh z / d z² = sinhc / 2
    dq_p = (on_p * along + d_log_bend / gain_p) * slope_p - d_log_bend / (1 + time_p) * gain_p / 2
    dq_x = (on_x + d_log_bend / gain_x) * slope_x + d_along * gain_x / 2
    d_px = d_along * k4 * bend
    dp = (along * gain_p) * d_moved + d_px * x + (2 * k4 * dq_p) * p
    dx = gain_x * d_moved + d_px * p + (2 * k4 * dq_x) * x
    return back * moved, dp, dx, 4 * (dq * mm + dq_p * pp + dq_x * xx + d_along * px * bend)


@triton.jit
def _sum(x, y, g, kappa, TANGENT: tl.constexpr):
    if TANGENT:
        out, dx, dy, dk2 = translation(x, y, g, kappa * kappa)
    else:
        out, dx, dy, dk2 = _mobius(x, y, g, kappa * kappa)
    return out, dx, dy, 2 * kappa * dk2


@triton.jit
def _sum_forward(X, Y, KAPPA, OUT, dim, BLOCK: tl.constexpr, TANGENT: tl.constexpr):
    row, at, inside = row_of(dim, BLOCK)
    x, y = tl.load(X + at, inside, 0.0), tl.load(Y + at, inside, 0.0)
    tl.store(OUT + at, _sum(x, y, x, tl.load(KAPPA + row), TANGENT)[0], inside)


@triton.jit
def _sum_backward(X, Y, KAPPA, G, DX, DY, DKAPPA, dim, BLOCK: tl.constexpr, TANGENT: tl.constexpr):
    row, at, inside = row_of(dim, BLOCK)
    x, y = tl.load(X + at, inside, 0.0), tl.load(Y + at, inside, 0.0)
    _, dx, dy, dkappa = _sum(x, y, tl.load(G + at, inside, 0.0), tl.load(KAPPA + row), TANGENT)
    tl.store(DX + at, dx, inside)
    tl.store(DY + at, dy, inside)
    tl.store(DKAPPA + row, dkappa)


def _broadcast(*inputs: Tensor) -> tuple[Any, ...]:
    """Vectors (..., d), then κ (..., 1), each with one row for each program."""
    shape = torch.broadcast_shapes(*(t.shape for t in inputs))
    return *dense(shape, *inputs[:-1]), *dense((*shape[:-1], 1), inputs[-1])


def by_rows(
    kernel: Any, inputs: Sequence[Tensor], **constants: Any
) -> tuple[list[Tensor], list[Tensor]]:
    inputs = _broadcast(*inputs)
    out = torch.empty_like(inputs[0])
    launch_rows(kernel, out.shape, *inputs, out, **constants)
    return [out], []


def _backward(
    kernel: Any, gradient: Tensor, inputs: Sequence[Tensor], **constants: Any
) -> Sequence[Tensor | None]:
    inputs = _broadcast(*inputs)
    found = [torch.empty_like(t) for t in inputs]
    launch_rows(kernel, inputs[0].shape, *inputs, gradient.contiguous(), *found, **constants)
    return found


def radial_forward(*inputs: Tensor, inverse: bool) -> tuple[list[Tensor], list[Tensor]]:
    return by_rows(_radial_forward, inputs, INVERSE=inverse)


def radial_backward(gradient: Tensor, *inputs: Tensor, inverse: bool) -> Sequence[Tensor | None]:
    return _backward(_radial_backward, gradient, inputs, INVERSE=inverse)


def lift_forward(*inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    x, kappa = _broadcast(*inputs)
    launch_rows(_lift_forward, x.shape, x, kappa, out := x.new_empty(*x.shape[:-1], 3))
    return [out], []


def lift_backward(gradient: Tensor, *inputs: Tensor) -> Sequence[Tensor | None]:
    return _backward(_lift_backward, gradient, inputs)


def sum_forward(*inputs: Tensor, tangent: bool) -> tuple[list[Tensor], list[Tensor]]:
    return by_rows(_sum_forward, inputs, TANGENT=tangent)


def sum_backward(gradient: Tensor, *inputs: Tensor, tangent: bool) -> Sequence[Tensor | None]:
    return _backward(_sum_backward, gradient, inputs, TANGENT=tangent)
