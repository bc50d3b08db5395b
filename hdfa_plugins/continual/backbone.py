"""A network as a backbone and a head: reading its features, and telling what can train.

A head is named as a submodule, or as a weight that the network multiplies the features by itself.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hdfa_plugins._support.structures import leaves
from hdfa_plugins.layers.reading import Layer, LayerHooks

_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "einsum", "cdist"}


class Features(NamedTuple):
    last: Tensor  # what entered the head
    joined: Tensor  # that, and then the earlier layers


class FeatureHook:
    """Records the input of the named heads, and any `layers`, until `close` removes the hooks."""

    def __init__(
        self, network: nn.Module, heads: Sequence[str], layers: Sequence[Layer] = ()
    ) -> None:
        self._found: list[tuple[Features, bool]] = []
        self._hooks = ExitStack()
        self._layers = self._hooks.enter_context(closing(LayerHooks(network, layers)))
        for head in heads:
            if isinstance(part := head_of(network, head), Tensor):
                self._hooks.enter_context(_Products(part, self._record))
            else:
                handle = part.register_forward_pre_hook(self._entering, with_kwargs=True)
                self._hooks.enter_context(handle)

    # Kept out of compiled graphs, which would otherwise go on writing to the first hook.
    @torch.compiler.disable
    def _entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (*args, *kwargs.values())[0]
        # A convolution is a head that is pooled afterwards, if at all.
        self._record(given.mean((-2, -1)) if isinstance(module, nn.Conv2d) else given)

    def _record(self, features: Tensor) -> None:
        found = Features(features, self._layers.joined(features))
        self._found.append((found, torch.is_grad_enabled()))

    def close(self) -> Features | None:
        """The first input that arrived in the present gradient mode: others are side passes."""
        self._hooks.close()
        found, self._found = self._found, []
        return next((x for x, grad in found if grad == torch.is_grad_enabled()), None)


class _Products(TorchFunctionMode):
    """Reports what is multiplied by `weight`, or by a tensor that is made of it and parameters."""

    def __init__(self, weight: Tensor, report: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._made, self._report = [weight], report

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [x for x in leaves((args, kwargs or {})).values() if isinstance(x, Tensor)]
        others = [x for x in given if not any(x is made for made in self._made)]
        if len(others) < len(given) and isinstance(result, Tensor):
            matrices = [x for x in others if x.ndim == 2 and not isinstance(x, nn.Parameter)]
            if not matrices:
                self._made.append(result)
            elif getattr(func, "__name__", None) in _PRODUCTS:
                self._report(matrices[-1])
        return result


class _Reached(Exception):
    """Ends a forward pass at the head, which has nothing to add and may not be able to run."""


class _StoppingHook(FeatureHook):
    def _record(self, features: Tensor) -> None:
        super()._record(features)
        raise _Reached


def head_of(network: nn.Module, name: str) -> nn.Module | Tensor:
    owner, _, last = name.rpartition(".")
    return getattr(network.get_submodule(owner), last) if name else network


def features_of(
    network: nn.Module, heads: Sequence[str], run: Callable[[], Any], layers: Sequence[Layer] = ()
) -> Features:
    """`run` the network as far as its head."""
    # An export cannot follow a pass that is broken off.
    hook = (FeatureHook if torch.compiler.is_exporting() else _StoppingHook)(network, heads, layers)
    try:
        with suppress(_Reached):
            run()
    finally:
        features = hook.close()
    if features is None:
        raise ValueError(
            f"The model ran without calling its head {heads[0]!r}. Name another with head=."
        )
    return features


def backbone_parameters(network: nn.Module, heads: Sequence[str]) -> Iterator[Tensor]:
    parts = [head_of(network, head) for head in heads]
    # A bare weight's bias, and any like it, belong to the head too.
    owners = [
        network.get_submodule(head.rpartition(".")[0]) if isinstance(part, Tensor) else part
        for head, part in zip(heads, parts, strict=True)
    ]
    inside = {
        id(p)
        for owner, part in zip(owners, parts, strict=True)
        for p in owner.parameters(recurse=owner is part)
    }
    return (p for p in network.parameters() if id(p) not in inside)


def features_can_move(network: nn.Module, heads: Sequence[str]) -> bool:
    """Whether training may change the features, while the `frozen_norms` are held."""
    return any(p.requires_grad for p in backbone_parameters(network, heads))


def frozen_norms(network: nn.Module, heads: Sequence[str]) -> Iterator[nn.Module]:
    """The layers with running statistics that come before any backbone parameter that trains.

    Later ones are left to move: a rate that suits them can wreck the network once they stand still.
    """
    training = {id(p) for p in backbone_parameters(network, heads) if p.requires_grad}
    for module in network.modules():
        if training & set(map(id, module.parameters(recurse=False))):
            return
        if getattr(module, "track_running_stats", False):
            yield module


def has_learned(layer: nn.Module) -> bool:
    """Some published weights have running statistics, but no count of their batches."""
    variance = getattr(layer, "running_var", None)
    return variance is not None and bool((variance != 1).any())


def frozen_copy(network: nn.Module) -> nn.Module:
    return copy.deepcopy(network).eval().requires_grad_(False)


def same_features(first: nn.Module, second: nn.Module, heads: Sequence[str]) -> bool:
    """Whether two copies of a network have the same backbone."""
    a, b = ([*backbone_parameters(own, heads), *_running(own)] for own in (first, second))
    return len(a) == len(b) and all(map(torch.equal, a, b))


def _running(network: nn.Module) -> Iterator[Tensor]:
    norms = (m for m in network.modules() if getattr(m, "track_running_stats", False))
    return (tensor for norm in norms for tensor in norm.buffers())
