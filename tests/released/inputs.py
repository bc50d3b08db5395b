"""The generated data behind the files in `v1/`. Changing it would invalidate their answers."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

V1 = Path(__file__).parent / "v1"
DIM = 6
NAMES = np.array(["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "<hen>"])


def classes(seed=0, count=30, total=8):
    """Overlapping classes, so that probabilities are not all 0 or 1."""
    centres = 1.5 * np.random.RandomState(5).randn(total, 1, DIM)
    x = centres + 0.6 * np.random.RandomState(seed).randn(total, count, DIM)
    return torch.tensor(x.reshape(-1, DIM)).float(), torch.arange(total).repeat_interleave(count)


def queries():
    return classes(seed=1, count=3)[0]


def support():
    x, y = classes(seed=2, count=2)
    return x[:6], y[:6]


def attributes():
    return classes(count=200, total=24)[0].view(24, 200, DIM).mean(1)[:, :4]


def network(head):
    return nn.Sequential(nn.Linear(DIM, 8), nn.Tanh(), head)


def pixel_problem():
    """A network, its images and labels, for the training checkpoint."""
    random = np.random.RandomState(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    model[1].weight.data = torch.tensor(0.1 * random.randn(2, 12)).float()
    model[1].bias.data.zero_()
    # Uniform images, which no mirroring changes.
    pixels = torch.tensor(random.randint(256, size=(8, 3, 1, 1))).byte().expand(8, 3, 2, 2)
    return model, pixels, torch.arange(8) % 2


def episodes():
    """Endless (support, query, labels) for the meta-training checkpoint."""
    for seed in range(100):
        x = classes(seed, count=4)[0].view(8, 4, DIM)[:3]
        yield x[:, :2], x[:, 2:].flatten(0, 1), torch.arange(3).repeat_interleave(2)
