"""Where devices differ: Apple's GPUs lack float64, and a CPU is fastest on small pieces."""

import torch
from torch import Tensor


def in_float64(values: Tensor) -> Tensor:
    """On the same device where that has float64, and otherwise on the CPU."""
    has_float64 = values.device.type in ("cpu", "cuda", "meta")
    return (values if has_float64 else values.cpu()).to(torch.float64)


def like(values: Tensor, other: Tensor) -> Tensor:
    """In the dtype of `other`, and only then on its device."""
    return values.to(other.dtype).to(other.device)


def at_once(device: torch.device, each: int = 1) -> int:
    """How many things of `each` numbers to take together: a cache's fill, or enough for a GPU."""
    return max(1, (2**19 if device.type == "cpu" else 2**24) // max(1, each))


def shuffled(values: Tensor, generator: torch.Generator) -> Tensor:
    """In an order that a CPU's `generator` draws, whatever the default device is."""
    return values[torch.randperm(len(values), generator=generator, device="cpu")]


def identity_like(size: int, other: Tensor) -> Tensor:
    """An identity matrix that is made on the device of `other`, since a copy to it would wait."""
    return torch.eye(size, dtype=other.dtype, device=other.device)
