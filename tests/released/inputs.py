"""The generated data behind each release's folder. Changing it would invalidate their answers."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

RELEASES = V1, V2, V3 = [Path(__file__).parent / name for name in ("v1", "v2", "v3")]
DIM = 6
NAMES = np.array(["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "<hen>"])


def classes(seed=0, count=30, total=8):
    """Overlapping classes, so that probabilities are not all 0 or 1."""
    centres = 1.5 * np.random.RandomState(5).randn(total, 1, DIM)
    x = centres + 0.6 * np.random.RandomState(seed).randn(total, count, DIM)
    return torch.tensor(x.reshape(-1, DIM)).float(), torch.arange(total).repeat_interleave(count)


def queries():
    return classes(seed=1, count=3)[0]


def activations(seed=0, count=30):
    """Wide and never negative, as a ReLU's are, so that the classifier takes their roots."""
    x, y = classes(seed, count)
    mixing = torch.tensor(np.random.RandomState(6).randn(DIM, 48)).float()
    noise = torch.tensor(np.random.RandomState(seed).randn(len(x), 48)).float()
    return (x @ mixing + 4 * noise).relu(), y


def table(seed=0, count=30):
    """Named columns of very different units."""
    x, y = classes(seed, count)
    return pd.DataFrame(x.numpy() * 10.0 ** np.arange(DIM), columns=list("abcdef")), y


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
