"""Work of fixed shapes, replayed as one CUDA graph instead of hundreds of small launches.

A replay runs no Python. So a function must take whatever changes between calls through its
arguments, or read it from tensors that are updated in place, as optimisers and `load_state_dict`
do. It must not synchronise with the host, and autocast inside it needs `cache_enabled=False`.
`graph_cache` decides which work is captured.
"""

import uuid
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from hdfa_plugins._support.devices import in_full_precision
from hdfa_plugins._support.graph_cache import Graph, can_capture, graph_for, unreplayed
from hdfa_plugins._support.structures import leaves, with_leaves


def replayed(
    name: Hashable, function: Callable[..., Tensor], *arguments: Any, reads: Iterable[Tensor] = ()
) -> Tensor:
    """`function(*arguments)`, replayed once calls with this `name` and these shapes repeat.

    `reads` are the other tensors that it reads, which get no gradient. Its gradient is a second
    graph, which computes the function again. So any number of calls may wait for their backward
    passes.
    """
    graph, flat, tensors = _prepared(name, function, arguments, reads)
    return function(*arguments) if graph is None else _Replayed.apply(graph, flat, *tensors)


def replayed_loss(
    name: Hashable, function: Callable[..., Tensor], *arguments: Any, reads: Iterable[Tensor] = ()
) -> Tensor:
    """As `replayed`, for a vector of which only the first entry is ever differentiated.

    One graph then gives the vector and that entry's gradient, with nothing computed twice.
    """
    graph, flat, tensors = _prepared(name, function, arguments, reads)
    return function(*arguments) if graph is None else _ReplayedLoss.apply(graph, flat, *tensors)


def _prepared(
    name: Hashable, function: Callable[..., Tensor], arguments: Any, reads: Iterable[Tensor]
) -> tuple[Graph | None, Callable[..., Tensor], list[Tensor]]:
    """Any graph for the call, the function of its tensors alone, and those tensors."""
    found = leaves(arguments)
    paths = [path for path, leaf in found.items() if isinstance(leaf, Tensor)]
    if not can_capture(tensors := [found.pop(path) for path in paths]):
        return None, function, tensors
    skeleton, reads = with_leaves(arguments, dict.fromkeys(paths)), tuple(reads)

    def flat(*inputs: Tensor) -> Tensor:
        return function(*with_leaves(skeleton, dict(zip(paths, inputs, strict=True))))

    places = tuple((t.data_ptr(), t.shape, t.dtype) for t in reads)
    wanted = tuple(t.requires_grad and torch.is_grad_enabled() for t in tensors)
    key = name, tuple(paths), tuple(found.items()), places, _shapes(tensors), wanted
    return graph_for(key, reads), flat, tensors


def _pulled_back(
    function: Callable[..., Tensor],
    flags: Sequence[bool],
    gradient: Tensor | None,
    given: Sequence[Tensor],
    differentiable: bool = False,
) -> list[Tensor]:
    """The function's value, and then the gradients of the inputs that `flags` mark.

    Without a `gradient` of the value, they are those of its first entry.
    """
    with torch.enable_grad():
        # Fresh views keep an input that was computed from another from counting twice.
        fresh = (t.view_as(t) if differentiable else t.detach() for t in given)
        inputs = [t.requires_grad_() if f else t for t, f in zip(fresh, flags, strict=True)]
        result = function(*inputs)
        root, wanted = result[0] if gradient is None else result, list(compress(inputs, flags))
    options = {"create_graph": differentiable, "materialize_grads": True}
    found = torch.autograd.grad(root, wanted, gradient, **options) if wanted else ()  # type: ignore[arg-type]
    return [result.detach(), *found]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.graph, ctx.function = graph, function
        ctx.save_for_backward(*inputs)
        return graph.run(lambda *own: [function(*own)], inputs)[0]

    @staticmethod
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        flags, again = ctx.needs_input_grad[2:], torch.is_grad_enabled()

        def gradients(gradient: Tensor, *given: Tensor) -> list[Tensor]:
            return _pulled_back(ctx.function, flags, gradient, given, again)[1:]

        # A graph gives no second derivative.
        run = unreplayed if again else ctx.graph.backward().run
        return _placed(flags, run(gradients, (gradient, *ctx.saved_tensors)))


class _ReplayedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        flags, ctx.function, ctx.inputs = ctx.needs_input_grad[2:], function, inputs
        result, *ctx.gradients = graph.run(
            lambda *own: _pulled_back(function, flags, None, own), inputs
        )
        return result

    @staticmethod
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        flags, found = ctx.needs_input_grad[2:], ctx.gradients
        if torch.is_grad_enabled():  # A graph gives no second derivative.
            found = _pulled_back(ctx.function, flags, None, ctx.inputs, differentiable=True)[1:]
        return _placed(flags, [own * gradient[0] for own in found])


def _placed(flags: Sequence[bool], gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    found = iter(gradients)
    return None, None, *(next(found) if flag else None for flag in flags)


class GraphedGradients:
    """`step(*inputs)` gives `loss(*inputs)`, detached, and its gradient for each of `parameters`.

    On a GPU, calls whose shapes repeat are replayed, unless `capture` is off.
    """

    def __init__(
        self, loss: Callable[..., Tensor], parameters: Sequence[Tensor], capture: bool = True
    ) -> None:
        self.loss, self.parameters, self.capture = loss, list(parameters), capture
        self._name = uuid.uuid4()

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        captures = self.capture and can_capture([*self.parameters, *inputs])
        if captures and (graph := graph_for((self._name, _shapes(inputs)), self.parameters)):
            with torch.cuda.device_of(self.parameters[0]):
                loss, *gradients = graph.run(self._evaluate, inputs)
        else:
            loss, *gradients = self._evaluate(*inputs)
        return loss, tuple(gradients)

    def _evaluate(self, *inputs: Tensor) -> Sequence[Tensor]:
        with torch.enable_grad():
            loss = self.loss(*inputs)
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return loss.detach(), *gradients


def _shapes(tensors: Sequence[Tensor]) -> Hashable:
    return tuple((t.shape, t.dtype, t.device) for t in tensors)
