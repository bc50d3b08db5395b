"""Where devices differ, and keeping the caller's autocast away from the mathematics."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

WITH_FLOAT64 = {"cpu", "cuda", "meta"}  # types of device


def in_float64(values: Tensor) -> Tensor:
    """On the same device where that has float64, and otherwise on the CPU."""
    return (values if values.device.type in WITH_FLOAT64 else values.cpu()).to(torch.float64)


def like(values: Tensor, other: Tensor) -> Tensor:
    """In the dtype of `other`, and only then on its device."""
    return sent(values.to(other.dtype), other.device)


def sent(values: Any, device: torch.device) -> Tensor:
    """A tensor, an array or a list on the `device`. The host does not wait for a copy to a GPU."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, device="cpu")
    return tensor.to(device, non_blocking=queues_copies(device))


def queues_copies(device: torch.device) -> bool:
    """Whether a copy to it needs no wait. The host would read too soon, and MPS too late."""
    return device.type not in ("cpu", "mps")


def at_once(device: torch.device, each: int = 1) -> int:
    """How many things of `each` numbers to take together: a cache's fill, or enough for a GPU."""
    return max(1, (2**19 if device.type == "cpu" else 2**25) // max(1, each))


def shuffled(values: Tensor, generator: torch.Generator) -> Tensor:
    """In an order that a CPU's `generator` draws, whatever the default device is."""
    return values[torch.randperm(len(values), generator=generator, device="cpu")]


def identity_like(size: int, other: Tensor) -> Tensor:
    """An identity matrix that is made on the device of `other`, since a copy to it would wait."""
    return torch.eye(size, dtype=other.dtype, device=other.device)


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """A context with autocast off: half precision cannot resolve distances near the boundary."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def in_full_precision(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an autograd function's `backward`, so that it runs with autocast off.

    A backward pass inherits the autocast of whoever starts it, whatever its forward pass ran under.
    """

    @wraps(backward)
    def decorated(ctx: Any, gradient: Tensor | None, *others: Tensor | None) -> Any:
        with nullcontext() if gradient is None else full_precision(gradient.device):
            return backward(ctx, gradient, *others)

    return decorated


def present_autocast(device: torch.device) -> Callable[[], AbstractContextManager[object]]:
    """Makes contexts with the autocast that holds now, for use inside `full_precision`."""
    if not torch.is_autocast_enabled(device.type):
        return nullcontext
    dtype = torch.get_autocast_dtype(device.type)
    return partial(torch.autocast, device.type, dtype, cache_enabled=False)
