"""Precision, curvature, products, and the ratios f(z)/z that are smooth at z = 0.

The ratios take z², because a norm has no derivative at the zero vector and its square has.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor

from hdfa_plugins._support.devices import in_full_precision
from hdfa_plugins._support.torch_internals import is_traced, wanted


class Ball(Protocol):
    """A manifold of geoopt's, such as `PoincareBall`."""

    k: Any


Curvature = float | Tensor | Ball

# The pairwise distance's limits, in the terms of `_pairwise`. Its kernel shares them.
# Beyond A = 18, going further out adds just that length to every distance that is not near.
FAR = 18.0
# This floor under h keeps two derivatives finite at h = 0.
FLOOR = 1e-22
# A pair is near, so that h has cancelled, when h is this share of a + b + 2ab, or at FLOOR.
NEAR = 2e-3
# The inner loop's step, whose kernel shares these too. The floor is under its squared size.
MOMENTUM, STEP_FLOOR = 0.7, 1e-6

_SMALL = 2**15  # Below this many numbers, a function in Python costs more than it saves.
_SERIES_BELOW = 1e-3  # Four terms are then exact to 1e-13.


def promote(*tensors: Tensor) -> list[Tensor]:
    """The tensors in their common dtype, at least float32."""
    dtype = reduce(torch.promote_types, (t.dtype for t in tensors), torch.float32)
    return [t.to(dtype) for t in tensors]


def kappa_of(c: Curvature, like: Tensor) -> Tensor:
    """κ = √|c|, in the dtype of `like`. Checking a tensor makes its device wait for the host."""
    c = _of_manifold(c) if isinstance(c, torch.nn.Module) else c
    if not isinstance(c, Tensor):
        valid = c < 0 and math.isfinite(c)  # type: ignore[operator, arg-type]
    elif c.is_meta or is_traced() or (c.is_cuda and torch.cuda.is_current_stream_capturing()):
        valid = True  # Its value cannot be read there.
    else:
        valid = bool(((c < 0) & c.isfinite()).all())
    if not valid:
        shown = c.detach().cpu() if isinstance(c, Tensor) else c
        raise ValueError(
            f"The curvature must be negative and finite, but c = {shown}. Pass c=-1.0 for the unit "
            "ball, or c=-1e-8 for nearly flat space. geoopt's ball.c has the other sign: pass the "
            "ball itself, or ball.k."
        )
    if isinstance(c, Tensor):
        return (-c.to(like.device).to(like.dtype) if like.is_cpu else -c.to(like)).sqrt()
    return like.new_full((), math.sqrt(-c))  # type: ignore[operator]


def _of_manifold(manifold: Any) -> Tensor:
    """geoopt is not imported for this, as it is needed only by those who pass its manifolds."""
    kinds = {kind.__name__ for kind in type(manifold).__mro__}
    if "Stereographic" in kinds:
        return manifold.k
    remedy = "Pass a geoopt.PoincareBall, or the curvature as a negative number."
    if "Scaled" in kinds:
        remedy = "Pass its `base`, and multiply distances by its scale yourself."
    elif "Lorentz" in kinds:
        remedy = "Pass c=-1/k. Its logmap0(x)[..., 1:] / 2 are the tangent vectors taken here."
    raise ValueError(
        f"The manifold must be a Poincaré ball, not {type(manifold).__name__}. {remedy}"
    )


