# Triton reads a kernel's annotations as its own types, so only constants have them.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The closed-form losses from their Gram products on, log-sum-exp included. One program a class.

`_cross_entropy` in core/losses.py defines the operation and its inputs.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hdfa_plugins.geometry.kernels._shared import asinh_of_root, dense, launch_rows, row_of


@triton.jit
def _row(
    SCORE, SQUARE, CROSS, OWN_SQUARE, SCALE, GAIN,
    classes, count, BLOCK: tl.constexpr, GEODESIC: tl.constexpr,
):  # fmt: skip
    """A class's loss, and its gradients. A forward pass compiles these away."""
    row, at, inside = row_of(count, BLOCK)
    own = tl.arange(0, BLOCK) == row % classes
    score, square = tl.load(SCORE + at, inside, 1.0), tl.load(SQUARE + at, inside, 0.0)
    cross, own_square = tl.load(CROSS + at, inside, 0.0), tl.load(OWN_SQUARE + at, inside, 0.0)
    scale, gain = tl.load(SCALE + row), tl.load(GAIN + row)
    if GEODESIC:
        level, steepness = -asinh_of_root(score), 1 / (tl.sqrt(score) * tl.sqrt(1 + score))
    else:
        level, steepness = score, tl.full([BLOCK], 1.0, tl.float32)
    slope = gain * steepness
    own_slope, own_level = tl.sum(tl.where(own, slope, 0.0)), tl.sum(tl.where(own, level, 0.0))
    variance = slope * (slope * square - 2 * own_slope * cross) + own_slope * own_slope * own_square
    z = tl.where(inside, scale * (level - own_level) + variance / 2, -float("inf"))
    top = tl.max(z)
    p = tl.exp(z - top)
    total = tl.sum(p)

    p = p / total
    d_logit = p - tl.where(own, 1.0, 0.0)
    d_own_slope = tl.sum(p * (own_slope * own_square - slope * cross))
    d_slope = p * (slope * square - own_slope * cross) + tl.where(own, d_own_slope, 0.0)
    d_score = d_logit * scale
    if GEODESIC:
        d_score = -(d_score + d_slope * slope * ((1 + 2 * score) * steepness)) * steepness / 2
    return (
        top + tl.log(total),
        d_score,
        p * slope * slope / 2,
        -p * slope * own_slope,
        p * own_slope * own_slope / 2,
        tl.sum(p * (level - own_level)),
        tl.sum(d_slope * steepness),
    )


@triton.jit
def _forward(
    SCORE, SQUARE, CROSS, OWN_SQUARE, SCALE, GAIN, OUT,
    classes, count, BLOCK: tl.constexpr, GEODESIC: tl.constexpr,
):  # fmt: skip
    found = _row(SCORE, SQUARE, CROSS, OWN_SQUARE, SCALE, GAIN, classes, count, BLOCK, GEODESIC)
    tl.store(OUT + tl.program_id(0), found[0])


@triton.jit
def _backward(
    SCORE, SQUARE, CROSS, OWN_SQUARE, SCALE, GAIN, G,
    DSCORE, DSQUARE, DCROSS, DOWN_SQUARE, DSCALE, DGAIN,
    classes, count, BLOCK: tl.constexpr, GEODESIC: tl.constexpr,
):  # fmt: skip
    row, at, inside = row_of(count, BLOCK)
    found = _row(SCORE, SQUARE, CROSS, OWN_SQUARE, SCALE, GAIN, classes, count, BLOCK, GEODESIC)
    g = tl.load(G + row)
    tl.store(DSCORE + at, g * found[1], inside)
    tl.store(DSQUARE + at, g * found[2], inside)
    tl.store(DCROSS + at, g * found[3], inside)
    tl.store(DOWN_SQUARE + at, g * found[4], inside)
    tl.store(DSCALE + row, g * found[5])
    tl.store(DGAIN + row, g * found[6])


def _broadcast(inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    shape = torch.broadcast_shapes(*(t.shape for t in inputs))
    return shape, [*dense(shape, *inputs[:4]), *dense((*shape[:-1], 1), *inputs[4:])]


def forward(*inputs: Tensor, geodesic: bool) -> tuple[list[Tensor], list[Tensor]]:
    shape, inputs = _broadcast(inputs)
    out = inputs[0].new_empty(shape[:-1])
    launch_rows(_forward, shape, *inputs, out, shape[-2], GEODESIC=geodesic)
    return [out], []


def backward(gradient: Tensor, *inputs: Tensor, geodesic: bool) -> Sequence[Tensor | None]:
    shape, inputs = _broadcast(inputs)
    gradient, found = gradient.contiguous(), [torch.empty_like(t) for t in inputs]
    launch_rows(_backward, shape, *inputs, gradient, *found, shape[-2], GEODESIC=geodesic)
    return found
