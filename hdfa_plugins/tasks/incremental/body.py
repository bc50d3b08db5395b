"""What can be told of a network's body, which is all of it but the head, without running it."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from hdfa_plugins.tasks.incremental.taps import head_of


def body_parameters(network: nn.Module, heads: Sequence[str]) -> Iterator[Tensor]:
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
    return any(p.requires_grad for p in body_parameters(network, heads))


def frozen_norms(network: nn.Module, heads: Sequence[str]) -> Iterator[nn.Module]:
    """The layers with running statistics that come before any parameter of the body that trains.

    Later ones are left to move: a rate that suits them can wreck the network once they stand still.
    """
    training = {id(p) for p in body_parameters(network, heads) if p.requires_grad}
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
    """Whether two copies of a network have the same body."""
    a, b = ([*body_parameters(own, heads), *_running(own)] for own in (first, second))
    return len(a) == len(b) and all(map(torch.equal, a, b))


def _running(network: nn.Module) -> Iterator[Tensor]:
    norms = (m for m in network.modules() if getattr(m, "track_running_stats", False))
    return (tensor for norm in norms for tensor in norm.buffers())
