# Triton reads a kernel's annotations as its own types, so only constants have them.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""A pretrained ODE's whole Runge-Kutta step, which `_solved` in core/odes.py defines.

A class attends to others at every stage, so one program takes all classes of an episode. The
backward pass serves a backbone that trains, and gives the ODE's own weights no gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hdfa_plugins.geometry.kernels._shared import dense, launch, load_tile

_MOST_CLASSES = 32  # whose hidden states fit a program's registers
# Prefetching the weights for later stages would take more shared memory than many GPUs have.
_LAUNCH = {"num_warps": 8, "num_stages": 1}


@triton.jit
def _times(a, b):
    """Tiles this small gain nothing from tensor cores."""
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _store(OUT, values, batch, i, rows, j, columns):
    at = (batch * rows + i[:, None]) * columns + j[None, :]
    tl.store(OUT + at, values, (i[:, None] < rows) & (j[None, :] < columns))


@triton.jit
def _attention(OTHERS, SHARES, batch, i, classes, count):
    """The neighbours' weights as a matrix. A class that has none is its own neighbour."""
    matrix = tl.where((i[:, None] == i[None, :]) & (count == 0), 1.0, 0.0)
    for place in range(count):
        at = (batch * classes + i) * count + place
        other, share = tl.load(OTHERS + at, i < classes, 0), tl.load(SHARES + at, i < classes, 0.0)
        matrix += tl.where(other[:, None] == i[None, :], share[:, None], 0.0)
    return matrix


@triton.jit
def _mean(x, i, classes):
    """Over the classes, in the row of each."""
    real = i[:, None] < classes
    return tl.where(real, tl.sum(tl.where(real, x, 0.0), 0)[None, :] / classes, 0.0)


@triton.jit
def _attend(ATTEND, part, j, width):
    """The weights for a class's own hidden state, for its neighbours', or for the mean one."""
    return load_tile(ATTEND, 0, j, width, j + tl.where(j < width, part, 3) * width, 3 * width)


@triton.jit
def _layers(z, drive, attention, READ, ATTEND, BIAS, i, j, k, classes, width, size):
    """The field's first layer before and after its SiLU, and the attention after its tanh."""
    x = drive + _times(z, tl.trans(load_tile(READ, 0, j, width, k, size)))
    hidden = x * tl.sigmoid(x)
    seen = _times(hidden, tl.trans(_attend(ATTEND, 0, j, width)))
    seen += _times(_times(attention, hidden), tl.trans(_attend(ATTEND, 1, j, width)))
    seen += _times(_mean(hidden, i, classes), tl.trans(_attend(ATTEND, 2, j, width)))
    seen += tl.load(BIAS + j, j < width, 0.0)[None, :]
    return x, hidden, 2 * tl.sigmoid(2 * seen) - 1


@triton.jit
def _tableau(stage):
    """A stage's share of the result, and a: its slope enters the next stages by a, −a and 1."""
    return tl.where(stage % 3 == 0, 1 / 8, 3 / 8), tl.where(stage == 0, 1 / 3, 1.0)


@triton.jit
def _forward(
    Z, DRIVE, READ, ATTEND, BIAS, WRITE, WRITE_BIAS, OTHERS, SHARES, STAGES, OUT,
    classes, width, size, count, ROWS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    batch, i, j, k = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, WIDTH), tl.arange(0, SIZE)
    start, drive = (
        load_tile(Z, batch, i, classes, k, size),
        load_tile(DRIVE, batch, i, classes, j, width),
    )
    attention = _attention(OTHERS, SHARES, batch, i, classes, count)
    z, second, third, result = start, start, start, start
    for stage in range(4):
        _store(STAGES, z, 4 * batch + stage, i, classes, k, size)
        _, hidden, seen = _layers(
            z, drive, attention, READ, ATTEND, BIAS, i, j, k, classes, width, size
        )
        slope = _times(hidden + seen, tl.trans(load_tile(WRITE, 0, k, size, j, width)))
        slope += tl.load(WRITE_BIAS + k, k < size, 0.0)[None, :]
        share, a = _tableau(stage)
        z, second, third = second + a * slope, third - a * slope, start + slope
        result += share * slope
    _store(OUT, result, batch, i, classes, k, size)


