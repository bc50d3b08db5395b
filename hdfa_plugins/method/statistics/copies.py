"""Telling copies of a sample from new samples, within one block and across blocks."""

from functools import lru_cache

import torch
from torch import Tensor

SKETCH = 32  # A class remembers this many of its rows' fingerprints, the smallest.
NO_PRINT = 2**30  # pads a sketch


def distinct(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of (N, d) rows: one place of each different row, which of those each row is, and a sketch.

    All are on the CPU. The different rows come in an order that does not depend on the given one.
    """
    bits = (rows + 0.0).contiguous().view(torch.int32).long()  # The sum turns −0 into 0.
    prints = ((bits ^ (bits >> 16)) * _multipliers(bits.shape[1]).to(bits.device)).sum(1).cpu()
    prints, which = prints.unique(return_inverse=True)
    places = torch.empty_like(prints).scatter_(0, which, torch.arange(len(which), device="cpu"))
    # 30 bits cannot be turned back into a row.
    return places, which, _padded(prints[:SKETCH] >> 34)


def overlap(first: Tensor, second: Tensor) -> tuple[Tensor, float]:
    """The sketch of two sets of rows together, and the share of it that both of them have."""
    both, times = torch.cat([first.cpu(), second.cpu()]).unique(return_counts=True)
    times = times[both != NO_PRINT][:SKETCH]
    return _padded(both[:SKETCH]), int((times > 1).sum()) / max(1, len(times))


def _padded(prints: Tensor) -> Tensor:
    return torch.nn.functional.pad(prints, (0, SKETCH - len(prints)), value=NO_PRINT).int()


@lru_cache(4)
def _multipliers(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return 2 * torch.randint(-(2**62), 2**62, (count,), generator=generator, device="cpu") + 1
