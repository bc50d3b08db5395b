# Triton reads a kernel's annotations as its own types, so only constants have them.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202
"""The default readout's largest step, which core/estimators/student_t.py defines."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hdfa_plugins.geometry.kernels._shared import (
    PRECISION,
    dense,
    launch,
    load_tile,
)

_QUERIES, _STEP = 64, 32


@triton.jit
def _energies(
    DOWNDATE, Z, OUT, classes, rank, n, dim,
    RANK: tl.constexpr, QUERIES: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """‖D z‖² for one class and a tile of queries. The images D z never reach memory."""
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, QUERIES)
    own, j = program // across, program % across * QUERIES + tl.arange(0, QUERIES)
    total = tl.zeros([QUERIES], tl.float32)
    for first in range(0, rank, RANK):
        i, images = first + tl.arange(0, RANK), tl.zeros([RANK, QUERIES], tl.float32)
        for start in range(0, dim, STEP):
            k = start + tl.arange(0, STEP)
            rows = load_tile(DOWNDATE, own, i, rank, k, dim)
            z = load_tile(Z, own // classes, j, n, k, dim)
            images = tl.dot(rows, tl.trans(z), images, input_precision=PRECISION)
        total += tl.sum(images * images, 0)
    tl.store(OUT + own * n + j, total, j < n)


def energies(downdate: Tensor, z: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    batch = torch.broadcast_shapes(downdate.shape[:-3], z.shape[:-2])
    (classes, rank, dim), n = downdate.shape[-3:], z.shape[-2]
    inputs = *dense((*batch, classes, rank, dim), downdate), *dense((*batch, n, dim), z)
    out, grid = z.new_empty(*batch, classes, n), batch.numel() * classes * triton.cdiv(n, _QUERIES)
    tiles = {"RANK": 16 if rank <= 16 else 64, "QUERIES": _QUERIES, "STEP": _STEP}
    launch(_energies, (grid,), *inputs, out, classes, rank, n, dim, **tiles)
    return [out], []