@triton.jit
def _backward(
    G, DRIVE, READ, ATTEND, BIAS, WRITE, WRITE_BIAS, OTHERS, SHARES, STAGES, DDRIVE, DSHARES,
    classes, width, size, count, ROWS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    batch, i, j, k = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, WIDTH), tl.arange(0, SIZE)
    g, drive = (
        load_tile(G, batch, i, classes, k, size),
        load_tile(DRIVE, batch, i, classes, j, width),
    )
    attention = _attention(OTHERS, SHARES, batch, i, classes, count)
    d_drive, d_attention = tl.zeros_like(drive), tl.zeros_like(attention)
    d_next, d_second, d_third = tl.zeros_like(g), tl.zeros_like(g), tl.zeros_like(g)
    for done in range(4):
        z = load_tile(STAGES, 4 * batch + 3 - done, i, classes, k, size)
        x, hidden, seen = _layers(
            z, drive, attention, READ, ATTEND, BIAS, i, j, k, classes, width, size
        )
        share, a = _tableau(3 - done)
        d_slope = share * g + a * (d_next - d_second) + d_third
        d_hidden = _times(d_slope, load_tile(WRITE, 0, k, size, j, width))
        d_seen = d_hidden * (1 - seen * seen)
        d_near = _times(d_seen, _attend(ATTEND, 1, j, width))
        d_hidden += _times(d_seen, _attend(ATTEND, 0, j, width))
        d_hidden += _times(tl.trans(attention), d_near)
        d_hidden += _mean(_times(d_seen, _attend(ATTEND, 2, j, width)), i, classes)
        d_x = d_hidden * (hidden + tl.sigmoid(x) * (1 - hidden))
        d_drive, d_attention = d_drive + d_x, d_attention + _times(d_near, tl.trans(hidden))
        d_z = _times(d_x, load_tile(READ, 0, j, width, k, size))
        d_next, d_second, d_third = d_z, d_next, d_second
    _store(DDRIVE, d_drive, batch, i, classes, j, width)
    for place in range(count):
        at = (batch * classes + i) * count + place
        is_other = tl.load(OTHERS + at, i < classes, 0)[:, None] == i[None, :]
        tl.store(DSHARES + at, tl.sum(tl.where(is_other, d_attention, 0.0), 1), i < classes)


def takes(z: Tensor, drive: Tensor, *others: Tensor) -> bool:
    learns = torch.is_grad_enabled() and any(t.requires_grad for t in (z, *others[:5]))
    return drive.shape[-2] <= _MOST_CLASSES and not learns


def forward(z: Tensor, drive: Tensor, *others: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    out, stages = z.new_empty(z.shape), z.new_empty(*z.shape[:-2], 4, *z.shape[-2:])
    _launch(_forward, z, drive, others, stages, out)
    return [out], [stages]


def backward(gradient: Tensor, z: Tensor, drive: Tensor, *saved: Tensor) -> list[Tensor | None]:
    *others, stages = saved
    d_drive = drive.new_empty(drive.shape)
    d_shares = drive.new_empty(*drive.shape[:-1], others[-1].shape[-1])
    _launch(_backward, gradient, drive, others, stages, d_drive, d_shares)
    return [None, d_drive, *[None] * 6, d_shares][: 2 + len(others)]


def _launch(kernel: Any, state: Tensor, drive: Tensor, others: Any, *results: Tensor) -> None:
    given = [t.contiguous() for t in (state, drive, *others[:5])]
    count = others[-1].shape[-1] if others[5:] else 0
    # Without neighbours, nothing reads the two tensors in their place.
    given += dense((*drive.shape[:-1], count), *others[5:]) if count else given[:2]
    sizes = *drive.shape[-2:], state.shape[-1]
    padded = (max(16, triton.next_power_of_2(n)) for n in sizes)
    tiles = dict(zip(("ROWS", "WIDTH", "SIZE"), padded, strict=True))
    launch(kernel, (drive.shape[:-2].numel(),), *given, *results, *sizes, count, **tiles, **_LAUNCH)
