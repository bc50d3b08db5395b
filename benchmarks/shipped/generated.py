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
    dim = round(log_uniform(random, 2, 64 if random.random() < 0.8 else 600))
    spectrum = torch.arange(1.0, dim + 1) ** -random.choice([0, 0, 0.25, 0.5, 1, 1.5])
    means = _layout(random, classes, dim) * log_uniform(random, 0.8, 6)
    # Classes differ where the noise is small as often as where it is large.
    means = means * spectrum ** random.choice([0, 0.5, 1, 1]) * spectrum.mean() ** 0.2
    unequal, own_share = random.choice([0, 0, 0.15, 0.4, 1.0]), random.choice([0, 0, 0.3, 0.6, 0.9])
    tails, turn = random.choice([0, 0, 0.2, 0.4]), torch.linalg.qr(torch.randn(dim, dim)).Q
    samples = []
    for mean, size in zip(means, sizes, strict=True):
        rank = min(dim, random.choice([2, 6, 20]))
        own = torch.randn(size, rank) @ torch.randn(rank, dim) / rank**0.5
        noise = (1 - own_share) ** 0.5 * torch.randn(size, dim) + own_share**0.5 * own
        noise *= (unequal * torch.randn(()) + tails * torch.randn(size, 1)).exp()
        samples.append(mean + noise * spectrum)
    x = torch.cat(samples)
    x = x @ turn if random.random() < 0.6 else x
    if random.random() < 0.25:  # Skewed and positive, as measurements are.
        x = (random.uniform(0.1, 0.5) * (x - x.mean(0)) / x.std(0)).exp()
    return list((as_table(random, x) if random.random() < 0.5 else x).split(sizes))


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
