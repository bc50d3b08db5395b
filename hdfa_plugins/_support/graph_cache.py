"""Capturing CUDA graphs: which work gets one, how many are kept, and what a failure does."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from hdfa_plugins._support.modules import outside_inference
from hdfa_plugins._support.torch_internals import is_traced

Flat = Callable[..., Sequence[Tensor]]

# A capture costs about as much as ten eager calls. So work gets a graph only at its third call
# among the latest so many, and shapes that keep changing get none.
_REPEATS = 3
_LATEST_CALLS = 32
_MOST_GRAPHS = 16  # of one thread, with their backward passes
_MEMORY_SHARE = 1 / 16  # of a GPU, which one thread's graphs may keep
_IDLE_CALLS = 256  # after which an unused graph gives way to a new one

_recording = ContextVar("recording", default=False)


class Graph:
    """One function at one set of shapes. Each run's results are the caller's to keep.

    The first run is eager, and chooses the algorithms and workspaces that a graph must not record.
    The second is captured. `reads` are held, so that their memory cannot pass to other tensors.
    """

    def __init__(self, owner: "_Cache", reads: Sequence[Tensor] = ()) -> None:
        self.owner, self.reads, self.last_call = owner, reads, owner.calls
        self.size, self.is_warm, self.is_eager = 0, False, False
        self._backward: Graph | None = None
        self._captured: tuple[torch.cuda.CUDAGraph, list[Tensor], Sequence[Tensor]] | None = None

    def backward(self) -> "Graph":
        self._backward = self._backward or Graph(self.owner)
        return self._backward

    def total_size(self) -> int:
        return self.size + (self._backward.size if self._backward else 0)

    def run(self, function: Flat, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.cuda.device_of(inputs[0] if inputs else None):
            if not self.is_warm:
                return self._warm_up(function, inputs)
            if self._captured is None and not self.is_eager:
                self._capture(function, inputs)
            if self._captured is None:
                return unreplayed(function, inputs)
            graph, held_inputs, results = self._captured
            for held, given in zip(held_inputs, inputs, strict=True):
                held.copy_(given.detach())
            graph.replay()
            return [result.clone() for result in results]

    def _warm_up(self, function: Flat, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """On the stream that will capture, since workspaces belong to a stream."""
        stream = self.owner.stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results = unreplayed(function, inputs)
        torch.cuda.current_stream().wait_stream(stream)
        self.is_warm = True
        return [result.clone() for result in results]

    def _capture(self, function: Flat, inputs: Sequence[Tensor]) -> None:
        graph, self.is_eager = torch.cuda.CUDAGraph(), True
        try:
            # Tensors of inference mode could not be written to outside it. The outer stream comes
            # back even if the capture cannot end.
            with outside_inference(), torch.cuda.stream(torch.cuda.current_stream()):
                held = [t.detach().clone(memory_format=torch.contiguous_format) for t in inputs]
                with self.owner.capturing(graph):
                    before = torch.cuda.memory_reserved()
                    results = unreplayed(function, held)
                    size = torch.cuda.memory_reserved() - before + sum(t.nbytes for t in held)
        except Exception as error:  # If the work itself is at fault, the eager run says so.
            self.owner.recover_from(error)
            return
        if self.owner.make_room(size):
            self._captured, self.size, self.is_eager = (graph, held, results), size, False


class _Cache:
    """One thread's graphs."""

    has_warned = False

    def __init__(self) -> None:
        self.graphs, self.calls = dict[Hashable, Graph](), 0
        self.latest = deque[int](maxlen=_LATEST_CALLS)  # the hashes of the calls' keys
        self._streams: dict[int, torch.cuda.Stream] = {}

    def graph_for(self, key: Hashable, reads: Sequence[Tensor]) -> Graph | None:
        self.calls += 1
        self.latest.append(hash(key))
        if key not in self.graphs and self.latest.count(self.latest[-1]) >= _REPEATS:
            self._drop_idle_while(lambda: len(self.graphs) >= _MOST_GRAPHS)
            if len(self.graphs) < _MOST_GRAPHS:
                self.graphs[key] = Graph(self, [t.detach() for t in reads])
        if graph := self.graphs.get(key):
            graph.last_call = self.calls
        return None if graph is None or graph.is_eager else graph

    def make_room(self, size: int) -> bool:
        """Whether a new graph may keep so many bytes. Work that large gains little from one."""
        most = _MEMORY_SHARE * torch.cuda.get_device_properties().total_memory

        def is_full() -> bool:
            return size + sum(graph.total_size() for graph in self.graphs.values()) > most

        self._drop_idle_while(is_full)
        return not is_full()

    def stream(self) -> torch.cuda.Stream:
        if (device := torch.cuda.current_device()) not in self._streams:
            self._streams[device] = torch.cuda.Stream()
        return self._streams[device]

    def capturing(self, graph: torch.cuda.CUDAGraph) -> torch.cuda.graph:
        """Other threads, such as a data loader's, may go on using the GPU meanwhile."""
        return torch.cuda.graph(graph, stream=self.stream(), capture_error_mode="thread_local")

    def recover_from(self, error: Exception) -> None:
        # A capture that breaks off leaves the GPU's generator unusable until another has ended.
        with suppress(RuntimeError), self.capturing(torch.cuda.CUDAGraph()):
            torch.zeros(1, device="cuda")
        if not _Cache.has_warned:
            _Cache.has_warned = True
            warnings.warn(
                f"HDFA could not capture a CUDA graph ({error}). That work runs without one, which "
                "is slower and gives the same results. cuda_graph=False stops it from trying.",
                stacklevel=1,
            )

    def _drop_idle_while(self, is_full: Callable[[], bool]) -> None:
        for key, graph in sorted(self.graphs.items(), key=lambda item: item[1].last_call):
            if is_full() and graph.last_call < self.calls - _IDLE_CALLS:
                del self.graphs[key]


@cache
def _cache(thread: int) -> _Cache:
    return _Cache()


def graph_for(key: Hashable, reads: Sequence[Tensor]) -> Graph | None:
    """The graph of the work that `key` names, or None if it is to run as it is."""
    return _cache(threading.get_ident()).graph_for(key, reads)


def unreplayed(function: Flat, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """`function(*inputs)` without any graph inside it, since one cannot record another's replay."""
    token = _recording.set(True)
    try:
        return function(*inputs)
    finally:
        _recording.reset(token)


def can_capture(tensors: Sequence[Tensor]) -> bool:
    """Not if the user is capturing a graph already, or tracing."""
    if not all(map(_on_gpu, tensors)) or _recording.get() or is_traced():
        return False
    return not torch.cuda.is_current_stream_capturing()


def _on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda
