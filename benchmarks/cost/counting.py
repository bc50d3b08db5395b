"""Counting what a job asks of a device. Importing this registers the emulated one."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.cost.emulated_device import Emulated, copies_noted, run
from benchmarks.cost.waiting import INDEXING, waits
from hdfa_plugins._support import devices
from hdfa_plugins.geometry import kernels
from hdfa_plugins.geometry.kernels import HandWritten

aten = torch.ops.aten
# These launch nothing: they allocate, or give another view of the same memory.
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FREE |= {aten._unsafe_view, aten.unsafe_split, aten.squeeze_, aten.unsqueeze_, aten.set_}


# cuSOLVER takes these one matrix at a time, in about so many launches each. It has a batched
# eigendecomposition only for small matrices. The numbers fit an H100's counts of two fits.
_LOOPED = {aten.linalg_qr: 35, aten._linalg_eigh: 100, aten._linalg_svd: 100}
_BATCHED_UP_TO = 32


class Counts(NamedTuple):
    launches: int
    synchronisations: int  # at which the host waits
    peak_bytes: int  # of the tensors that the job made


class Counting(Emulated):
    """`launches` and `synchronisations` count by the name of the operation."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.synchronisations = Counter[str](), Counter[str]()
        self.peak, self.is_paused, self._held = 0, False, dict[int, int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = run(func, *args, **kwargs)
        given, made = _on_device((args, kwargs)), _on_device(result)
        is_work = (given or made) and not func.is_view and func.overloadpacket not in _FREE
        is_empty = isinstance(result, Tensor) and not result.numel()
        is_work = is_work and (waits(func, args, kwargs) or not is_empty)
        if is_work and not self.is_paused:
            copies = _blocking_copies(func, args, kwargs, result)
            self.note(str(func), _launches(func, args), copies + waits(func, args, kwargs))
        self._hold(made, given)
        return result

    def note(self, name: str, launches: int, synchronisations: int = 0) -> None:
        self.launches[name] += launches
        self.synchronisations[name] += synchronisations

    def _hold(self, made: list[Tensor], given: list[Tensor]) -> None:
        known = {id(_memory(t)) for t in given}
        for memory in map(_memory, made):
            if id(memory) not in known and id(memory) not in self._held:
                self._held[id(memory)] = memory.nbytes()
                weakref.finalize(memory, self._held.pop, id(memory))
        self.peak = max(self.peak, sum(self._held.values()))


def _launches(func: Any, args: Any) -> int:
    if (each := _LOOPED.get(func.overloadpacket)) is None:
        return 1
    is_batched = func.overloadpacket is not aten.linalg_qr and args[0].shape[-1] <= _BATCHED_UP_TO
    return each * (1 if is_batched else args[0].shape[:-2].numel())


def _blocking_copies(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """A copy to the host waits. So does one from it, indices too, unless it is `non_blocking`."""
    if func.overloadpacket in INDEXING:
        return sum(index is not None and index.is_cpu for index in args[1])
    if func.overloadpacket not in (aten._to_copy, aten.copy_):
        return 0
    source, options = (args[0], kwargs.get("non_blocking")), args[1:]
    source, is_queued = (options[0], any(options[1:])) if options else source
    return int(source.is_cpu != result.is_cpu and (result.is_cpu or not is_queued))


def count(prepare: Callable[[str], Callable[[], object]], with_kernels: bool = True) -> Counts:
    """Of the job that `prepare(device)` gives. It runs once uncounted, as a warm-up."""
    with patch.object(devices, "WITH_FLOAT64", {"cpu", "emu"}):
        with Emulated():
            (job := prepare("emu"))()
        seen = Counting()
        chosen = counted_kernels(seen) if with_kernels else nullcontext()
        with seen, copies_noted(seen.note), chosen:
            job()
    return Counts(seen.launches.total(), seen.synchronisations.total(), seen.peak)


@contextmanager
def counted_kernels(seen: Counting) -> Iterator[None]:
    """Choose the kernels as a GPU would. Their Python runs and is counted, with each launch.

    The launches themselves do nothing, so PyTorch gives the values, uncounted.
    """
    from hdfa_plugins.geometry.kernels import _shared, _table

    @contextmanager
    def uncounted() -> Iterator[None]:
        seen.is_paused = True
        yield
        seen.is_paused = False

    def apply(kernel: HandWritten, reference: Any, *given: Tensor) -> Any:
        def forward(*inputs: Tensor) -> Any:
            outputs, saved = kernel.forward(*inputs)
            with uncounted():
                return tree_leaves(reference(*inputs))[: len(outputs)], saved

        def backward(gradient: Tensor, *saved: Tensor) -> Any:
            kernel.backward(gradient, *saved)  # type: ignore[misc]
            with uncounted(), torch.enable_grad():
                inputs = [t.detach().requires_grad_(t.requires_grad) for t in saved[: len(given)]]
                tree_leaves(reference(*inputs))[0].backward(gradient)
                return [t.grad for t in inputs]

        is_kernel = kernel in _table.OPERATIONS.values()
        return fused(HandWritten(forward, backward) if is_kernel else kernel, reference, *given)

    fused = kernels._Fused.apply
    with (
        patch.object(kernels, "_has_kernels", lambda device: device.type == "emu"),
        patch.object(kernels, "_kernel", lambda name, _: _table.OPERATIONS[name]),
        patch.object(kernels._Fused, "apply", apply),
        patch.object(_shared.triton.JITFunction, "run", lambda k, *_, **__: seen.note(str(k), 1)),
    ):
        yield


def _on_device(values: Any) -> list[Tensor]:
    return [t for t in tree_leaves(values) if isinstance(t, Tensor) and t.device.type == "emu"]


def _memory(t: Tensor) -> torch.UntypedStorage:
    return getattr(t.untyped_storage(), "real", t.untyped_storage())
