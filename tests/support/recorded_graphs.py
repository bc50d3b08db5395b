"""CUDA graphs on a CPU: a capture records the operations, and a replay runs only those again."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.cost.waiting import waits
from hdfa_plugins._support import graph_cache

COPIES = {torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.new_tensor}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if waits(func, args, kwargs or {}):
            raise RuntimeError(f"A graph cannot wait for the host, as {func} does.")
        if func is torch.ops.aten.lift_fresh.default and args[0].ndim:  # a list, made a tensor
            raise RuntimeError("A graph cannot copy a list from the host.")
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.steps.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad():
            for func, args, kwargs, result in self.steps:
                for old, new in zip(
                    *map(tree_leaves, (result, func(*args, **kwargs))), strict=True
                ):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)


class NoHost(TorchFunctionMode):
    """On a CPU, copies to and from the host do nothing, so they show only in the calls' arguments.

    A tensor that is made without another's `device` would lie on the host. No tensor says that it
    is on a CPU, so the package takes a GPU's paths.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.is_cpu.__get__:
            return False
        result, device = func(*args, **(kwargs or {})), (kwargs or {}).get("device")
        made = func in _device_constructors() and device in (None, "cpu") and result.ndim
        if func in COPIES or (made and not any(result is given for given in args)):
            raise RuntimeError(f"A graph cannot use a tensor on the host, as {func.__name__} does.")
        return result


@contextmanager
def capturing(graph, **_):
    with graph, NoHost():
        yield


def install(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    parts = {
        "CUDAGraph": Recording,
        "graph": capturing,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "current_device": lambda: 0,
        "is_current_stream_capturing": lambda: False,
        "memory_reserved": lambda: 0,
        "get_device_properties": lambda: SimpleNamespace(total_memory=2**32),
        "device_of": nullcontext,
    }
    for name, part in parts.items():
        monkeypatch.setattr(torch.cuda, name, part)
    monkeypatch.setattr(graph_cache, "_on_gpu", lambda tensor: True)
    monkeypatch.setattr(graph_cache._Cache, "has_warned", False)
    graph_cache._cache.cache_clear()
