"""Reading a network's earlier layers by forward hooks, and pooling them."""

import inspect
import json
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import starmap
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.structures import Keys, leaves

Pooling = Literal["mean", "mean_after_first", "first", "last"]
# A layer can give a second pooled vector, which is appended to its first: the mean over a map's
# centre, or over the patches beside a vision transformer's class token. In earlier blocks that
# token has gathered little, and the patches gained 0.6 to 2 points on validation data.
SecondMean = Literal["centre", "patches"]


class Mask(NamedTuple):
    """Where a forward pass shows which tokens are padding: in an argument of some submodule."""

    module: str
    keys: Keys  # the argument's name, and then any keys inside it
    padding: int  # the value that marks padding there


class Layer(NamedTuple):
    """A submodule, and how its output becomes `width` numbers a sample."""

    name: str
    channels_first: bool
    width: int
    group: int = 1  # So many adjacent channels are averaged, which keeps wide layers affordable.
    rectified: bool = False  # whether a ReLU comes before the pooling
    pooling: Pooling = "mean"  # over the positions
    mask: Mask | None = None
    second: SecondMean | None = None  # With a second vector, each has half of `width`.


class LayerHooks:
    """Notes the layers' outputs until `close`.

    They are pooled only in `joined`, since work inside a hook would upset gradient checkpointing.
    """

    def __init__(self, network: nn.Module, layers: Sequence[Layer]) -> None:
        self._layers, self._hooks = layers, ExitStack()
        self._outputs: dict[str, Any] = {}
        self._masks: dict[Mask | None, Tensor | None] = {}
        masks = {layer.mask for layer in layers if layer.mask}
        names = [*(layer.name for layer in layers), *(mask.module for mask in masks)]
        modules = {name: _submodule(network, name) for name in names}
        for layer in layers:
            note = partial(self._note_output, layer.name)
            self._hooks.enter_context(modules[layer.name].register_forward_hook(note))
        for mask in masks:
            register = modules[mask.module].register_forward_pre_hook
            self._hooks.enter_context(register(partial(self._note_mask, mask), with_kwargs=True))

    # Kept out of compiled graphs, which would otherwise go on writing to the first hooks.
    @torch.compiler.disable
    def _note_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._outputs[name] = output

    @torch.compiler.disable
    def _note_mask(self, mask: Mask, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = arguments(module, args, kwargs).get(mask.keys)
        self._masks[mask] = None if given is None else given != mask.padding

    def joined(self, last: Tensor) -> Tensor:
        """The (N, d) `last` features, and then each layer, scaled to their length.

        A layer that the pass has skipped, as LayerDrop does in training, gives zeros.
        """
        if not self._layers:
            return last
        last = last.to(torch.promote_types(last.dtype, torch.float32))
        length, parts = last.norm(dim=-1, keepdim=True), [last]
        for layer in self._layers:
            if (output := self._outputs.get(layer.name)) is None:
                parts.append(last.new_zeros(len(last), layer.width))
            else:
                x = pooled(layer, first_tensor(output), self._masks.get(layer.mask), last.dtype)
                parts.append(nn.functional.normalize(x, dim=-1) * length)
        return torch.cat(parts, -1)

    def close(self) -> None:
        self._hooks.close()
        self._outputs, self._masks = {}, {}


def widths_of(layers: Sequence[Layer]) -> tuple[int, ...]:
    return tuple(layer.width for layer in layers)


def narrowed(layers: Sequence[Layer], kept: Sequence[Layer], features: Tensor) -> Tensor:
    """(..., d) features that were read with all the `layers`, as if with the `kept` ones alone."""
    widths = widths_of(layers)
    last, *parts = features.split([features.shape[-1] - sum(widths), *widths], -1)
    return torch.cat([last, *(parts[layers.index(layer)] for layer in kept)], -1)


def pooled(layer: Layer, output: Tensor, is_token: Tensor | None, dtype: torch.dtype) -> Tensor:
    """(N, width), from the layer's output and an (N, positions) mask that is False at padding."""
    output = output.relu() if layer.rectified else output
    channels = layer.width * layer.group // (2 if layer.second else 1)

    def mean(part: Tensor, pooling: Pooling) -> Tensor:
        # A layer that has grown is read in the channels that it began with.
        x = by_position(part, layer.channels_first)[..., :channels]
        if pooling == "mean" and is_token is None:
            return x.mean(1, dtype=dtype)
        chosen = chosen_positions(pooling, x, is_token)[..., None]
        return x.where(chosen, 0).sum(1, dtype=dtype) / chosen.sum(1).clamp_min(1)

    means = [mean(output, layer.pooling)]
    if layer.second == "patches":
        means.append(mean(output, "mean_after_first"))
    elif layer.second == "centre":
        means.append(mean(_centre(output, layer.channels_first), "mean"))
    return torch.cat(means, 1).unflatten(1, (layer.width, layer.group)).mean(-1)


def _centre(maps: Tensor, channels_first: bool) -> Tensor:
    """The middle half of the height and of the width, where the object usually lies.

    An early layer's mean over the whole map mixes the object with its background (Babenko and
    Lempitsky, "Aggregating Deep Convolutional Features for Image Retrieval", ICCV 2015).

    On validation classes of CIFAR-100, reading the centre too gained from 0.5 to 3 points. On
    Omniglot's it gained up to 3, but lost 0.7 with a ResNet50, whose channels are narrowed to make
    room. It lost about 1 point when CIFAR's images were shifted at random by up to their size.
    """
    for dim in (2, 3) if channels_first else (1, 2):
        margin = maps.shape[dim] // 4
        maps = maps.narrow(dim, margin, maps.shape[dim] - 2 * margin)
    return maps


def by_position(output: Tensor, channels_first: bool) -> Tensor:
    """Maps, tokens or vectors as (N, positions, channels)."""
    if output.ndim == 2:
        return output[:, None]
    return output.flatten(2).mT if channels_first else output.flatten(1, -2)


def chosen_positions(pooling: Pooling, x: Tensor, is_token: Tensor | None) -> Tensor:
    """Which positions of (N, positions, channels) are averaged, as (N, positions) booleans."""
    if is_token is None:
        is_token = torch.ones_like(x[..., 0], dtype=torch.bool)
    is_token = is_token[:, : x.shape[1]]
    place = is_token.long().cumsum(1)
    if pooling == "mean":
        return is_token
    if pooling == "last":
        return is_token & (place == place[:, -1:])
    return is_token & (place == 1 if pooling == "first" else place > 1)


def first_tensor(output: Any) -> Any:
    """Of a submodule's output, or None. `nn.TransformerEncoder` nests its padded batches."""
    found = next((x for x in leaves(output).values() if isinstance(x, Tensor)), None)
    return found.to_padded_tensor(0.0) if found is not None and found.is_nested else found


def arguments(module: nn.Module, args: Any, kwargs: Any) -> dict[Keys, Any]:
    """The leaves of a call's arguments, under the same keys whether given by name or by place."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return leaves({**dict(enumerate(args)), **dict(zip(names, args, strict=False)), **kwargs})


def as_tensor(layers: Sequence[Layer]) -> Tensor:
    """The layers as the bytes of a JSON list, which a state dict can hold."""
    return torch.tensor(list(json.dumps(layers).encode()), dtype=torch.uint8)


def from_tensor(stored: Tensor) -> tuple[Layer, ...]:
    return from_json(json.loads(bytes(stored.tolist())))


def from_json(rows: Sequence[Sequence[Any]]) -> tuple[Layer, ...]:
    """JSON gives the layers and their masks back as lists."""
    return tuple(
        layer._replace(mask=(mask := layer.mask) and Mask(mask[0], tuple(mask[1]), mask[2]))
        for layer in starmap(Layer, rows)
    )


def _submodule(network: nn.Module, name: str) -> nn.Module:
    try:
        return network.get_submodule(name)
    except AttributeError as error:
        raise ValueError(
            f"HDFA reads the submodule {name!r}, which this network lacks. Keep the network's "
            "names, or train with layers=[] so that only its last features are read."
        ) from error
