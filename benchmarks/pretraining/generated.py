"""Generated classes: lines, grids and clouds, with very unequal spreads, as tables have."""

import math
from random import Random

import torch
from torch import Tensor


def log_uniform(random: Random, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def generate(random: Random, sizes: list[int]) -> list[Tensor]:
    """The samples of each class, (size, d). Torch's generator must be seeded too."""
    classes = len(sizes)
    # Plain Gaussians, which deserve all of their confidence. No real source has so many classes.
    if random.random() < (0.1 if classes < 30 else 0.4):
        dim = round(log_uniform(random, 8, 256))
        means = torch.randn(classes, dim) * log_uniform(random, 2.5, 8) / dim**0.5
        return [mean + torch.randn(size, dim) for mean, size in zip(means, sizes, strict=True)]
    dim = round(log_uniform(random, 2, 64 if random.random() < 0.8 else 600))
    spectrum = torch.arange(1.0, dim + 1) ** -random.choice([0, 0, 0.25, 0.5, 1, 1.5])
    means = _layout(random, classes, dim) * log_uniform(random, 0.8, 6)
    # Classes differ where the noise is small as often as where it is large.
    means = means * spectrum ** random.choice([0, 0.5, 1, 1]) * spectrum.mean() ** 0.2
    unequal, own_share = random.choice([0, 0, 0.15, 0.4, 1.0]), random.choice([0, 0, 0.3, 0.6, 0.9])
    tails, turn = random.choice([0, 0, 0.2, 0.4]), torch.linalg.qr(torch.randn(dim, dim)).Q
    samples = []
    manifold = _Manifold(random, dim, float(means.std(0).norm())) if random.random() < 0.5 else None
    for mean, size in zip(means, sizes, strict=True):
        rank = min(dim, random.choice([2, 6, 20]))
        own = torch.randn(size, rank) @ torch.randn(rank, dim) / rank**0.5
        noise = (1 - own_share) ** 0.5 * torch.randn(size, dim) + own_share**0.5 * own
        noise *= (unequal * torch.randn(()) + tails * torch.randn(size, 1)).exp()
        samples.append(mean + (manifold(noise * spectrum) if manifold else noise * spectrum))
    x = torch.cat(samples)
    x = x @ turn if random.random() < 0.6 else x
    if random.random() < 0.25:  # Skewed and positive, as measurements are.
        x = (random.uniform(0.1, 0.5) * (x - x.mean(0)) / x.std(0)).exp()
    return list((as_table(random, x) if random.random() < 0.5 else x).split(sizes))


class _Manifold:
    """Bends a class along a curved sheet, or breaks it into clusters."""

    def __init__(self, random: Random, dim: int, apart: float) -> None:
        self.clusters, self.latent = random.choice([0, 0, 3, 6, 15]), random.choice([1, 2, 3, 5])
        self.size, self.noise = log_uniform(random, 0.3, 1.5) * apart, log_uniform(random, 0.1, 0.8)
        self.shared, self.mixing = random.choice([0, 0.4, 0.7]), torch.randn(12, dim)
        self.waves = torch.randn(self.latent, 12) * log_uniform(random, 0.5, 2) / self.latent**0.5
        self.places = torch.randn(self.clusters, self.latent)

    def __call__(self, noise: Tensor) -> Tensor:
        places = torch.randn(len(noise), self.latent)
        if self.clusters:
            places = self.places[torch.randint(self.clusters, (len(noise),))] + 0.1 * places
        mixing = self.shared**0.5 * self.mixing + (1 - self.shared) ** 0.5 * torch.randn_like(
            self.mixing
        )
        bent = (places @ self.waves + torch.arange(12.0)).sin() @ mixing
        return bent * self.size / (6 * noise.shape[1]) ** 0.5 + self.noise * noise


def as_table(random: Random, x: Tensor) -> Tensor:
    """Give each column a scale and an offset of its own."""
    offset = random.choice([0, 2, 10]) * x.std(0) * torch.randn(x.shape[1])
    return (x + offset) * (random.choice([0.3, 1, 3]) * torch.randn(x.shape[1])).exp()


def _layout(random: Random, classes: int, dim: int) -> Tensor:
    """Means whose nearest neighbours are about 1 to 2 apart."""
    kind, places = (
        random.choice(["line", "grid", "cloud", "cloud", "cloud"]),
        torch.randperm(classes),
    )
    if kind == "line":
        points = places[:, None] * 1.0
    elif kind == "grid":
        side = math.ceil(classes**0.5)
        points = torch.stack([places // side, places % side], 1) * 1.0
    else:
        rank = max(2, round(log_uniform(random, 2, dim)))
        points = torch.randn(classes, rank) * classes ** (1 / rank) / rank**0.5
    axes = torch.eye(dim)[torch.randperm(dim)]
    axes = axes if random.random() < 0.4 else torch.linalg.qr(torch.randn(dim, dim)).Q
    return (points - points.mean(0)) @ axes[: points.shape[1]]
