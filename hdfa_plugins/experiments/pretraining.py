"""Features for episodes, from a backbone that is pretrained on the base classes and frozen."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hdfa_plugins._support.limits import require_memory
from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.progress import progress
from hdfa_plugins.data import FeatureSet, ImageSet
from hdfa_plugins.experiments.backbones import Backbone, make_backbone
from hdfa_plugins.experiments.training import Schedule, fingerprint, run_network, train
from hdfa_plugins.service.extraction import extract_features

BACKBONE = {"small": "multiscale", "paper": "resnet12"}
SCHEDULE = {
    "small": Schedule(94, 0.1),
    "paper": Schedule(120, 0.01, cosine=False, tenfold_fall_every=40),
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
) -> FeatureSet:
    """All images' features, from a network trained on those that the mask `base_rows` marks.

    Zero-shot's paper recipe trains nothing: its network is an ImageNet ResNet101. `size`,
    `backbone` and `schedule` default to the recipe's. A network under `cache` is reused. The small
    recipe averages each image's features with its mirror image's.
    """
    if (recipe, task) == ("paper", "zeroshot"):
        return extract_features(images, IMAGENET_BACKBONE, size=size, device=device)
    if size is None:
        # The papers keep CIFAR's images at 32 px, and scale larger ones to 84.
        size = 32 if recipe == "small" or max(images.image(0).size) <= 32 else 84
    name, schedule = backbone or BACKBONE[recipe], schedule or SCHEDULE[recipe]
    if small := recipe == "small":
        most = max(1, _SMALL_PASSES // max(1, int(base_rows.sum())))
        schedule = replace(schedule, epochs=min(schedule.epochs, most))
    network = _pretrain(images, base_rows, name, schedule, size, seed, device, cache, small)
    require_memory(
        4 * len(images) * network.out_features,
        f"{len(images):,} features of {network.out_features} dimensions",
        "Use fewer images.",
    )
    features = torch.empty(len(images), network.out_features)
    for rows in progress(torch.arange(len(images)).split(_CHUNK), "Extracting features"):
        pixels = images.decode(size, rows)
        views = [pixels, pixels.flip(-1)] if small else [pixels]
        features[rows] = torch.stack([run_network(network, view) for view in views]).mean(0)
    return FeatureSet(features, images.labels, images.class_names, images.is_train, images.split)


def _pretrain(
    images: ImageSet,
    base_rows: Tensor,
    name: str,
    schedule: Schedule,
    size: int,
    seed: int,
    device: str | torch.device,
    cache: Path | None,
    turns: bool,
) -> Backbone:
    """With `turns`, half of the images are turned, and each quarter turn counts as another class.

    That, and smoothed labels, keep it from discarding what the base classes do not need.
    """
    classes, labels = images.labels[base_rows].unique(return_inverse=True)
    if len(classes) < 2 or size < 16:
        raise ValueError(
            f"Pretraining needs at least 2 base classes and images of at least 16 px, but has "
            f"{len(classes)} and {size} px."
        )
    pixels = images.decode(size, base_rows)
    with seeded(seed):
        backbone = make_backbone(name, size=size)
        head = nn.Linear(backbone.out_features, len(classes) * (4 if turns else 1))
    network = nn.Sequential(backbone, head)

    def loss(batch: Tensor, targets: Tensor) -> Tensor:
        if not turns:
            return cross_entropy(network(batch), targets)
        # The batch is in random order, so its first half stays upright.
        parts = batch.tensor_split([len(batch) * k // 6 for k in (3, 4, 5)])
        quarters = torch.cat([targets.new_full((len(own),), k) for k, own in enumerate(parts)])
        logits = network(torch.cat([own.rot90(k, (2, 3)) for k, own in enumerate(parts)]))
        return cross_entropy(logits, 4 * targets + quarters, label_smoothing=_SMOOTHING)

    key = fingerprint(pixels, labels, name, schedule, seed, *["turned classes"] * turns)
    checkpoint = cache and cache / f"pretrained-{key}.safetensors"
    train(network.to(device), loss, pixels, labels, schedule, seed, checkpoint)
    return backbone
