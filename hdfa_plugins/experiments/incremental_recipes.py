"""The bundled class-incremental runs: how their network is made and trained."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins.experiments.backbones import Adapted, make_backbone
from hdfa_plugins.experiments.incremental import Comparison
from hdfa_plugins.experiments.incremental_methods import METHODS
from hdfa_plugins.experiments.incremental_protocol import Protocol
from hdfa_plugins.experiments.incremental_setup import Training
from hdfa_plugins.experiments.pixels import Mirrored, Shifted, Still
from hdfa_plugins.experiments.results import Result, check_methods, versions
from hdfa_plugins.experiments.streams import Stream
from hdfa_plugins.experiments.training import (
    Schedule,
    code_digest,
    fingerprint,
    train,
)


@dataclass(frozen=True)
class Recipe:
    """`base` trains one network for every method to start from; `step` is for experiences."""

    backbone: str
    base: Schedule | None
    step: Schedule
    pretrained: bool = False  # `backbone` is then a timm model, whose last blocks train.
    size: int = 32
    mirror: bool = True
    stretches: bool = True  # as in `Training`


FEATURES = Recipe("none", None, Schedule(5, 0.03, cosine=False))
RECIPES = {
    "small": Recipe("multiscale", Schedule(40, 0.1), Schedule(4, 0.02, batch_size=64)),
    "paper": Recipe("resnet18", Schedule(100, 1e-3, cosine=False), Schedule(5, 3e-4, cosine=False)),
    "pretrained": Recipe(
        "resnet18.a1_in1k",
        None,
        Schedule(5, 0.02, batch_size=32),
        pretrained=True,
        size=64,
        mirror=False,
    ),
}


def run_incremental(
    stream: Stream,
    recipe: Recipe,
    methods: Sequence[str],
    *,
    seed: int = 0,
    seeds: int = 1,
    shots: int | None = None,
    device: str | torch.device = "cpu",
    changes: dict[str, Any] | None = None,
    cache: Path | None = None,
    experiences: int | None = None,
) -> list[Result]:
    """`changes` override HDFA's settings. Seconds include the shared base network's training.

    With a `cache`, a run from pixels goes on from its last finished epoch or experience.
    `experiences` stops it after so many, which is enough for choosing settings.
    """
    check_methods(methods, METHODS)
    target, images = torch.device(device), stream.inputs.dtype == torch.uint8
    transforms = ((Mirrored if recipe.mirror else Shifted).mark, Still.mark) if images else ()
    shorter, checkpoints = stream.first(experiences), None
    if cache and recipe.base:
        what = (recipe, target, versions(), *vars(shorter).values(), code_digest())
        checkpoints = cache / f"running-{fingerprint(*what)}"
    shorter = replace(shorter, inputs=shorter.inputs.to(target)) if images else shorter
    return Comparison(
        partial(base_network, stream, recipe, device=target, cache=cache),
        Protocol.of(shorter.benchmark(*transforms)),
        Training(recipe.step, stretches=recipe.stretches, bundled_images=images),
        target,
        changes or {},
        shots,
        head="head",
        base_trained=recipe.base is not None,
        checkpoints=checkpoints,
        inputs=shorter.inputs,
    ).results({name: METHODS[name] for name in methods}, range(seed, seed + seeds))


def base_network(
    stream: Stream, recipe: Recipe, seed: int, device: torch.device, cache: Path | None
) -> tuple[nn.Sequential, float]:
    """`backbone` then `head`, as every method starts with it, and the seconds it took to train."""
    with seeded(seed):
        backbone, width = _backbone(stream, recipe)
        parts = OrderedDict(backbone=backbone, head=nn.Linear(width, sum(stream.sizes)))
    network = nn.Sequential(parts).to(device)
    if recipe.base is None:
        return network, 0.0
    # It never sees the held-out tenth, so that one network serves validation and test alike.
    rows = stream.base & ~stream.held_out
    pixels, labels = stream.inputs[rows], stream.labels[rows]
    name = fingerprint(pixels, labels, sum(stream.sizes), recipe.backbone, recipe.base, seed)

    def loss(images: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(network(images)[:, : stream.sizes[0]], targets)

    checkpoint = cache and cache / f"base-{name}.safetensors"
    return network, train(network, loss, pixels, labels, recipe.base, seed, checkpoint)


def _backbone(stream: Stream, recipe: Recipe) -> tuple[nn.Module, int]:
    if recipe.backbone == "none":
        return _Scale(stream.inputs[stream.base]), stream.inputs.shape[1]
    size = stream.inputs.shape[-1]
    if recipe.pretrained:
        return (adapted := Adapted(recipe.backbone, size)), adapted.out_features
    return (backbone := make_backbone(recipe.backbone, size=size)), backbone.out_features


class _Scale(nn.Module):
    """Gives features a norm of about 10, so that one learning rate serves any backbone's."""

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self.gain = 10 / (float(features.double().norm(dim=1).mean()) or 1)

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gain
