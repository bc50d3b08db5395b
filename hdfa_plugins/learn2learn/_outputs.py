"""Giving a backbone its inputs and finding the features in its output, whatever their shapes."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import closing
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import takes_as_keywords
from hdfa_plugins._support.structures import Keys, leaves, with_leaves
from hdfa_plugins.layers.reading import Layer, LayerHooks

# In order of preference. A Hugging Face pooler with weights is often untrained.
_NAMES = (
    *("sentence_embedding", "image_embeds", "text_embeds", "features", "feature", "embeddings"),
    *("embedding", "last_hidden_state", "pooler_output"),
)
_TOKENS_AND_POOLED = [("last_hidden_state",), ("pooler_output",)]


def in_chunks(samples: Any, size: int, device: torch.device) -> Iterator[Any]:
    """A batch on `device`, a few samples at a time where it is plain how to divide it.

    That holds for arrays, lists of texts, and mappings of arrays such as a tokeniser's. Any other
    batch, such as one of graphs, stays whole.
    """
    listed = isinstance(samples, tuple | list)
    if listed and samples and all(isinstance(x, str) for x in samples):
        yield from (list(samples[start : start + size]) for start in range(0, len(samples), size))
        return
    numbers = listed and all(isinstance(x, Number | np.ndarray) for x in leaves(samples).values())
    if numbers or isinstance(samples, np.ndarray):
        samples, listed = torch.as_tensor(samples), False
    found = leaves(samples)
    tensors = {path: x for path, x in found.items() if isinstance(x, Tensor)}
    if listed or len(tensors) < len(found) or len({x.shape[:1] for x in tensors.values()}) > 1:
        # The `to` of a graph acts in place, and the graph is the user's.
        movable = {
            p: x if p in tensors else copy.copy(x) for p, x in found.items() if hasattr(x, "to")
        }
        yield with_leaves(samples, {path: x.to(device) for path, x in movable.items()})
        return
    for parts in zip(*(x.split(size) for x in tensors.values()), strict=True):
        yield with_leaves(samples, {p: x.to(device) for p, x in zip(tensors, parts, strict=True)})


def pooled(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """(N, C), from maps (N, C, H, W) or from the tokens (N, T, C) that the `mask` keeps."""
    if x.ndim != 3:
        return x.flatten(2).mean(2) if x.ndim > 3 else x.flatten(1)
    if mask is not None and mask.shape[1] != x.shape[1]:  # Audio has many inputs to a token.
        mask = mask[:, torch.arange(x.shape[1], device=x.device) * mask.shape[1] // x.shape[1]]
    mask = torch.ones_like(x[..., :1]) if mask is None else mask[..., None].to(x)
    return (x * mask).sum(1) / mask.sum(1).clamp_min(1)


class Reader:
    """Runs the backbone. Which part of a tuple or mapping is the feature is settled once.

    Maps (N, C, H, W) and tokens (N, T, C) are averaged over their positions. Samples that the
    backbone hands back as they are, which is so where there is none, are flattened.

    The feature is an entry with a name such as `features` or `image_embeds`; or else
    `pooler_output`, if the model pools without weights as DINOv2 does; or else the mean of
    `last_hidden_state` over the unmasked tokens; or else the first tensor that is not computed from
    another of them.
    """

    def __init__(self, backbone: nn.Module) -> None:
        self.backbone = backbone
        self.path: Keys | None = None
        self.layers: tuple[Layer, ...] = ()  # that are read beside the output
        self.takes_pooled = True  # where the model pools without such weights, as DINOv2 does
        self.pools_bare = True  # A saved learner may have flattened an output that is one tensor.

    def __call__(self, inputs: Any) -> Tensor:
        with closing(LayerHooks(self.backbone, self.layers)) as hooks:
            return hooks.joined(self.last(inputs))

    def last(self, inputs: Any) -> Tensor:
        """The features in the backbone's own output."""
        output = self._run(inputs)
        if isinstance(x := output, Tensor) and (output is inputs or not self.pools_bare):
            return output.flatten(1)
        if not isinstance(output, Tensor):
            self.path = self.path or self._choose(inputs, output)
            x = leaves(output)[self.path]
        return pooled(x, inputs.get("attention_mask") if isinstance(inputs, Mapping) else None)

    def _run(self, inputs: Any) -> Any:
        spread = isinstance(inputs, Mapping) and takes_as_keywords(self.backbone, inputs)
        return self.backbone(**inputs) if spread else self.backbone(inputs)

    def _choose(self, inputs: Any, output: Any) -> Keys:
        """By name; or else the first tensor that no layer has computed from another of them."""
        found = [p for p, x in leaves(output).items() if isinstance(x, Tensor) and x.ndim > 1]
        if not found:
            raise ValueError(
                f"The backbone gives a {type(output).__name__} with no (samples, dimensions) "
                "tensor in it. Wrap it in a module that returns the features."
            )
        if named := [(name,) for name in _NAMES if (name,) in found]:
            weighted = any("pooler" in name for name, _ in self.backbone.named_parameters())
            if named[:2] == _TOKENS_AND_POOLED and self.takes_pooled and not weighted:
                return named[1]
            return named[0]
        pairs: list[tuple[Any, Any]] = []
        hooks = [
            module.register_forward_hook(lambda _, args, made: pairs.append((args[:1], made)))
            for module in self.backbone.modules()
        ]
        try:
            again = leaves(self._run(inputs))
        finally:
            for hook in hooks:
                hook.remove()
        ids = {id(again[path]) for path in found if again[path].ndim == 2}
        derived = {id(b) for a, b in pairs if a and id(a[0]) in ids and a[0] is not b}
        return min(found, key=lambda path: id(again[path]) in derived or "logits" in path)
