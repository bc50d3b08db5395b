"""CUDA graphs on a CPU: a capture records the operations, and a replay runs only those again."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hdfa_plugins._support import cuda_graphs
from hdfa_plugins.method.ball import flows


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert "_local_scalar_dense" not in str(func), "A graph cannot wait for the host."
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


def install(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    parts = {
        "CUDAGraph": Recording,
        "graph": lambda graph, **_: graph,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "device": nullcontext,
        "device_of": nullcontext,
    }
    for name, part in parts.items():
        monkeypatch.setattr(torch.cuda, name, part)
    monkeypatch.setattr(cuda_graphs, "_on_gpu", lambda tensor: True)
    monkeypatch.setattr(flows, "solve", flows.three_eighths_rule)  # as on a GPU
    cuda_graphs._graph.cache_clear()
