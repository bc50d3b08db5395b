"""What the package's modules share: growing state, and leaving the caller's things alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class GrowingModule(nn.Module):
    """A module whose tensors grow with the classes, so a fresh one loads a grown `state_dict`."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_take_shapes)


def _take_shapes(module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, tensor in own:
        stored = state.get(prefix + name)
        if stored is not None and stored.shape != tensor.shape:
            grown = tensor.new_empty(stored.shape)
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(module, name, nn.Parameter(grown) if is_parameter else grown)


def rows_of(classes: Tensor, ids: Tensor) -> Tensor:
    """Where each of `ids` stands in `classes`, which holds them all."""
    known, order = classes.sort()
    return order[torch.searchsorted(known, ids.contiguous())]


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators inside the block, and put them back afterwards."""
    devices = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for gpu in devices:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients inside the block; each submodule gets its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


def check_finite(values: Tensor, what: str, remedy: str) -> None:
    """Refuse NaN and infinity in (N, ...) values, naming the first row that has any."""
    finite = values.isfinite()
    if not finite.all():
        rows = (~finite).reshape(len(values), -1).any(1).nonzero().flatten()
        raise ValueError(
            f"{what} hold NaN or infinity in {len(rows)} of {len(values)} rows, "
            f"first in row {int(rows[0])}. {remedy}"
        )