def exact_inner(a: Tensor, b: Tensor) -> Tensor:
    """`inner`, at about float32's precision even where the user has allowed TF32 or bfloat16.

    Those round the factors, so each is split into a part that they hold exactly and a small rest.
    """
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if is_traced() or a.dtype != torch.float32:
        return inner(a, b)
    if not {backend.fp32_precision for backend in backends} & {"tf32", "bf16"}:
        return inner(a, b)
    high_a, high_b = (t.detach().bfloat16().float() for t in (a, b))
    return inner(high_a, high_b) + (inner(a - high_a, b) + inner(high_a, b - high_b))


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor, or NaN where there is none. Raising would make a GPU wait for the host.

    Make `matrix` by `exact_inner`: TF32's rounding can leave a Gram matrix with no factor.
    """
    root, failed = torch.linalg.cholesky_ex(matrix)
    return root.masked_fill(failed[..., None, None] > 0, torch.nan)


def dot(x: Tensor, y: Tensor) -> Tensor:
    """(..., d), (..., d) -> (..., 1)."""
    return (x * y).sum(-1, keepdim=True)


def square_sum(x: Tensor, dim: int = -1) -> Tensor:
    """Σ x² along `dim`, which is kept. Autograd would take three passes back where one will do."""
    plain = is_traced() or x.numel() < _SMALL
    return x.square().sum(dim, keepdim=True) if plain else _SquareSum.apply(x, dim)


class _SquareSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(x)
        if dim == -1:
            return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        if x.numel() < 2**20 or not x.is_cpu:
            return (x * x).sum(dim, keepdim=True)
        total = torch.zeros_like(x.narrow(dim, 0, 1))
        for part in x.split(1, dim):  # No temporary of x's size.
            total.addcmul_(part, part)
        return total

    @staticmethod
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * (gradient + gradient), None


def inner(a: Tensor, b: Tensor) -> Tensor:
    """a @ bᵀ: (..., N, d), (..., M, d) -> (..., N, M).

    For batches, autograd would give b a transposed gradient, which slows every later operation
    on it severalfold; and thin products are up to twice as fast with the longer side last.
    """
    return a @ b.mT if a.ndim == b.ndim == 2 or is_traced() else _Inner.apply(a, b)


class _Inner(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        if b.shape[-2] < min(a.shape[-2], 32):
            return (b @ a.mT).mT.clone(memory_format=torch.contiguous_format)
        return a @ b.mT

    @staticmethod
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (for_a, for_b) = ctx.saved_tensors, wanted(ctx)
        d_a = gradient @ b.to(gradient) if for_a else None
        d_b = gradient.mT @ a.to(gradient) if for_b else None
        return d_a, d_b


def _ratio(z2: Tensor, f: Callable[[Tensor], Tensor], c1: float, c2: float, c3: float) -> Tensor:
    z = z2.clamp_min(_SERIES_BELOW / 2).sqrt()
    small = z2.clamp_max(_SERIES_BELOW * 2)
    return torch.where(z2 < _SERIES_BELOW, 1 + small * (c1 + small * (c2 + small * c3)), f(z) / z)


def sinhc(z2: Tensor) -> Tensor:
    return _ratio(z2, torch.sinh, 1 / 6, 1 / 120, 1 / 5040)


def asinhc(z2: Tensor) -> Tensor:
    return _ratio(z2, torch.asinh, -1 / 6, 3 / 40, -15 / 336)


def tanhc(z2: Tensor) -> Tensor:
    """tanh z / z, with tanh kept below 1 so that a ball point never lands on the boundary."""
    return _ratio(z2, lambda z: z.tanh().clamp_max(boundary(z)), -1 / 3, 2 / 15, -17 / 315)


def atanhc(z2: Tensor) -> Tensor:
    return _ratio(z2, lambda z: z.clamp_max(boundary(z)).atanh(), 1 / 3, 1 / 5, 1 / 7)


def log_sinhc(z2: Tensor) -> Tensor:
    """log(sinh z / z), without overflow."""
    z = z2.clamp_min(0.5).sqrt()
    large = z + torch.log1p(-torch.exp(-2 * z)) - torch.log(2 * z)
    return torch.where(z2 < 1, sinhc(z2.clamp_max(2)).log(), large)


def inside(x: Tensor, kappa: Tensor) -> Tensor:
    """Bring back points that rounding has put on or beyond the boundary."""
    radius = (kappa * x.norm(dim=-1, keepdim=True)).detach()
    return x * (boundary(x) / radius.clamp_min(boundary(x)))


def boundary(like: Tensor) -> float:
    """The largest κ‖x‖ of a ball point."""
    return 1 - 4 * torch.finfo(like.dtype).eps
