"""The recipes for episodes on images: how a backbone is pretrained, and how it is then read."""

from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.messages import progress, require_memory
from hdfa_plugins._support.modules import evaluating, seeded
from hdfa_plugins.data import FeatureSet, ImageSet
from hdfa_plugins.experiments.backbones import Backbone
from hdfa_plugins.experiments.episodic.pretraining import Pretraining, pretrain
from hdfa_plugins.experiments.pixels import to_float
from hdfa_plugins.experiments.training import Schedule, run_network
from hdfa_plugins.experiments.weights import trained_backbone
from hdfa_plugins.layers.reading import LayerHooks
from hdfa_plugins.layers.search import TRIAL_SAMPLES, Wanted, find_layers
from hdfa_plugins.service.extraction import extract_features


class Recipe(NamedTuple):
    pretraining: Pretraining
    layers: Wanted = ()  # that are read beside the last
    more_views: bool = False  # whether `_Reader` also reads shifted and rotated images


# The paper prints plain cross-entropy at a rate of 0.01, which ends well below its figures.
_RESNET12 = Pretraining("resnet12", Schedule(100, 0.1, 256, warm_up=0.05), Fraction(1, 8), True)
RECIPES = {
    # Its backbone pools several layers by itself.
    "small": Recipe(Pretraining("multiscale", Schedule(94, 0.1), Fraction(1, 6)), more_views=True),
    "paper": Recipe(_RESNET12),
    "strong": Recipe(_RESNET12, "auto", more_views=True),
}
IMAGENET_BACKBONE = "resnet101.tv_in1k"
_CHUNK = 256
_ROTATED_WEIGHT = 0.7  # beside the upright views. From 0.5 to 1, it validates about equally well.
_SMALL_PASSES = 3_700_000  # of an image through the network, which take two cores about two hours


def pretrained_features(
    images: ImageSet,
    base_rows: Tensor,
    recipe: str,
    task: str,
    *,
    size: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    cache: Path | None = None,
    backbone: str | None = None,
    schedule: Schedule | None = None,
    epochs: int | None = None,
    weights: Path | None = None,
) -> FeatureSet:
    """All images' features, from a network trained on those that the mask `base_rows` marks.

    Zero-shot's paper recipe trains nothing: its network is an ImageNet ResNet101. `size`,
    `backbone`, `schedule` and `epochs` default to the recipe's. A network under `cache` is reused,
    and a file of `weights` takes the place of training.
    """
    if (recipe, task) == ("paper", "zeroshot"):
        return extract_features(images, IMAGENET_BACKBONE, size=size, device=device)
    if size is None:
        # The papers keep CIFAR's images at 32 px, and scale larger ones to 84.
        size = 32 if recipe == "small" or max(images.image(0).size) <= 32 else 84
    plan = RECIPES[recipe].pretraining
    plan = plan._replace(backbone=backbone or plan.backbone, schedule=schedule or plan.schedule)
    if recipe == "small" and not epochs:
        epochs = min(plan.schedule.epochs, max(1, _SMALL_PASSES // max(1, int(base_rows.sum()))))
    if epochs:
        plan = plan._replace(schedule=replace(plan.schedule, epochs=epochs))
    if weights is None:
        network = pretrain(images, base_rows, plan, size, seed, torch.device(device), cache)
    else:
        network = trained_backbone(weights, plan.backbone, size).to(device)
    features = _features(network, RECIPES[recipe], images, size)
    return FeatureSet(features, images.labels, images.class_names, images.is_train, images.split)


def _features(network: Backbone, recipe: Recipe, images: ImageSet, size: int) -> Tensor:
    rows = torch.arange(len(images))
    reader = _Reader(network, recipe, images.decode(size, rows[:TRIAL_SAMPLES]))
    require_memory(
        4 * len(images) * reader.width,
        f"{len(images):,} features of {reader.width} dimensions",
        "Use fewer images.",
    )
    features = torch.empty(len(images), reader.width)
    for some in progress(rows.split(_CHUNK), "Extracting features"):
        features[some] = run_network(reader, images.decode(size, some))
    return features


class _Reader(nn.Module):
    """Gives images' multi-layer features, averaged over an image and its mirror image.

    With `more_views`, two shifts join that average (as crops do in EASY: Bendou et al., 2022), and
    the average of the three rotations is appended. Pretraining made each rotation a class, so the
    network describes a rotated image in other terms, and a plain average would blur the two.

    On CIFAR-FS's validation classes, the rotations gain about 1 point at one shot, and the shifts
    half as much. Enlarged crops, a third stage and rotated base classes gained nothing there. On
    FC100's, the views gain about 1.5 points, and more weight on earlier layers nothing.
    """

    def __init__(self, network: Backbone, recipe: Recipe, examples: Tensor) -> None:
        super().__init__()
        device = next(network.parameters()).device
        with evaluating(network), seeded(0, device):
            images = to_float(examples.to(device))
            self.layers = find_layers(network, lambda: network(images), recipe.layers)
        self.network, self.more_views = network, recipe.more_views
        one_view = network.out_features + sum(layer.width for layer in self.layers)
        self.width = 2 * one_view if self.more_views else one_view

    def forward(self, images: Tensor) -> Tensor:
        upright = [images, images.flip(-1)]
        if not self.more_views:
            return self._mean(upright)
        right = images.shape[-1] // 16
        upright.append(nn.functional.pad(images, (right, -right) * 2))
        upright.append(nn.functional.pad(images, (-right, right) * 2).flip(-1))
        rotated = [images.rot90(quarters, (2, 3)) for quarters in (1, 2, 3)]
        return torch.cat([self._mean(upright), _ROTATED_WEIGHT * self._mean(rotated)], 1)

    def _mean(self, views: list[Tensor]) -> Tensor:
        return torch.stack([self._read(view) for view in views]).mean(0)

    def _read(self, images: Tensor) -> Tensor:
        with closing(LayerHooks(self.network, self.layers)) as hooks:
            return hooks.joined(self.network(images)).float()
