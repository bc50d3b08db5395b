"""The little that the core needs of `torch.distributed`. With one process, all of it is a no-op."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")
_alone = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Inside the block, this thread acts as if there were no other ranks."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def world_size() -> int:
    grouped = dist.is_available() and dist.is_initialized()
    return dist.get_world_size() if grouped and not _alone.get() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


@torch.no_grad()
def average(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor, in place, by its mean over the ranks."""
    if world_size() == 1:
        return
    parts = list(tensors)
    flat = torch.cat([part.flatten() for part in parts])
    dist.all_reduce(flat)
    for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
        part.copy_(total.view_as(part) / world_size())


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor]) -> None:
    """Give every rank the values of rank 0, in place: equal sums need not round alike."""
    for tensor in tensors if world_size() > 1 else ():
        packed = tensor.contiguous()
        dist.broadcast(packed, 0)
        tensor.copy_(packed)


def follow_first_rank(module: nn.Module) -> None:
    """Give every rank the state of rank 0, whatever seeds and hardware they started from."""
    if world_size() > 1:
        state = None if rank() else {k: t.cpu() for k, t in module.state_dict().items()}
        module.load_state_dict(gather(state)[0] or {})
