"""A loss and its gradients, replayed as one CUDA graph instead of thousands of small launches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# The first calls choose algorithms and allocate workspaces, which a graph must not record.
_EAGER_CALLS = 3

Result = tuple[Tensor, tuple[Tensor, ...]]


class GraphedGradients:
    """`step(*inputs)` gives `loss(*inputs)`, detached, and its gradient for each of `parameters`.

    On a GPU, the fourth call with the same shapes is captured and later ones replay it; each
    call is one evaluation, and its results are the caller's to keep. Elsewhere, or with
    `capture=False`, every call runs eagerly.

    A replay runs no Python. So `loss` must take whatever changes between calls through `inputs`,
    or read it from tensors that are updated in place, as optimisers and `load_state_dict` do. It
    must not synchronise with the host, and autocast inside it needs `cache_enabled=False`.
    """

    def __init__(
        self, loss: Callable[..., Tensor], parameters: Sequence[Tensor], capture: bool = True
    ) -> None:
        self.loss, self.parameters, self.capture = loss, list(parameters), capture
        self._graphs: dict[object, _Graph] = {}

    def __call__(self, *inputs: Tensor) -> Result:
        if not (self.capture and all(t.is_cuda for t in (*self.parameters, *inputs))):
            return self._evaluate(*inputs)
        key = tuple((t.shape, t.dtype, t.device) for t in inputs)
        with torch.cuda.device(self.parameters[0].device):
            if key not in self._graphs:
                self._graphs[key] = _Graph()
            return self._graphs[key].run(self._evaluate, inputs)

    def _evaluate(self, *inputs: Tensor) -> Result:
        with torch.enable_grad():
            loss = self.loss(*inputs)
            return loss.detach(), torch.autograd.grad(loss, self.parameters, materialize_grads=True)


class _Graph:
    """The graph for one set of input shapes, with the tensors that it reads and writes."""

    def __init__(self) -> None:
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.calls = 0
        self.inputs: list[Tensor] = []
        self.result: Result | None = None

    def run(self, evaluate: Callable[..., Result], inputs: Sequence[Tensor]) -> Result:
        self.calls += 1
        if self.calls <= _EAGER_CALLS:
            # On the stream that will capture: workspaces belong to a stream.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                result = evaluate(*inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return _copy(result)
        if self.result is None:
            self.inputs = [t.detach().clone() for t in inputs]
            with torch.cuda.graph(self.graph, stream=self.stream):
                result = evaluate(*self.inputs)
            self.result = result
        for held, given in zip(self.inputs, inputs, strict=True):
            held.copy_(given.detach())
        self.graph.replay()
        return _copy(self.result)


def _copy(result: Result) -> Result:
    return result[0].clone(), tuple(gradient.clone() for gradient in result[1])
