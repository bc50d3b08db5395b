# Triton reads a kernel's annotations as its own types, so only constants have them.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The inner loop's step, from the loss's gradient to the moved weights. One program a weight.

`_step` in core/inner_loop.py and `riemannian_gradient` in geometry/hyperboloid.py define
the operations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hdfa_plugins.geometry.kernels._maps import by_rows, translation
from hdfa_plugins.geometry.kernels._shared import clamp_min, dense, launch_rows, row_of, sinhc
from hdfa_plugins.geometry.numerics import MOMENTUM, STEP_FLOOR

_MOMENTUM, _FLOOR = tl.constexpr(MOMENTUM), tl.constexpr(STEP_FLOOR)


@triton.jit
def _riemannian(W, G, KAPPA, OUT, dim, BLOCK: tl.constexpr):
    row, at, inside = row_of(dim, BLOCK)
    w, g, kappa = tl.load(W + at, inside, 0.0), tl.load(G + at, inside, 0.0), tl.load(KAPPA + row)
    norm2 = tl.sum(w * w)
    shrink = 1 / sinhc(4 * kappa * kappa * norm2)[0]
    along = (1 - shrink) * tl.sum(w * g) / clamp_min(norm2, 1e-30)
    tl.store(OUT + at, shrink * g + along * w, inside)


@triton.jit
def _step(W, V, DIRECTION, SIZE2, RATE, KAPPA, NEW_W, NEW_V, dim, BLOCK: tl.constexpr):
    row, at, inside = row_of(dim, BLOCK)
    w, kappa = tl.load(W + at, inside, 0.0), tl.load(KAPPA + row)
    direction = tl.load(DIRECTION + at, inside, 0.0) / tl.sqrt(tl.load(SIZE2 + row) + _FLOOR)
    velocity = direction + _MOMENTUM * tl.load(V + at, inside, 0.0)
    moved = translation(w, velocity * tl.load(RATE + row), w, kappa * kappa)[0]
    tl.store(NEW_W + at, moved, inside)
    tl.store(NEW_V + at, velocity, inside)


def riemannian_gradient(*inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    return by_rows(_riemannian, inputs)


def step(*inputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    shape = torch.broadcast_shapes(*(t.shape for t in inputs))
    vectors, numbers = dense(shape, *inputs[:3]), dense((*shape[:-1], 1), *inputs[3:])
    found = [torch.empty_like(vectors[0]) for _ in range(2)]
    launch_rows(_step, shape, *vectors, *numbers, *found)
    return found, []
