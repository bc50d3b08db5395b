"""The only uses of torch's private names, each of which has no public counterpart.

tests/support/test_torch_internals.py fails, naming the one at fault, when torch changes them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.weak import WeakIdKeyDictionary

_copies = WeakIdKeyDictionary()
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def is_traced() -> bool:
    """Under `torch.compile` and `torch.func`, which want plain operations."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def wanted(ctx: Any) -> list[bool]:
    """In a function's backward: which of its tensor inputs this very pass needs a gradient for.

    `needs_input_grad` also names those that `autograd.grad` will throw away, which in the inner
    loop is all but the weights. The engine does not answer for leaves.
    """
    return [
        node is not None and (hasattr(node, "variable") or torch._C._will_engine_execute_node(node))
        for node, _ in ctx.next_functions
    ]


def on_host(values: Tensor) -> Any:
    """Flags or ids as an array, which a device is asked for only once until they change."""
    if is_traced() or values.is_inference():
        return values
    version, copy = _copies.get(values, (None, None))
    if version != values._version:
        _, copy = _copies[values] = values._version, values.cpu().numpy()
    return copy


def zero_unless(keep: Tensor, tensors: Iterable[Tensor]) -> None:
    """Set the tensors to zero unless `keep` is true, in one launch for each device and precision.

    Their bits are multiplied as integers, since a NaN times zero would stay a NaN.
    """
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        kind = _INTEGERS[tensor.element_size()]
        groups.setdefault((tensor.device, kind), []).append(tensor.view(kind))
    for (device, kind), bits in groups.items():
        torch._foreach_mul_(bits, keep.to(device, kind))


def stored_values(tensor: Tensor) -> Tensor:
    """A dense tensor itself, or a sparse one's values. `values` would need them coalesced."""
    return tensor._values() if tensor.is_sparse else tensor


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else `module`."""
    return getattr(module, "_orig_mod", module)


def teach_default_collate(kind: type, collate: Callable[..., Any]) -> None:
    default_collate_fn_map[kind] = collate


def step_unless(optimizer: torch.optim.Optimizer, skip: Tensor) -> None:
    """Step a fused optimiser unless `skip` is true, without waiting for the device to tell.

    This is how `GradScaler` skips a step. Fused SGD would leave its first momentum undefined if
    it skipped that step, so the momentum starts at zero.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("momentum") else ():
            if not optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
    optimizer.step()
