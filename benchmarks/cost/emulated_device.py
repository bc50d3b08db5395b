"""A second device, "emu", whose memory is the CPU's. Mixed-device operations raise, as on CUDA."""

# It sets private attributes of torch, which have no types.
# mypy: ignore-errors

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from benchmarks.cost.waiting import INDEXING

_setup_privateuseone_for_python_backend("emu")
torch.emu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch.autograd.set_multithreading_enabled(False)
aten, DEVICE, CPU = torch.ops.aten, torch.device("emu:0"), torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
SCALAR_OK = {aten.fill_, aten.masked_fill_, aten.index_put_, aten._index_put_impl_}
NO_FLOAT64 = False  # True imitates MPS
# As on a GPU, the device has a generator of its own, which draws other numbers from the same seed.
GENERATOR = torch.Generator()
torch.emu.manual_seed = torch.emu.manual_seed_all = lambda seed: GENERATOR.manual_seed(seed + 1)
torch.emu.get_rng_state = lambda device=None: GENERATOR.get_state()
torch.emu.set_rng_state = lambda state, device=None: GENERATOR.set_state(state)


def point(target: Tensor, t: Tensor, device: torch.device) -> Tensor:
    """Make `target` show t's memory, labelled as `device`."""
    real = getattr(t.untyped_storage(), "real", t.untyped_storage())
    if device == CPU:
        storage = real
    else:
        storage = torch._C._construct_storage_from_data_pointer(
            real.data_ptr(), device, real.nbytes()
        )
        storage.real = real
    aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNEL, target, storage, t.storage_offset(), t.shape, t.stride()
    )
    return target


def host(t: Tensor) -> Tensor:
    return t if t.is_cpu else point(torch.empty(0, dtype=t.dtype), t, CPU)


def device(t: Tensor) -> Tensor:
    if NO_FLOAT64 and t.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    return point(torch._C._acc.create_empty_tensor((0,), t.dtype), t, DEVICE)


def each(f: Callable[[Tensor], Any], x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)([each(f, item) for item in x])
    return f(x) if isinstance(x, Tensor) else x


def run(func: Any, *args: Any, **kwargs: Any) -> Any:
    each((tensors := []).append, (*args, *kwargs.values()))
    there, target = any(t.device.type == "emu" for t in tensors), kwargs.get("device")
    out_there = torch.device(target).type == "emu" if target else there
    if not (there or out_there):
        return func(*args, **kwargs)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func}: expected an emu generator, found a cpu one")
    if func.overloadpacket in INDEXING:  # CPU indices may index a device tensor, not the reverse
        tensors = [args[0], *args[2:3]] + [i for i in args[1] if i is not None and not i.is_cpu]
    scalars_mix = torch.Tag.pointwise in func.tags or func.overloadpacket in SCALAR_OK
    if (
        there
        and func is not aten.copy_.default
        and any(t.is_cpu and (t.ndim or not scalars_mix) for t in tensors)
    ):
        raise RuntimeError(f"{func}: expected all tensors on one device, found emu:0 and cpu")
    given = {}

    def unwrap(t: Tensor) -> Tensor:
        h = host(t)
        given[id(h)] = t, h, (h.data_ptr(), h.shape, h.stride())
        return h

    def wrap(h: Tensor) -> Tensor:
        if id(h) not in given or func.is_view:
            return device(h) if out_there else h
        t, _, before = given[id(h)]
        return t if before == (h.data_ptr(), h.shape, h.stride()) else point(t, h, t.device)

    kwargs = {k: each(unwrap, v) for k, v in kwargs.items()} | ({"device": CPU} if target else {})
    with own_generator() if torch.Tag.nondeterministic_seeded in func.tags else nullcontext():
        return each(wrap, func(*each(unwrap, args), **kwargs))


@contextmanager
def own_generator() -> Iterator[None]:
    """Inside the block, the CPU's kernels draw from the device's generator."""
    of_host = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(of_host)


class Emulated(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run(func, *args, **(kwargs or {}))


_listeners: list[Callable[[str, int, int], None]] = []


@contextmanager
def copies_noted(note: Callable[[str, int, int], None]) -> Iterator[None]:
    """Call `note(name, launches, synchronisations)` at each copy that no dispatch mode sees."""
    _listeners.append(note)
    try:
        yield
    finally:
        _listeners.remove(note)


def copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    for note in _listeners if source.numel() else ():
        note("a copy of Python's numbers", 1, not non_blocking)
    with _disable_current_modes():
        host(target).copy_(host(source))
    return target


# torch.tensor(..., device=) and list indices bypass modes. Print with t.cpu().
_aten = torch.library.Library("aten", "IMPL")
for _op in (aten.empty.memory_format, aten.empty_strided.default):
    _aten.impl(_op, lambda *a, _op=_op, **k: run(_op, *a, **k), "PrivateUse1")
_aten.impl("_copy_from", copy_from, "PrivateUse1")
# As on CUDA, Module.to keeps the Parameter objects that an optimiser already holds.
_aten.impl("_has_compatible_shallow_copy_type", lambda a, b: True, "CompositeImplicitAutograd")
# The back end has no allocator, so a deep copy must not clone the storage itself.
_deepcopy = torch.Tensor.__deepcopy__
torch.Tensor.__deepcopy__ = lambda t, memo: (
    t.detach().clone().requires_grad_(t.requires_grad)
    if t.is_emu and t.is_leaf
    else _deepcopy(t, memo)
)
