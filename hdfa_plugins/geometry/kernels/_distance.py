# Triton reads a kernel's annotations as its own types, so only constants have them.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Pairwise distance: the norms, the matrix product and the law of cosines in one tiled kernel.

geometry/_pairwise.py defines the operation and derives its gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hdfa_plugins.geometry.kernels._shared import (
    PRECISION,
    asinh_of_root,
    clamp_min,
    dense,
    launch,
    load_tile,
    sinhc,
    tile_of,
)
from hdfa_plugins.geometry.numerics import FAR, FLOOR, NEAR

_FAR, _FLOOR, _NEAR = tl.constexpr(FAR), tl.constexpr(FLOOR), tl.constexpr(NEAR)


@triton.jit
def _radial(q, kappa):
    """From q = A²: a, the gain and the excess; then ∂a/∂q, ∂log(gain)/∂q and ∂excess/∂q."""
    far = q > _FAR * _FAR
    capped, beyond = tl.where(far, _FAR * _FAR, q), tl.sqrt(clamp_min(q, _FAR * _FAR))
    half, _ = sinhc(capped / 4)
    ratio, slope = sinhc(capped)
    return (
        capped / 4 * half * half,
        1.4142135623730951 * kappa * ratio * tl.where(far, _FAR / beyond, 1.0),
        tl.where(far, (beyond - _FAR) / kappa, 0.0),
        tl.where(far, 0.0, ratio / 4),
        tl.where(far, -0.5 / (beyond * beyond), slope / ratio),
        tl.where(far, 0.5 / (beyond * kappa), 0.0),
    )


@triton.jit
def _forward(X, W, KAPPA, OUT, CLOSE, H, QX, QW, n, m, dim, TILE: tl.constexpr, STEP: tl.constexpr):
    batch, i, j = tile_of(n, m, TILE, TILE)
    gram = tl.zeros([TILE, TILE], tl.float32)
    xx, ww = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, dim, STEP):
        k = start + tl.arange(0, STEP)
        x, w = load_tile(X, batch, i, n, k, dim), load_tile(W, batch, j, m, k, dim)
        gram = tl.dot(x, tl.trans(w), gram, input_precision=PRECISION)
        xx, ww = xx + tl.sum(x * x, 1), ww + tl.sum(w * w, 1)
    kappa = tl.load(KAPPA + batch)
    qx, qw = 4 * kappa * kappa * xx, 4 * kappa * kappa * ww
    tl.store(QX + batch * n + i, qx, (i < n) & (tl.min(j) == 0))
    tl.store(QW + batch * m + j, qw, (j < m) & (tl.min(i) == 0))
    row, column = _radial(qx[:, None], kappa), _radial(qw[None, :], kappa)
    apart = row[0] + column[0] * (1 + 2 * row[0])
    h = apart - gram * row[1] * column[1]
    distance = 2 / kappa * asinh_of_root(clamp_min(h, _FLOOR)) + row[2] + column[2]
    at, inside = (batch * n + i[:, None]) * m + j[None, :], (i[:, None] < n) & (j[None, :] < m)
    tl.store(OUT + at, distance, inside)
    tl.store(CLOSE + at, h <= apart * _NEAR + _FLOOR, inside)
    tl.store(H + at, h, inside)


