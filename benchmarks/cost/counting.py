"""Counting what a job asks of a device. Importing this registers the emulated one."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.cost.emulated_device import Emulated, run
from benchmarks.cost.waiting import waits

aten = torch.ops.aten
# These launch nothing: they allocate, or give another view of the same memory.
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_FREE |= {aten._unsafe_view, aten.unsafe_split, aten.squeeze_, aten.unsqueeze_, aten.set_}


class Counts(NamedTuple):
    operations: int
    synchronisations: int  # to the host
    peak_bytes: int  # of the tensors that the job made


class Counting(Emulated):
    """`operations` and `synchronisations` count by the name of the operation."""

    def __init__(self) -> None:
        super().__init__()
        self.operations, self.synchronisations = Counter[str](), Counter[str]()
        self.peak, self._held = 0, dict[int, int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = run(func, *args, **kwargs)
        given, made = _on_device((args, kwargs)), _on_device(result)
        if (given or made) and not func.is_view and func.overloadpacket not in _FREE:
            self.operations[str(func)] += 1
            to_host = isinstance(result, Tensor) and result.is_cpu
            if given and (to_host or waits(func, args, kwargs)):
                self.synchronisations[str(func)] += 1
        self._hold(made, given)
        return result

    def _hold(self, made: list[Tensor], given: list[Tensor]) -> None:
        known = {id(_memory(t)) for t in given}
        for memory in map(_memory, made):
            if id(memory) not in known and id(memory) not in self._held:
                self._held[id(memory)] = memory.nbytes()
                weakref.finalize(memory, self._held.pop, id(memory))
        self.peak = max(self.peak, sum(self._held.values()))


def count(prepare: Callable[[str], Callable[[], object]]) -> Counts:
    """Of the job that `prepare(device)` gives. It runs once uncounted, as a warm-up."""
    with Emulated():
        (job := prepare("emu"))()
    with Counting() as seen:
        job()
    return Counts(seen.operations.total(), seen.synchronisations.total(), seen.peak)


def _on_device(values: Any) -> list[Tensor]:
    return [t for t in tree_leaves(values) if isinstance(t, Tensor) and t.device.type == "emu"]


def _memory(t: Tensor) -> torch.UntypedStorage:
    return getattr(t.untyped_storage(), "real", t.untyped_storage())
