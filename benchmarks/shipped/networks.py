"""Networks' own features: of the classes that they trained on, beside classes that they never saw.

A network trains on the first samples of every other class. Its statistics of those classes are
then tighter than their later samples, as they are under the plugin.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import seeded
from hdfa_plugins.core.moments import by_label
from hdfa_plugins.experiments.backbones import make_backbone
from hdfa_plugins.experiments.training import Schedule, run_network, train

Labelled = tuple[Tensor, Tensor]  # inputs, and class numbers


def fitted_count(samples: int) -> int:
    """How many of a class's samples, from the first, a network may have trained on."""
    return samples * 3 // 4


def of_images(backbone: str, size: int, epochs: int, images: Labelled) -> Labelled:
    pixels, labels = images
    pixels = nn.functional.interpolate(pixels, size=size, mode="bilinear", antialias=True)
    rows, targets = _training_rows(labels)
    with seeded(0), torch.enable_grad():
        body = make_backbone(backbone, size=size)
        network = nn.Sequential(body, nn.Linear(body.out_features, int(targets.max()) + 1))
        train(network, _entropy(network), pixels[rows], targets, Schedule(epochs, 0.1), 0)
    return run_network(body, pixels), labels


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


def _training_rows(labels: Tensor) -> tuple[Tensor, Tensor]:
    groups = list(by_label(labels).values())[::2]
    rows = torch.cat([own[: fitted_count(len(own))] for own in groups])
    return rows, labels[rows].unique(return_inverse=True)[1]


def _entropy(network: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, targets: nn.functional.cross_entropy(network(x), targets)
