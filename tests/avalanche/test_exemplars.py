"""Exemplars are copies, are augmented afresh, and follow classes that return."""

import gc
import random
import weakref

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor
from torchvision.utils import save_image

from hdfa_plugins.avalanche import HDFAPlugin
from tests.avalanche.support import blobs, from_groups, mlp, naive


def jitter(x):
    return x.add_(0.01 * torch.randn_like(x))


class Own(Dataset):
    def __init__(self, transform=None, noise=0.0):
        self.x, y = blobs().tensors
        self.targets, self.transform, self.noise = y.tolist(), transform, noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        x = self.x[row] + self.noise * random.random()
        return self.transform(x) if self.transform else x, self.targets[row]


@pytest.mark.parametrize(
    ("inner", "outer", "views"),
    [
        ({}, jitter, 30),
        ({"transform": jitter}, None, 30),
        ({"noise": 0.01}, None, 5),
        ({}, None, 1),
    ],
    ids=["Avalanche's transform", "torchvision's", "hidden", "none"],
)
def test_exemplars_outlive_their_data_and_are_augmented_afresh(inner, outer, views):
    data, plugin = Own(**inner), HDFAPlugin(exemplars=3)
    alive, strategy = weakref.ref(data.x), naive(mlp(), plugin, train_epochs=2)
    strategy.train(nc_benchmark(data, data, 2, False, train_transform=outer).train_stream)
    del data
    gc.collect()
    assert alive() is None
    kept = plugin._state.own.samples
    reads = torch.stack([kept.training[0][0] for _ in range(30)])
    assert len(reads.unique(dim=0)) >= views and reads.std(0).max() < 0.02 * (views > 1) + 1e-6
    assert [kept.plain[row][1] for row in range(30)] == kept.labels.tolist()


def test_the_files_of_an_old_experience_may_be_deleted(tmp_path):
    for row, (x, y) in enumerate(zip(*blobs(range(4), 6, shape=(3, 2, 2)).tensors, strict=True)):
        (folder := tmp_path / str(int(y))).mkdir(exist_ok=True)
        save_image(x / 8 + 0.5, folder / f"{row}.png")
    data, plugin = ImageFolder(tmp_path, ToTensor()), HDFAPlugin()
    first, second = nc_benchmark(data, data, 2, False, shuffle=False).train_stream
    strategy = naive(torch.nn.Sequential(torch.nn.Flatten(), mlp()), plugin)
    strategy.train(first)
    for path in tmp_path.glob("[01]/*"):
        path.unlink()
    strategy.train(second)
    assert len(plugin._state.own.samples) == 24


def test_a_class_that_returns_shares_its_exemplars_among_its_visits():
    visits, plugin = from_groups(range(3), [1], [1]).train_stream, HDFAPlugin(exemplars=6)
    naive(mlp(), plugin).train(visits)
    kept = plugin._state.own.samples
    own = torch.stack([kept.plain[int(row)][0] for row in (kept.labels == 1).nonzero()])
    given = [torch.stack([x for x, *_ in visit.dataset]) for visit in visits]
    assert [int((torch.cdist(own, x, p=1) == 0).sum()) for x in given] == [2, 2, 2]
