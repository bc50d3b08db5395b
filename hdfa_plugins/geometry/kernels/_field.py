# Triton reads a kernel's annotations as its own types, so only constants have them.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The field of the pretrained ODEs, which `_field` in core/odes.py defines.

One program takes a tile of classes. A class attends to others, so every hidden state must be
complete before the second kernel starts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hdfa_plugins.geometry.kernels._shared import PRECISION, dense, launch, load_tile, tile_of

_ROWS = 16


@triton.jit
def _linear(x, WEIGHT, outputs, count, inputs, length):
    """x times the columns `inputs` of a (count, length) weight. Padding of x must be zero."""
    weight = load_tile(WEIGHT, 0, outputs, count, inputs, length)
    return tl.dot(x, tl.trans(weight), input_precision=PRECISION)


@triton.jit
def _store(OUT, values, batch, i, rows, j, columns):
    at = (batch * rows + i[:, None]) * columns + j[None, :]
    tl.store(OUT + at, values, (i[:, None] < rows) & (j[None, :] < columns))


@triton.jit
def _hidden(
    Z, DRIVE, READ, OWN, classes, width, size,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    batch, i, j = tile_of(classes, width, ROWS, WIDTH)
    k = tl.arange(0, SIZE)
    x = _linear(load_tile(Z, batch, i, classes, k, size), READ, j, width, k, size)
    x += load_tile(DRIVE, batch, i, classes, j, width)
    _store(OWN, x * tl.sigmoid(x), batch, i, classes, j, width)


@triton.jit
def _attend(
    OWN, MEAN, ATTEND, ATTEND_BIAS, WRITE, WRITE_BIAS, OTHERS, SHARES, OUT, count,
    classes, width, size, ROWS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    batch, i, j = tile_of(classes, width, ROWS, WIDTH)
    own, near = load_tile(OWN, batch, i, classes, j, width), tl.zeros([ROWS, WIDTH], tl.float32)
    for place in range(count):
        at = (batch * classes + i) * count + place
        theirs = load_tile(OWN, batch, tl.load(OTHERS + at, i < classes, 0), classes, j, width)
        near += tl.load(SHARES + at, i < classes, 0.0)[:, None] * theirs
    everyone = tl.load(MEAN + batch * width + j, j < width, 0.0)[None, :] + tl.zeros_like(own)
    seen = _linear(own, ATTEND, j, width, j, 3 * width)
    seen += _linear(near, ATTEND, j, width, width + j, 3 * width)
    seen += _linear(everyone, ATTEND, j, width, 2 * width + j, 3 * width)
    seen += tl.load(ATTEND_BIAS + j, j < width, 0.0)[None, :]
    k = tl.arange(0, SIZE)
    moved = _linear(own + 2 * tl.sigmoid(2 * seen) - 1, WRITE, k, size, j, width)  # tanh
    moved += tl.load(WRITE_BIAS + k, k < size, 0.0)[None, :]
    _store(OUT, moved, batch, i, classes, k, size)


def field(z: Tensor, drive: Tensor, *others: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    z, drive, read, *layers = (t.contiguous() for t in (z, drive, *others[:5]))
    (*_, classes, width), size = drive.shape, z.shape[-1]
    # Without neighbours, a class is its own.
    rows, shares = others[5:] or (torch.arange(classes, device=z.device)[:, None], z.new_ones(1))
    neighbours = dense((*drive.shape[:-1], rows.shape[-1]), rows, shares)
    own, out, sizes = torch.empty_like(drive), torch.empty_like(z), (classes, width, size)
    grid = (drive.shape[:-2].numel() * triton.cdiv(classes, _ROWS),)
    padded = (max(16, triton.next_power_of_2(n)) for n in (_ROWS, width, size))
    tiles = dict(zip(("ROWS", "WIDTH", "SIZE"), padded, strict=True))
    launch(_hidden, grid, z, drive, read, own, *sizes, **tiles)
    given = own, own.mean(-2), *layers, *neighbours, out, rows.shape[-1]
    launch(_attend, grid, *given, *sizes, **tiles)
    return [out], []
