"""Rebuilding a network's earlier architecture from its later one, which has grown."""

import copy
import json
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from hdfa_plugins._support.structures import under

Attributes = dict[str, dict[str, Any]]  # by the name of their submodule
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def shrunk(network: nn.Module, state: Mapping[str, Tensor], heads: Collection[str]) -> nn.Module:
    """A copy of `network` with the parts and the shapes that `state` has. The `heads` stay."""
    earlier = copy.deepcopy(network)
    _shrink(earlier, state, [m for name, m in earlier.named_modules() if name in heads])
    return earlier


def _shrink(module: nn.Module, state: Mapping[str, Tensor], spared: list[nn.Module]) -> None:
    if module in spared:
        return
    # From the end, since a list renumbers what follows a part that it loses.
    for name, child in reversed(list(module.named_children())):
        stored = under(f"{name}.", state)
        # An empty container stays, unless it has filled neighbours: those come one for each step.
        stays = isinstance(child, _CONTAINERS) and not (isinstance(module, _CONTAINERS) and state)
        if stored or stays or child in spared or not child.state_dict():
            _shrink(child, stored, spared)
        else:
            _remove(module, name)
    for name in reversed([key for key in module.state_dict() if "." not in key]):
        own = getattr(module, name, None)
        if isinstance(own, Tensor) and name not in state:
            _remove(module, name)
        elif isinstance(own, Tensor) and own.shape != state[name].shape:
            own.data = own.new_empty(state[name].shape)


def _remove(module: nn.Module, name: str) -> None:
    if isinstance(module, nn.ModuleDict | nn.ParameterDict):
        del module[name]
    elif isinstance(module, nn.ModuleList | nn.Sequential):
        del module[list(module._modules).index(name)]
    elif isinstance(module, nn.ParameterList):  # It has no method that shortens it.
        delattr(module, name)
        module._size -= 1
    else:
        setattr(module, name, None)


def changed_attributes(earlier: nn.Module, later: nn.Module) -> Attributes:
    """The plain attributes that differ in `earlier`, such as a count of tasks, with its values."""
    others, of_torch, found = dict(later.named_modules()), vars(nn.Module()), {}
    for name, module in earlier.named_modules():
        theirs = vars(others.get(name, module))
        plain = {k: v for k, v in vars(module).items() if k not in of_torch and _is_plain(v)}
        if changed := {k: v for k, v in plain.items() if not _same(v, theirs.get(k, v))}:
            found[name] = changed
    return found


def restore_attributes(network: nn.Module, attributes: Attributes) -> None:
    for name, values in attributes.items():
        own = vars(network.get_submodule(name))
        own.update({key: value for key, value in values.items() if key in own})


def _same(plain: Any, other: Any) -> bool:
    return _is_plain(other) and plain == other


def _is_plain(value: Any) -> bool:
    """Whether JSON gives it back as it is."""
    try:
        return json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False
