"""Steps that need float64, which Apple's GPUs lack."""

import torch
from torch import Tensor


def in_float64(values: Tensor) -> Tensor:
    """On the same device where that has float64, and otherwise on the CPU."""
    has_float64 = values.device.type in ("cpu", "cuda", "meta")
    return (values if has_float64 else values.cpu()).to(torch.float64)


def like(values: Tensor, other: Tensor) -> Tensor:
    """In the dtype of `other`, and only then on its device."""
    return values.to(other.dtype).to(other.device)
