"""Telling copies of a sample from new samples, within one block and across blocks."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins.core.ragged import Numbers, padded_places

SKETCH = 32  # A class remembers this many of its rows' fingerprints, the smallest.
NO_PRINT = 2**30  # pads a sketch


def distinct(rows: Tensor, owners: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """One place of each owner's different (N, d) rows, which of those each row is, and sketches.

    They come owner after owner, in an order that does not depend on the given one.
    """
    bits = (rows + 0.0).contiguous().view(torch.int32).long()  # The sum turns −0 into 0.
    prints = ((bits ^ (bits >> 16)) * _multipliers(bits.shape[1]).to(bits.device)).sum(1)
    keys = np.stack([prints.cpu().numpy(), owners])
    order, which = np.lexsort(keys), np.empty(len(owners), int)
    first = np.append(True, (keys[:, order[1:]] != keys[:, order[:-1]]).any(0))
    places, which[order] = order[first], first.cumsum() - 1
    smallest, present = (t[:, :SKETCH] for t in padded_places(np.bincount(owners[places])))
    sketches = np.full((len(present), SKETCH), NO_PRINT, np.int32)
    # 30 bits cannot be turned back into a row.
    sketches[:, : present.shape[1]] = np.where(present, keys[0, places[smallest]] >> 34, NO_PRINT)
    return places, which, sketches


def overlap(first: Numbers, second: Numbers) -> tuple[Numbers, Numbers]:
    """For each class: the sketch of two sets of rows, and the share of it that both sets have."""
    both = np.sort(np.concatenate([first, second], 1))
    new = np.diff(both, prepend=-NO_PRINT) > 0
    counted = (both != NO_PRINT) & (new.cumsum(1) <= SKETCH)
    shared = (counted & ~new).sum(1) / (counted & new).sum(1).clip(1)
    return np.sort(np.where(new, both, NO_PRINT))[:, :SKETCH], shared


@lru_cache(4)
def _multipliers(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return 2 * torch.randint(-(2**62), 2**62, (count,), generator=generator, device="cpu") + 1
