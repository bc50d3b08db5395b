"""Independent jobs, one core each."""

import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def in_parallel(
    function: Callable[..., T], jobs: Iterable[tuple[Any, ...]], workers: int
) -> list[T]:
    if workers == 1:
        return [function(*job) for job in jobs]
    return in_processes(function, jobs, workers)


def in_processes(
    function: Callable[..., T], jobs: Iterable[tuple[Any, ...]], workers: int
) -> list[T]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        return [future.result() for future in [pool.submit(function, *job) for job in jobs]]
