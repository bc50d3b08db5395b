"""The one dispatch point, and the autograd function that every hand-written operation runs in.

An operation has a `reference` in plain PyTorch, which defines it and gives its higher
derivatives, and a Triton version in this package, which is imported when first asked for.

The tests run the kernels under Triton's interpreter, and compile them for sm_80. Their tile sizes
are untuned. The library does not call `torch.compile`, whose backward pass cannot be differentiated
again, as the inner loop needs.
"""

import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from itertools import compress
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from hdfa_plugins._support.devices import in_full_precision
from hdfa_plugins._support.torch_internals import is_traced, wanted


class HandWritten(NamedTuple):
    """`forward(*inputs)` gives outputs and what to save; `backward(gradient, *inputs, *saved)`
    gives each input's gradient, which may have a broadcast shape. Only the first output has one.

    An operation without a `backward` is chosen only where no gradient is wanted, and any only for
    the inputs that it `takes`.
    """

    forward: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]]
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    takes: Callable[..., bool] = lambda *inputs: True


Backend = Literal["auto", "torch", "triton"]

# The kernels hold a row in registers.
_MAX_ROW = 2**14

_choices: list[tuple[Backend, dict[str, str]]] = [("auto", {})]


@contextmanager
def use_backend(backend: Backend = "auto") -> Iterator[dict[str, str]]:
    """Run the block on one back end, in every thread. Yields {operation: back end that ran it}.

        with use_backend("triton") as ran:
            pairwise_distance(x, w)
        print(ran)  # {'pairwise_distance': 'triton'}

    "auto" takes the kernels on a GPU that can run them. They compute in float32. Float64 input,
    empty input, rows longer than 16,384 and code under `torch.compile` or `torch.func` take PyTorch
    whatever is asked.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"The back end must be auto, torch or triton, but it is {backend!r}.")
    _choices.append((backend, {}))
    try:
        yield _choices[-1][1]
    finally:
        _choices.pop()


def dispatch(
    name: str,
    reference: Callable[..., Any],
    *inputs: Tensor,
    in_place: HandWritten | None = None,
) -> Any:
    """`reference(*inputs)`, by the kernel of that name, or else by `in_place` if there is one."""
    if is_traced():
        return reference(*inputs)
    backend, ran = _choices[-1]
    asked = backend == "triton" or (backend == "auto" and _has_kernels(inputs[0].device))
    ran[name], operation = "torch", in_place
    if asked and all(map(_suits_kernels, inputs)):
        kernel = _kernel(name, inputs[0].device)
        differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
        if (kernel.backward or not differentiated) and kernel.takes(*inputs):
            ran[name], operation = "triton", kernel
    return reference(*inputs) if operation is None else _Fused.apply(operation, reference, *inputs)


@cache
def _has_kernels(device: torch.device) -> bool:
    """Whether "auto" takes them: on a GPU from Ampere on, where Triton can run a trial kernel."""
    if device.type != "cuda" or not find_spec("triton"):
        return False
    if torch.cuda.get_device_capability(device)[0] < 8:
        return False
    try:
        _kernel("expmap0", device).forward(*torch.ones(2, 1, 1, device=device, dtype=torch.float32))
    except Exception as error:  # Triton needs a C compiler, and a driver that it knows.
        warnings.warn(
            f"HDFA's Triton kernels cannot run here ({error}). PyTorch takes their place, which is "
            "slower and gives the same results.",
            stacklevel=1,
        )
        return False
    return True


def _suits_kernels(t: Tensor) -> bool:
    short = t.ndim == 0 or t.shape[-1] <= _MAX_ROW
    return t.dtype in (torch.float32, torch.long) and t.numel() > 0 and short


def _kernel(name: str, device: torch.device) -> HandWritten:
    try:
        table = importlib.import_module("hdfa_plugins.geometry.kernels._table")
    except ModuleNotFoundError as error:
        raise ValueError(
            f"The triton back end needs Triton ({error}). Run `pip install triton`, "
            "or choose the torch back end."
        ) from error
    if device.type != "cuda" and not table.INTERPRETED:
        raise ValueError(
            f"The triton back end needs CUDA tensors, but these are on {device}. Move them to a "
            "GPU, choose the torch back end, or start Python with TRITON_INTERPRET=1."
        )
    return table.OPERATIONS[name]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: HandWritten, reference: Any, *inputs: Tensor) -> Any:
        outputs, saved = operation.forward(*inputs)
        ctx.operation, ctx.reference, ctx.count = operation, reference, len(inputs)
        ctx.save_for_backward(*inputs, *saved)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @staticmethod
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * (2 + ctx.count)
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, None, *ctx.operation.backward(gradient, *saved)
        # Under create_graph the gradient needs a graph of its own, which the reference gives.
        # Fresh views keep an input that was computed from another from counting twice.
        inputs = [t.view_as(t) for t in saved[: ctx.count]]
        result = ctx.reference(*inputs)
        result = result if isinstance(result, Tensor) else result[0]
        flags = wanted(ctx)
        needed = list(compress(inputs, flags))
        found = iter(torch.autograd.grad(result, needed, gradient, create_graph=True))
        return None, None, *(next(found) if flag else None for flag in flags)
