"""How the network of a class-incremental run is made and trained."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins.experiments.backbones import make_backbone
from hdfa_plugins.experiments.streams import Stream
from hdfa_plugins.experiments.training import Schedule, fingerprint, train


@dataclass(frozen=True)
class Recipe:
    """`base` trains one network for every method to start from; `step` is for experiences."""

    backbone: str
    base: Schedule | None
    step: Schedule
    paper_settings: bool = False


FEATURES = Recipe("none", None, Schedule(5, 0.03, cosine=False))
DEMO = Recipe("mlp", None, Schedule(8, 0.02, batch_size=32, cosine=False))
RECIPES = {
    "small": Recipe("multiscale", Schedule(20, 0.1), Schedule(2, 0.005, batch_size=64)),
    "paper": Recipe(
        "resnet18", Schedule(100, 1e-3, cosine=False), Schedule(5, 3e-4, cosine=False), True
    ),
}


def base_network(
    stream: Stream, recipe: Recipe, seed: int, device: torch.device, cache: Path | None
) -> tuple[nn.Sequential, float]:
    """`backbone` then `head`, as every method starts with it, and the seconds it took to train."""
    with seeded(seed):
        backbone, width = _backbone(stream, recipe.backbone)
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


def _backbone(stream: Stream, name: str) -> tuple[nn.Module, int]:
    if name not in ("none", "mlp"):
        backbone = make_backbone(name, size=stream.inputs.shape[-1])
        return backbone, backbone.out_features
    dim, scale = stream.inputs.shape[1], _Scale(stream.inputs[stream.base])
    if name == "none":
        return scale, dim
    return nn.Sequential(scale, nn.Linear(dim, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()), 64


class _Scale(nn.Module):
    """Gives features a norm of about 10, so that one learning rate serves any backbone's."""

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self.gain = 10 / max(float(features.norm(dim=1).mean()), 1e-12)

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gain