@triton.jit
def _backward(
    X, W, KAPPA, G, H, QX, QW, DX, DKAPPA, n, m, dim, stride_n, stride_m,
    TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The gradient in x, and x's part of the one in κ. By symmetry it serves w too."""
    batch, i, k = tile_of(n, dim, TILE, TILE)
    kappa, q = tl.load(KAPPA + batch), tl.load(QX + batch * n + i, i < n, 0.0)[:, None]
    a, gain, excess, a_slope, log_gain_slope, excess_slope = _radial(q, kappa)
    pulled = tl.zeros([TILE, TILE], tl.float32)
    dq, explicit = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, m, STEP):
        j = (start + tl.arange(0, STEP)).to(tl.int64)
        at = batch * n * m + i[:, None] * stride_n + j[None, :] * stride_m
        inside = (i[:, None] < n) & (j[None, :] < m)
        g, h = tl.load(G + at, inside, 0.0), tl.load(H + at, inside, 1.0)
        column = _radial(tl.load(QW + batch * m + j, j < m, 0.0)[None, :], kappa)
        safe = clamp_min(h, _FLOOR)
        dh = tl.where(h < _FLOOR, 0.0, g / (kappa * tl.sqrt(safe) * tl.sqrt(1 + safe)))
        w = load_tile(W, batch, j, m, k, dim)
        pulled = tl.dot(dh * column[1], w, pulled, input_precision=PRECISION)
        d_log_gain = dh * (h - a - column[0] * (1 + 2 * a))
        through_a = dh * (1 + 2 * column[0]) * a_slope
        dq += tl.sum(through_a + d_log_gain * log_gain_slope + g * excess_slope, 1)
        explicit += tl.sum(d_log_gain - g * (asinh_of_root(safe) / kappa + excess), 1)
    dx = 8 * kappa * kappa * dq[:, None] * load_tile(X, batch, i, n, k, dim) - gain * pulled
    rows = batch * n + i
    tl.store(DX + rows[:, None] * dim + k[None, :], dx, (i[:, None] < n) & (k[None, :] < dim))
    dkappa = (2 * tl.sum(q, 1) * dq + explicit) / kappa
    tl.store(DKAPPA + rows, dkappa, (i < n) & (tl.min(k) == 0))


_TILE, _STEP = 64, 32


def _broadcast(*inputs: Tensor) -> tuple[Any, ...]:
    x, w, kappa = inputs
    batch = torch.broadcast_shapes(*(t.shape[:-2] for t in inputs))
    return *(dense(batch + t.shape[-2:], t)[0] for t in (x, w)), *dense((*batch, 1, 1), kappa)


def _launch_tiles(kernel: Any, matrices: Tensor, *arguments: Any) -> None:
    *_, rows, columns = shape = matrices.shape
    grid = (shape[:-2].numel() * triton.cdiv(rows, _TILE) * triton.cdiv(columns, _TILE),)
    launch(kernel, grid, *arguments, TILE=_TILE, STEP=_STEP)


def forward(*inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    x, w, kappa = _broadcast(*inputs)
    (n, dim), m = x.shape[-2:], w.shape[-2]
    out, near, h = (x.new_empty(*x.shape[:-1], m, dtype=t) for t in (x.dtype, torch.bool, x.dtype))
    qx, qw = x.new_empty(x.shape[:-1]), w.new_empty(w.shape[:-1])
    _launch_tiles(_forward, out, x, w, kappa, out, near, h, qx, qw, n, m, dim)
    return [out, near], [h, qx, qw]


def backward(
    gradient: Tensor, x: Tensor, w: Tensor, kappa: Tensor, h: Tensor, qx: Tensor, qw: Tensor
) -> Sequence[Tensor | None]:
    wanted = [t.requires_grad or kappa.requires_grad for t in (x, w)]
    (x, w, kappa), gradient = _broadcast(x, w, kappa), gradient.contiguous()

    def side(x: Tensor, w: Tensor, qx: Tensor, qw: Tensor, *strides: int) -> tuple[Tensor, Tensor]:
        dx, dkappa = torch.empty_like(x), torch.empty_like(qx)
        sizes = (x.shape[-2], w.shape[-2], x.shape[-1], *strides)
        _launch_tiles(_backward, x, x, w, kappa, gradient, h, qx, qw, dx, dkappa, *sizes)
        return dx, dkappa.sum(-1)[..., None, None]

    dx, from_x = side(x, w, qx, qw, w.shape[-2], 1) if wanted[0] else (None, None)
    dw, from_w = side(w, x, qw, qx, 1, w.shape[-2]) if wanted[1] else (None, None)
    return dx, dw, from_x + from_w if all(wanted) else None
