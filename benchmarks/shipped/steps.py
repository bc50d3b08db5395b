"""The steps of reproducing the weights, each of which keeps its result in the cache."""

from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save

from benchmarks.finished import CODE
from benchmarks.shipped.sources import SOURCES, load
from benchmarks.shipped.tasks import Tasks
from benchmarks.shipped.training import train
from hdfa_plugins._support.atomic import atomic_path

CACHE, SHARD = Path(".cache/shipped"), 50
TASKS, STEPS = 3000, 12_000


def make_source(name: str, data: Path) -> None:
    load(name, data, CACHE.parent / "sources")


def make_tasks(start: int, data: Path) -> None:
    if not (path := _shard_path(start)).exists():
        with atomic_path(path) as scratch:
            torch.save([_tasks(data)[index] for index in range(start, start + SHARD)], scratch)


def make_weights(count: int, steps: int, path: Path) -> None:
    shards = map(_shard_path, range(0, count, SHARD))
    tasks = [task for shard in shards for task in torch.load(shard, weights_only=False, mmap=True)]
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(train(tasks, steps, seed=0).state_dict()))


def _shard_path(start: int) -> Path:
    """Tasks are made by the project's code, so they do not outlast a change to it."""
    return CACHE / CODE / f"tasks-{start}.pt"


@cache
def _tasks(data: Path) -> Tasks:
    return Tasks({name: load(name, data, CACHE.parent / "sources") for name in SOURCES})
