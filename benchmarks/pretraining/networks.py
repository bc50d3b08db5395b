"""Features of networks that trained on half of their classes, as the plugin's networks do.

A network trains on the first samples of every other class. Its statistics of those classes are
then tighter than their later samples, and unlike those of the classes that it never saw.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins.experiments.backbones import make_backbone
from hdfa_plugins.experiments.pixels import to_float
from hdfa_plugins.experiments.training import Schedule, run_network, train

Labelled = tuple[Tensor, Tensor]  # inputs, and class numbers
STAGES = (128, 256, 512)  # the widths of a ResNet18's last stages, and of those that `small` gives
_SMALL_STAGE_ENDS = (14, 17, 20)  # the layers of the `small` backbone that give those
_STAGE_LENGTH = 10


def fitted_count(samples: int) -> int:
    """How many of a class's samples, from the first, a network may have trained on."""
    return samples * 3 // 4


def joined_stages(features: Tensor, widths: tuple[int, ...] = STAGES) -> Tensor:
    """Multi-layer features: the pooled stages that lie side by side, each scaled to one length."""
    stages = features.split(list(widths), 1)
    return torch.cat([_STAGE_LENGTH * nn.functional.normalize(x) for x in stages], 1)


def of_images(backbone: str, size: int, epochs: int, images: Labelled) -> Labelled:
    """The `small` backbone gives its last three stages side by side, and any other its output."""
    pixels, labels = images
    pixels = nn.functional.interpolate(pixels, size=size, mode="bilinear", antialias=True)
    rows, targets = _training_rows(labels)
    with seeded(0), torch.enable_grad():
        body = make_backbone(backbone, size=size)
        network = nn.Sequential(body, nn.Linear(body.out_features, int(targets.max()) + 1))
        train(network, _entropy(network), pixels[rows], targets, Schedule(epochs, 0.1), 0)
    if backbone != "small":
        return run_network(body, pixels), labels
    return torch.cat([_stages(body.layers.eval(), part) for part in pixels.split(256)]), labels


def of_features(width: int, epochs: int, features: Labelled) -> Labelled:
    """The last hidden layer of a perceptron with two."""
    x, labels = features
    x, (rows, targets) = (x - x.mean(0)) / x.std(0).mean(), _training_rows(labels)
    with seeded(0), torch.enable_grad():
        body = nn.Sequential(
            nn.Linear(x.shape[1], 512), nn.ReLU(), nn.Linear(512, width), nn.ReLU()
        )
        network = nn.Sequential(body, nn.Linear(width, int(targets.max()) + 1))
        optimizer, loss = Schedule(epochs, 0.01).optimizer(network), _entropy(network)
        for _ in range(epochs):
            for batch in torch.randperm(len(rows)).split(128):
                optimizer.zero_grad()
                loss(x[rows[batch]], targets[batch]).backward()
                optimizer.step()
    return body(x), labels


def _stages(layers: nn.Module, pixels: Tensor) -> Tensor:
    maps, pooled = to_float(pixels), []
    for layer in layers.children():
        pooled.append((maps := layer(maps)).mean((2, 3)))
    return torch.cat([pooled[end] for end in _SMALL_STAGE_ENDS], 1)


def _training_rows(labels: Tensor) -> tuple[Tensor, Tensor]:
    groups = [(labels == label).nonzero()[:, 0] for label in labels.unique()[::2]]
    rows = torch.cat([own[: fitted_count(len(own))] for own in groups])
    return rows, labels[rows].unique(return_inverse=True)[1]


def _entropy(network: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, targets: nn.functional.cross_entropy(network(x), targets)
