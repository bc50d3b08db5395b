"""Features for episodes, from a backbone that is pretrained on the base classes and frozen."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hdfa_plugins._support.messages import progress, require_memory
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.data import FeatureSet, ImageSet
from hdfa_plugins.experiments.backbones import Backbone, make_backbone
from hdfa_plugins.experiments.pixels import distort
from hdfa_plugins.experiments.training import Schedule, network_name, run_network, train
from hdfa_plugins.experiments.weights import trained_backbone
from hdfa_plugins.service.extraction import extract_features


class Pretraining(NamedTuple):
    """Cross-entropy with smoothed labels, in which each rotation of a class is another class.

    Both keep the network from discarding what the base classes do not need. The rotations are
    those of Lee et al., "Self-supervised Label Augmentation via Input Transformations" (2020).
    """

    backbone: str
    schedule: Schedule
    rotated: Fraction  # the share of a batch that takes each of the three rotations
    distorts: bool = False  # whether `pixels.distort` follows the shifts and mirrors


PRETRAINING = {
    "small": Pretraining("multiscale", Schedule(94, 0.1), Fraction(1, 6)),
    # The paper prints plain cross-entropy at a rate of 0.01, which ends well below its figures.
    "paper": Pretraining("resnet12", Schedule(100, 0.1, 256, warm_up=0.05), Fraction(1, 8), True),
}
IMAGENET_BACKBONE = "resnet101.tv_in1k"
_CHUNK = 256
_SMALL_PASSES = 3_700_000  # of an image through the network, which take two cores about two hours
_SMOOTHING = 0.1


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
    weights: Path | None = None,
) -> FeatureSet:
    """All images' features, from a network trained on those that the mask `base_rows` marks.

    Zero-shot's paper recipe trains nothing: its network is an ImageNet ResNet101. `size`,
    `backbone` and `schedule` default to the recipe's. A network under `cache` is reused, and a file
    of `weights` takes the place of training. Features are averaged over an image and its mirror.
    """
    if (recipe, task) == ("paper", "zeroshot"):
        return extract_features(images, IMAGENET_BACKBONE, size=size, device=device)
    if size is None:
        # The papers keep CIFAR's images at 32 px, and scale larger ones to 84.
        size = 32 if recipe == "small" or max(images.image(0).size) <= 32 else 84
    plan = PRETRAINING[recipe]
    plan = plan._replace(backbone=backbone or plan.backbone, schedule=schedule or plan.schedule)
    if recipe == "small":
        epochs = min(plan.schedule.epochs, max(1, _SMALL_PASSES // max(1, int(base_rows.sum()))))
        plan = plan._replace(schedule=replace(plan.schedule, epochs=epochs))
    if weights is None:
        network = _pretrain(images, base_rows, plan, size, seed, torch.device(device), cache)
    else:
        network = trained_backbone(weights, plan.backbone, size).to(device)
    require_memory(
        4 * len(images) * network.out_features,
        f"{len(images):,} features of {network.out_features} dimensions",
        "Use fewer images.",
    )
    features = torch.empty(len(images), network.out_features)
    for rows in progress(torch.arange(len(images)).split(_CHUNK), "Extracting features"):
        pixels = images.decode(size, rows)
        views = pixels, pixels.flip(-1)
        features[rows] = torch.stack([run_network(network, view) for view in views]).mean(0)
    return FeatureSet(features, images.labels, images.class_names, images.is_train, images.split)


def _pretrain(
    images: ImageSet,
    base_rows: Tensor,
    plan: Pretraining,
    size: int,
    seed: int,
    device: torch.device,
    cache: Path | None,
) -> Backbone:
    classes, labels = images.labels[base_rows].unique(return_inverse=True)
    if len(classes) < 2 or size < 16:
        raise ValueError(
            f"Pretraining needs at least 2 base classes and images of at least 16 px, but has "
            f"{len(classes)} and {size} px."
        )
    pixels = images.decode(size, base_rows)
    with seeded(seed):
        backbone = make_backbone(plan.backbone, size=size)
        head = nn.Linear(backbone.out_features, 4 * len(classes))
    network = nn.Sequential(backbone, head)

    def loss(batch: Tensor, targets: Tensor) -> Tensor:
        # The batch is in random order, so its first part may be the one that stays upright.
        starts = [int(len(batch) * (1 - k * plan.rotated)) for k in (3, 2, 1)]
        parts = (distort(batch) if plan.distorts else batch).tensor_split(starts)
        quarters = torch.cat([targets.new_full((len(own),), k) for k, own in enumerate(parts)])
        logits = network(torch.cat([own.rot90(k, (2, 3)) for k, own in enumerate(parts)]))
        return cross_entropy(logits, 4 * targets + quarters, label_smoothing=_SMOOTHING)

    key = network_name(__file__, device, pixels, labels, plan, seed)
    checkpoint = cache and cache / f"pretrained-{key}.safetensors"
    train(network.to(device), loss, pixels, labels, plan.schedule, seed, checkpoint)
    return backbone
