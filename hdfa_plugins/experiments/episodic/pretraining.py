"""Pretraining a backbone on the base classes of episodes."""

from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hdfa_plugins._support.atomic import one_writer
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.data import ImageSet
from hdfa_plugins.experiments.backbones import Backbone, make_backbone
from hdfa_plugins.experiments.pixels import distort
from hdfa_plugins.experiments.training import Schedule, network_name, train


class Pretraining(NamedTuple):
    """Cross-entropy with smoothed labels, in which each rotation of a class is another class.

    Both keep the network from discarding what the base classes do not need. The rotations are
    those of Lee et al., "Self-supervised Label Augmentation via Input Transformations" (2020).
    """

    backbone: str
    schedule: Schedule
    rotated: Fraction  # the share of a batch that takes each of the three rotations
    distorts: bool = False  # whether `pixels.distort` follows the shifts and mirrors


_SMOOTHING = 0.1


def pretrain(
    images: ImageSet,
    base_rows: Tensor,
    plan: Pretraining,
    size: int,
    seed: int,
    device: torch.device,
    cache: Path | None,
) -> Backbone:
    """On the images that the mask `base_rows` marks. A network under `cache` is reused."""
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
    # A process that needs the same network waits for this one, and then finds it trained.
    with one_writer(checkpoint) if checkpoint else nullcontext():
        train(network.to(device), loss, pixels, labels, plan.schedule, seed, checkpoint)
    return backbone
