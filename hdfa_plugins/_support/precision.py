"""Keeping the caller's autocast away from the geometry and the statistics."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor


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
