"""Work of fixed shapes, replayed as one CUDA graph instead of hundreds of small launches.

A replay runs no Python. So a function must take whatever changes between calls through its
arguments, or read it from tensors that are updated in place, as optimisers and `load_state_dict`
do. It must not synchronise with the host, and autocast inside it needs `cache_enabled=False`.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from hdfa_plugins._support.devices import in_full_precision
from hdfa_plugins._support.modules import outside_inference
from hdfa_plugins._support.structures import leaves, with_leaves
from hdfa_plugins._support.torch_internals import is_traced

# The first calls choose algorithms and allocate workspaces, which a graph must not record.
_EAGER_CALLS = 3
_KEPT = 16  # graphs, each of which holds the memory of its work

Flat = Callable[..., Sequence[Tensor]]
_recording = ContextVar("recording", default=False)


def replayed(
    name: Any, function: Callable[..., Tensor], *arguments: Any, reads: Iterable[Tensor] = ()
) -> Tensor:
    """`function(*arguments)`, replayed from the fourth call with this `name` and these shapes.

    `reads` are the other tensors that it reads, which get no gradient. Its gradient is a second
    graph, which computes the function again. So any number of calls may wait for their backward
    passes.
    """
    found, reads = leaves(arguments), tuple(reads)
    paths = [path for path, leaf in found.items() if isinstance(leaf, Tensor)]
    tensors = [found.pop(path) for path in paths]
    if not _can_capture(tensors):
        return function(*arguments)
    skeleton = with_leaves(arguments, dict.fromkeys(paths))

    def flat(*inputs: Tensor) -> Tensor:
        return function(*with_leaves(skeleton, dict(zip(paths, inputs, strict=True))))

    places = tuple((t.data_ptr(), t.shape, t.dtype) for t in reads)
    key = name, tuple(paths), tuple(found.items()), places, _shapes(tensors)
    return _Replayed.apply(key, flat, *tensors)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, key: Hashable, function: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.key, ctx.function = key, function
        ctx.save_for_backward(*inputs)
        return _graph(key, threading.get_ident()).run(lambda *own: [function(*own)], inputs)[0]

    @staticmethod
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        flags, again = ctx.needs_input_grad[2:], torch.is_grad_enabled()

        def pulled_back(gradient: Tensor, *given: Tensor) -> Sequence[Tensor]:
            with torch.enable_grad():
                # Fresh views keep an input that was computed from another from counting twice.
                fresh = (t.view_as(t) if again else t.detach() for t in given)
                inputs = [t.requires_grad_() if f else t for t, f in zip(fresh, flags, strict=True)]
                result, wanted = ctx.function(*inputs), list(compress(inputs, flags))
            return torch.autograd.grad(
                result, wanted, gradient, create_graph=again, materialize_grads=True
            )

        inputs = gradient, *ctx.saved_tensors
        if again:  # A graph gives no second derivative.
            found = iter(_unreplayed(pulled_back, inputs))
        else:
            found = iter(_graph((ctx.key, flags), threading.get_ident()).run(pulled_back, inputs))
        return None, None, *(next(found) if flag else None for flag in flags)


class GraphedGradients:
    """`step(*inputs)` gives `loss(*inputs)`, detached, and its gradient for each of `parameters`.

    On a GPU, the fourth call with the same shapes is captured and later ones replay it. Elsewhere,
    or with `capture=False`, every call runs eagerly.
    """

    def __init__(
        self, loss: Callable[..., Tensor], parameters: Sequence[Tensor], capture: bool = True
    ) -> None:
        self.loss, self.parameters, self.capture = loss, list(parameters), capture
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self.capture and _can_capture([*self.parameters, *inputs]):
            graph = self._graphs.setdefault(_shapes(inputs), _Graph())
            with torch.cuda.device(self.parameters[0].device):
                loss, *gradients = graph.run(self._evaluate, inputs)
        else:
            loss, *gradients = self._evaluate(*inputs)
        return loss, tuple(gradients)

    def _evaluate(self, *inputs: Tensor) -> Sequence[Tensor]:
        with torch.enable_grad():
            loss = self.loss(*inputs)
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return loss.detach(), *gradients


class _Graph:
    """One function at one set of shapes. Each run's results are the caller's to keep."""

    def __init__(self) -> None:
        self.calls = 0
        self.inputs: Sequence[Tensor] = ()
        self.results: Sequence[Tensor] = ()

    def run(self, function: Flat, inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.cuda.device_of(inputs[0] if inputs else None):
            return [result.clone() for result in self._results(function, inputs)]

    def _results(self, function: Flat, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not self.calls:
            self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.calls += 1
        if self.calls <= _EAGER_CALLS:
            # On the stream that will capture: workspaces belong to a stream.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                results = _unreplayed(function, inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return results
        if not self.results:
            # Tensors of inference mode could not be written to outside it.
            with outside_inference():
                self.inputs = [
                    t.detach().clone(memory_format=torch.contiguous_format) for t in inputs
                ]
                with torch.cuda.graph(self.graph, stream=self.stream):
                    results = _unreplayed(function, self.inputs)
            self.results = results
        for held, given in zip(self.inputs, inputs, strict=True):
            held.copy_(given.detach())
        self.graph.replay()
        return self.results


@lru_cache(_KEPT)
def _graph(key: Hashable, thread: int) -> _Graph:
    return _Graph()


def _unreplayed(function: Flat, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """A graph cannot record the replay of another."""
    token = _recording.set(True)
    try:
        return function(*inputs)
    finally:
        _recording.reset(token)


def _can_capture(tensors: Sequence[Tensor]) -> bool:
    return not (_recording.get() or is_traced()) and all(map(_on_gpu, tensors))


def _on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _shapes(tensors: Sequence[Tensor]) -> Hashable:
    return tuple((t.shape, t.dtype, t.device) for t in tensors)
