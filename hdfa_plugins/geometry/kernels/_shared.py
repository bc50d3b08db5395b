# Triton reads a kernel's annotations as its own types, so only constants have them.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""Launching, and the scalar functions that Triton lacks.

Its interpreter has no libdevice, so these are built from exp, log and sqrt. Each ratio f(z)/z
takes q = z² and gives its derivative in q too. Its series reaches far enough that the closed
form has stopped cancelling in float32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Products run on tensor cores in three TF32 parts, which keeps about float32's precision. Triton
# has that mode only for NVIDIA, so AMD's GPUs multiply in plain float32.
PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32x3")


def launch(kernel: Any, grid: tuple[int], *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants)


def launch_rows(kernel: Any, shape: Any, *tensors: Any, **constants: Any) -> None:
    """One program for each row of contiguous tensors of this shape."""
    block = triton.next_power_of_2(shape[-1])
    warps = min(16, max(1, block // 256))
    grid = (shape[:-1].numel(),)
    launch(kernel, grid, *tensors, shape[-1], BLOCK=block, num_warps=warps, **constants)


def dense(shape: Any, *tensors: Any) -> list[Tensor]:
    return [t.expand(shape).contiguous() for t in tensors]


@triton.jit
def row_of(length, BLOCK: tl.constexpr):
    """This program's row, the offsets of its entries, and which of them exist."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    return row, row * length + columns, columns < length


@triton.jit
def tile_of(rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's batch entry, rows and columns. Only a grid's first axis is long enough."""
    program, down, across = tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    i = (program // across % down * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    j = (program % across * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    return (program // (down * across)).to(tl.int64), i, j


@triton.jit
def load_tile(MATRIX, batch, i, rows, j, columns):
    at = (batch * rows + i[:, None]) * columns + j[None, :]
    return tl.load(MATRIX + at, (i[:, None] < rows) & (j[None, :] < columns), 0.0)


@triton.jit
def clamp_min(x, floor):
    """Unlike `tl.maximum`, this keeps NaN."""
    return tl.where(x < floor, floor, x)


@triton.jit
def log1p(x):
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * (x / tl.where(u == 1, 1.0, u - 1)))


@triton.jit
def asinh_of_root(h):
    """asinh √h."""
    root = tl.sqrt(h)
    return log1p(root + h / (1 + tl.sqrt(1 + h)))


@triton.jit
def sinhc(q):
    safe = clamp_min(q, 0.5)
    z = tl.sqrt(safe)
    e = tl.exp(z)
    value = (e - 1 / e) / (2 * z)
    slope = ((e + 1 / e) / 2 - value) / (2 * safe)
    series = 1 + q * (1 / 6 + q * (1 / 120 + q * (1 / 5040 + q / 362880)))
    series_slope = 1 / 6 + q * (1 / 60 + q * (1 / 1680 + q / 90720))
    return tl.where(q < 0.5, series, value), tl.where(q < 0.5, series_slope, slope)


@triton.jit
def asinhc(q):
    safe, s = clamp_min(q, 0.03), tl.minimum(q, 0.03)
    value = asinh_of_root(safe) / tl.sqrt(safe)
    slope = (1 / tl.sqrt(1 + safe) - value) / (2 * safe)
    series = 1 + s * (-1 / 6 + s * (3 / 40 + s * (-15 / 336 + s * (35 / 1152))))
    series_slope = -1 / 6 + s * (3 / 20 + s * (-15 / 112 + s * (35 / 288)))
    return tl.where(q < 0.03, series, value), tl.where(q < 0.03, series_slope, slope)


@triton.jit
def tanhc(q, BOUNDARY: tl.constexpr):
    safe, s = clamp_min(q, 0.03), tl.minimum(q, 0.03)
    z = tl.sqrt(safe)
    e = tl.exp(-2 * z)
    tanh = (1 - e) / (1 + e)
    value = tl.minimum(tanh, BOUNDARY) / z
    slope = (tl.where(tanh > BOUNDARY, 0.0, 4 * e / ((1 + e) * (1 + e))) - value) / (2 * safe)
    series = 1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    series_slope = -1 / 3 + s * (4 / 15 + s * (-17 / 105 + s * (248 / 2835)))
    return tl.where(q < 0.03, series, value), tl.where(q < 0.03, series_slope, slope)


@triton.jit
def atanhc(q, BOUNDARY: tl.constexpr):
    safe, s = clamp_min(q, 0.03), tl.minimum(q, 0.03)
    z = tl.sqrt(safe)
    inside = tl.minimum(z, BOUNDARY)
    value = log1p(2 * inside / (1 - inside)) / (2 * z)
    slope = (tl.where(z > BOUNDARY, 0.0, 1 / ((1 - inside) * (1 + inside))) - value) / (2 * safe)
    series = 1 + s * (1 / 3 + s * (1 / 5 + s * (1 / 7 + s / 9)))
    series_slope = 1 / 3 + s * (2 / 5 + s * (3 / 7 + s * (4 / 9)))
    return tl.where(q < 0.03, series, value), tl.where(q < 0.03, series_slope, slope)
