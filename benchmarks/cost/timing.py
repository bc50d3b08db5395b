"""Timing steps against each other."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import NamedTuple

import torch

from benchmarks.cost.workloads import Step


class Cost(NamedTuple):
    times: list[float]  # seconds
    peak: float  # bytes

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def __str__(self) -> str:
        low, middle, high = (1e3 * t for t in (min(self.times), self.seconds, max(self.times)))
        digits = 0 if middle >= 100 else 1 if middle >= 1 else 3
        spread = f" ({low:.{digits}f}–{high:.{digits}f})" if len(self.times) > 1 else ""
        return f"{middle:.{digits}f} ms{spread}, {self.peak / 1e6:.0f} MB"


def peak_memory(step: Step, device: str) -> float:
    """The most that the step's own tensors hold at once. Its inputs are not counted."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]  # type: ignore[union-attr]
    events.sort(key=lambda e: e.start_ns())
    return max(accumulate((e.nbytes() for e in events), initial=0))


def uses_cpu_time() -> bool:
    """With one thread, CPU time is the elapsed time less what other processes took."""
    return torch.get_num_threads() == 1


def measure(*steps: Step, rounds: int, burst: int = 1, device: str = "cpu") -> list[Cost]:
    """The sides take turns, so that a busy spell slows them alike. Measuring memory warms up."""
    peaks, times = [peak_memory(step, device) for step in steps], [list[float]() for _ in steps]
    clock = time.process_time if uses_cpu_time() and device == "cpu" else time.perf_counter
    wait = torch.get_device_module(device).synchronize
    for _ in range(rounds):
        for step, taken in zip(steps, times, strict=True):
            wait()
            start = clock()
            for _ in range(burst):
                step()
            wait()
            taken.append((clock() - start) / burst)
    return [Cost(*pair) for pair in zip(times, peaks, strict=True)]


def within(context: Callable[[], AbstractContextManager[object]], step: Step) -> Step:
    def run() -> object:
        with context():
            return step()

    return run


def beside(work: str, ours: Cost, name: str, theirs: Cost, times: int = 1) -> list[str]:
    """A row of a page. Our side does `times` the baseline's work."""
    ratio = ours.seconds / (times * theirs.seconds)
    result = f"{ratio:.2f}× its time" if ratio > 1 else f"{1 / ratio:.1f}× faster"
    return [work, str(ours), f"{name}: {theirs}", result]


HEADING = ["Work", "Ours", "Baseline", "Result"]
CELLS = "A cell gives the median time, its range, and the peak memory of the step's own tensors."
