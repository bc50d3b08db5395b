"""What the package's modules share: growing state, and leaving the caller's things alone."""

import inspect
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._migrations.state_dicts import upgrade

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_locks: dict[tuple[int, str], AbstractContextManager[object]] = {}
_evaluated: dict[int, tuple[int, list[tuple[nn.Module, bool]]]] = {}


class StoredModule(nn.Module):
    """A module that loads the state dict of any release, with tensors of any number of classes."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(upgrade)
        self.register_load_state_dict_pre_hook(_take_shapes)


def _take_shapes(module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, tensor in own:
        stored = state.get(prefix + name)
        if stored is not None and stored.shape != tensor.shape:
            grown = tensor.new_empty(stored.shape)
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(
                module, name, nn.Parameter(grown, tensor.requires_grad) if is_parameter else grown
            )


def parameters_to_buffers(module: nn.Module) -> None:
    """Turn all of a module's parameters into buffers, in place."""
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            delattr(part, name)
            part.register_buffer(name, parameter.detach())


def rows_of(classes: Tensor, ids: Tensor) -> Tensor:
    """Where each of `ids` stands in `classes`, which holds them all."""
    known, order = classes.sort()
    return order[torch.searchsorted(known, ids.contiguous())]


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators inside the block, and put them back afterwards.

    This is for code that cannot be given a generator. It covers the CPU's, the default device's and
    that of `device`. Threads take turns at it. A GPU that is named is the current one in the block.
    """
    places = dict.fromkeys([torch.get_default_device(), device])
    with generators_lock(), ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        for place in (own for own in places if own and own.type not in ("cpu", "meta")):
            backend = torch.get_device_module(place)
            restore.callback(backend.set_rng_state, backend.get_rng_state(place), place)
            if place.type == "cuda":
                # NCCL also gathers objects on the current device, which would be the first one.
                restore.enter_context(torch.cuda.device(place))
            backend.manual_seed(seed)
        yield


def generators_lock() -> AbstractContextManager[object]:
    return _lock(os.getpid(), "generators")


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients inside the block; each submodule gets its own mode back.

    Where threads overlap, the first notes the modes and the last restores them.
    """
    with _lock(os.getpid(), "modes"):
        users, modes = _evaluated.get(id(module), (0, [(m, m.training) for m in module.modules()]))
        _evaluated[id(module)] = users + 1, modes
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        with _lock(os.getpid(), "modes"):
            if users := _evaluated.pop(id(module))[0] - 1:
                _evaluated[id(module)] = users, modes
            else:
                for part, mode in modes:
                    part.training = mode


@contextmanager
def training(module: nn.Module) -> Iterator[None]:
    """Train mode inside the block; each submodule gets its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.train()
        yield
    finally:
        for part, mode in modes:
            part.training = mode


@contextmanager
def outside_inference() -> Iterator[None]:
    """Leave `torch.inference_mode()`, whose tensors can join no graph. Gradients stay off."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def _lock(process: int, name: str) -> AbstractContextManager[object]:
    """A forked worker must not wait for a thread of its parent."""
    return _locks.setdefault((process, name), threading.RLock())


class NotFinite(ValueError):
    """Some values are NaN or infinite."""


def check_finite(values: Tensor, what: str, remedy: str) -> None:
    """Refuse NaN and infinity in (N, ...) values, naming the first row that has any."""
    finite = values.isfinite()
    if not finite.all():
        rows = (~finite).reshape(len(values), -1).any(1).nonzero().flatten()
        raise NotFinite(
            f"{what} hold NaN or infinity in {len(rows)} of {len(values)} rows, "
            f"first in row {int(rows[0])}. {remedy}"
        )


def refuse_batch_statistics(network: nn.Module) -> None:
    """Refuse batch normalisation that has no running statistics to use in evaluation."""
    for name, layer in network.named_modules():
        if isinstance(layer, _BATCH_NORMS) and layer.running_mean is None:
            raise ValueError(
                f"The network's layer {name!r} normalises by the batch even in evaluation, so a "
                "sample's features would depend on the others. Set track_running_stats=True."
            )


def takes_as_keywords(module: nn.Module, inputs: Mapping[str, Any]) -> bool:
    """Whether to call `module(**inputs)`, as for Hugging Face's, and not `module(inputs)`."""
    parameters = list(inspect.signature(module.forward).parameters.values())
    return (
        not parameters
        or parameters[0].name in inputs
        or parameters[0].default is None
        or (parameters[0].kind is inspect.Parameter.VAR_KEYWORD)
    )
