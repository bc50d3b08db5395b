"""The bundled class-incremental runs: how their network is made and trained."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche._virtual import VirtualClasses
from hdfa_plugins.experiments.backbones import Adapted, Backbone, make_backbone
from hdfa_plugins.experiments.fingerprints import code_digest, fingerprint
from hdfa_plugins.experiments.incremental.base_training import train_base
from hdfa_plugins.experiments.incremental.comparison import Comparison
from hdfa_plugins.experiments.incremental.methods import METHODS
from hdfa_plugins.experiments.incremental.protocol import Protocol
from hdfa_plugins.experiments.incremental.setup import Training
from hdfa_plugins.experiments.incremental.streams import Stream
from hdfa_plugins.experiments.pixels import Mirrored, Shifted, Still
from hdfa_plugins.experiments.results import Result, check_methods, versions
from hdfa_plugins.experiments.training import (
    Schedule,
    has_bfloat16,
    run_network,
)
from hdfa_plugins.experiments.weights import trained_backbone
from hdfa_plugins.layers.search import Wanted

_COLD_START = 0.25  # With at most this share of base classes, most is learned in the steps.
_HEAD_DECAY = 5e-4  # of a head that is fitted to given weights: the recipes' usual weight decay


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
    layers: Wanted = "auto"  # as for `HDFAPlugin`
    # With these, the base network is trained through the plugin, and on distorted images.
    virtual_classes: VirtualClasses = None
    virtual_steps: bool = False  # whether the plugin also has them in the later experiences
    cold_start: tuple[Schedule, Schedule] | None = None  # `base` and `step`, after few base classes

    def for_classes(self, classes: int, base: int) -> "Recipe":
        """The recipe for so many `classes`, of which `base` come first."""
        if self.cold_start is None or base > _COLD_START * classes:
            return self
        return replace(self, base=self.cold_start[0], step=self.cold_start[1], virtual_steps=True)


FEATURES = Recipe("none", None, Schedule(5, 0.03, cosine=False))
RECIPES = {
    # Its backbone pools several layers by itself.
    "small": Recipe(
        "multiscale",
        Schedule(25, 0.1, 80),
        Schedule(4, 0.02, batch_size=64),
        layers=(),
        virtual_classes="rotations",
        cold_start=(Schedule(25, 0.1, 80), Schedule(12, 0.05, batch_size=64)),
    ),
    # The paper prints SGD for the base network and 3e-4 afterwards, which end far below its
    # figures. The base schedule is that of its baseline, IL2A (Zhu et al., 2021).
    # benchmarks/results/recipes.md compares rates for the steps.
    "paper": Recipe(
        "resnet18",
        Schedule(100, 1e-3, 256, 2e-4, cosine=False, tenfold_fall_every=45, adam=True),
        Schedule(5, 5e-3, cosine=False),
    ),
    # With their rotations, the base batches have 256 images.
    "strong": Recipe(
        "resnet18",
        Schedule(56, 0.2, 160, warm_up=0.05),
        Schedule(8, 0.02),
        virtual_classes="rotations",
        cold_start=(Schedule(75, 0.2, 160, warm_up=0.05), Schedule(12, 0.05)),
    ),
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
    weights: Path | None = None,
) -> list[Result]:
    """`changes` override HDFA's settings.

    With a `cache`, a run from pixels goes on from its last finished epoch or experience.
    `experiences` stops it after so many, which is enough for choosing settings. A file of
    `weights` takes the place of training the base network.
    """
    check_methods(methods, METHODS)
    target, images = torch.device(device), stream.inputs.dtype == torch.uint8
    transforms = ((Mirrored if recipe.mirror else Shifted).mark, Still.mark) if images else ()
    shorter, checkpoints = stream.first(experiences), None
    start: Callable[[int], tuple[nn.Module, float]]
    start, given = partial(base_network, stream, recipe, device=target, cache=cache), {}
    if weights is not None:
        backbone = trained_backbone(weights, recipe.backbone, stream.inputs.shape[-1])
        fits_head = any(METHODS[name].needs_head for name in methods)
        network, given = _with_head(backbone, stream, target, fits_head), backbone.state_dict()
        start = lambda _: network  # noqa: E731
    if cache and recipe.base:
        how = recipe, target, has_bfloat16(target), versions(), code_digest()
        what = *how, *vars(shorter).values(), *given.values()
        checkpoints = cache / f"running-{fingerprint(*what)}"
    shorter = replace(shorter, inputs=shorter.inputs.to(target)) if images else shorter
    virtual = recipe.virtual_classes if recipe.virtual_steps else None
    training = Training(
        recipe.step, stretches=recipe.stretches, bundled_images=images, virtual_classes=virtual
    )
    return Comparison(
        start,
        Protocol.of(shorter.benchmark(*transforms)),
        training,
        target,
        changes or {},
        shots,
        head="head",
        layers=recipe.layers,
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
    return network, train_base(network, stream, recipe.base, recipe.virtual_classes, seed, cache)


def _with_head(
    backbone: Backbone, stream: Stream, device: torch.device, fits_head: bool
) -> tuple[nn.Sequential, float]:
    """As `base_network`, from a backbone that is trained already.

    If `fits_head`, the base classes' rows of the head are a logistic regression on its features.
    """
    start, base = time.perf_counter(), stream.sizes[0]
    with seeded(0):
        head = nn.Linear(backbone.out_features, sum(stream.sizes))
    network = nn.Sequential(OrderedDict(backbone=backbone, head=head)).to(device)
    if fits_head:
        features = run_network(backbone, stream.inputs[stream.base])
        regression = LogisticRegression(C=1 / (_HEAD_DECAY * len(features)), max_iter=1000)
        regression.fit(features.numpy(), stream.labels[stream.base].numpy())
        for own, fitted in ((head.weight, regression.coef_), (head.bias, regression.intercept_)):
            # Of two classes, scikit-learn gives only the second one's row against the first's.
            rows = torch.from_numpy(fitted)
            own.data[:base] = torch.cat([-rows, rows]) / 2 if base == 2 else rows
    return network, time.perf_counter() - start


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
