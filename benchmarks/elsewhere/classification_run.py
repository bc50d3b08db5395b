"""Ordinary classification from pixels: one network and one order of batches, under each loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.classifier.loss import HDFALoss
from hdfa_plugins.experiments.backbones import make_backbone
from hdfa_plugins.experiments.fingerprints import fingerprint
from hdfa_plugins.experiments.results import Result, check_methods
from hdfa_plugins.experiments.training import Schedule, run_network, train


@dataclass(frozen=True)
class Recipe:
    backbone: str
    schedule: Schedule


# The paper states no schedule, so its recipe has a usual one for a wide ResNet.
RECIPES = {
    "small": Recipe("small", Schedule(10, 0.1)),
    "paper": Recipe("wrn-28-10", Schedule(200, 0.1)),
}


class CrossEntropy(nn.Module):
    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(dim, classes)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.classifier(features), labels)


class ISDA(CrossEntropy):
    """Implicit semantic data augmentation (Wang et al., 2019), HDFA's twin in flat space.

    Logit m of a sample of class y gains ½ λ (w_m − w_y)ᵀ Σ_y (w_m − w_y). Σ_y is the covariance of
    all the class's features so far, and λ rises linearly to `strength` over `samples` samples.
    """

    count: Tensor
    mean: Tensor
    scatter: Tensor

    def __init__(self, dim: int, classes: int, samples: int, strength: float = 0.5) -> None:
        super().__init__(dim, classes)
        self.samples, self.strength = samples, strength
        self.register_buffer("count", torch.zeros(classes, dtype=torch.long))
        self.register_buffer("mean", torch.zeros(classes, dim))
        self.register_buffer("scatter", torch.zeros(classes, dim, dim))

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        with full_precision(features.device):
            features, weight = features.float(), self.classifier.weight
            self._observe(features.detach(), labels)
            apart = weight - weight[:, None]
            variance = (apart @ self.scatter * apart).sum(-1) / self.count.clamp_min(1)[:, None]
            strength = self.strength * self.count.sum() / self.samples
            logits = self.classifier(features) + strength / 2 * variance[labels]
            return nn.functional.cross_entropy(logits, labels)

    def _observe(self, features: Tensor, labels: Tensor) -> None:
        """Welford's update, a batch at a time."""
        for label in labels.unique().tolist():
            own = features[labels == label]
            before = own - self.mean[label]
            self.count[label] += len(own)
            self.mean[label] += before.sum(0) / self.count[label]
            self.scatter[label].addmm_(before.mT, own - self.mean[label])


_LOSSES: dict[str, Callable[..., Any]] = {
    "paper": partial(HDFALoss, synthetic=True),
    "hfa": partial(HDFALoss, synthetic=False),
    "no-aug": partial(HDFALoss, synthetic=False, strength=0.0),
    "cross-entropy": CrossEntropy,
    "isda": ISDA,
}
METHODS = tuple(_LOSSES)


def run_classification(
    pixels: Tensor,
    labels: Tensor,
    train_rows: Tensor,
    test_rows: Tensor,
    recipe: Recipe,
    methods: Sequence[str] = METHODS,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    options: Mapping[str, Any] | None = None,
    cache: Path | None = None,
) -> list[Result]:
    """Train on uint8 `pixels` where the mask `train_rows` holds. `options` go to each loss."""
    check_methods(methods, METHODS)
    data, results = (pixels[train_rows], labels[train_rows]), []
    for method in methods:
        own = dict(options or {})
        if method == "isda":
            own["samples"] = recipe.schedule.epochs * len(data[1])
        with seeded(seed):
            backbone = make_backbone(recipe.backbone, size=pixels.shape[-1])
            loss = _LOSSES[method](backbone.out_features, int(labels.max()) + 1, **own)
        network = _Network(backbone, loss).to(device)
        name = fingerprint(*data, recipe, method, sorted(own.items()), seed)
        checkpoint = cache and cache / f"classification-{name}.safetensors"
        seconds = train(network, network.loss_of, *data, recipe.schedule, seed, checkpoint)
        correct = run_network(network, pixels[test_rows]).argmax(1) == labels[test_rows]
        results.append(Result(method, seconds, {"accuracy": 100 * float(correct.double().mean())}))
    return results


class _Network(nn.Module):
    def __init__(self, backbone: nn.Module, loss: Any) -> None:
        super().__init__()
        self.backbone, self.loss = backbone, loss

    def forward(self, images: Tensor) -> Tensor:
        return self.loss.classifier(self.backbone(images))

    def loss_of(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.loss(self.backbone(images), labels)
