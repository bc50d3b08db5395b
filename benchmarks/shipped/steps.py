"""The steps of reproducing the weights, each of which keeps its result in the cache."""

from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save

from benchmarks.shipped.sources import SOURCES, load
from benchmarks.shipped.tasks import Task, Tasks
from benchmarks.shipped.training import train
from hdfa_plugins._support.atomic import atomic_path

CACHE, SHARD = Path(".cache/shipped"), 50
TASKS, STEPS = 1500, 6000
COUNTS_ONLY = "counts-only"


def weights_path(variant: str, seed: int) -> Path:
    """`variant` is "all", COUNTS_ONLY, or the data set that is left out."""
    return CACHE / f"{variant}-{seed}.safetensors"


def make_source(name: str, data: Path) -> None:
    load(name, data, CACHE.parent / "sources")


def make_tasks(start: int, data: Path) -> None:
    if not (path := CACHE / f"tasks-{start}.pt").exists():
        with atomic_path(path) as scratch:
            torch.save([_tasks(data)[index] for index in range(start, start + SHARD)], scratch)


def make_weights(variant: str, seed: int, count: int, steps: int) -> None:
    tasks: list[Task] = [
        task
        for start in range(0, count, SHARD)
        for task in torch.load(CACHE / f"tasks-{start}.pt", weights_only=False, mmap=True)
        if task.data_set != variant
    ]
    flows = train(tasks, steps, seed, counts_only=variant == COUNTS_ONLY)
    weights_path(variant, seed).write_bytes(save(flows.state_dict()))


@cache
def _tasks(data: Path) -> Tasks:
    return Tasks({name: load(name, data, CACHE.parent / "sources") for name in SOURCES})
