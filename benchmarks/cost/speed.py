"""Time the core against its baselines. Needs no data."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import psutil
import torch

from benchmarks.cost import straightforward
from benchmarks.cost.workloads import DIM, Episodes, Step, both_ways, loss_step
from benchmarks.pages import RESULTS, write_page
from hdfa_plugins._support.cuda_graphs import GraphedGradients
from hdfa_plugins._support.progress import progress
from hdfa_plugins.geometry import expmap0, logmap0, mobius_add, pairwise_distance, use_backend
from hdfa_plugins.method.settings import Settings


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


def line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def faster(work: str, ours: Cost, name: str, theirs: Cost, target: int | None, n: int = 1) -> str:
    """A row for a speed-up; our side does `n` times the baseline's work."""
    ratio = n * theirs.seconds / ours.seconds
    verdict = "none" if target is None else f"{target}×: {'met' if ratio >= target else 'missed'}"
    return line(
        work, ours, f"{name}: {theirs}", f"{ratio:.{0 if ratio > 20 else 2}f}× faster", verdict
    )


def at_most(work: str, ours: Cost, name: str, theirs: Cost, target: float) -> str:
    ratio = ours.seconds / theirs.seconds
    verdict = f"at most {target:g}×: {'met' if ratio <= target else 'missed'}"
    return line(work, ours, f"{name}: {theirs}", f"{ratio:.2f}× its time", verdict)


def within(context: Callable[[], AbstractContextManager[object]], step: Step) -> Step:
    def run() -> object:
        with context():
            return step()

    return run


def distance_rows() -> Iterator[str]:
    work = "Pairwise distance, 512 × 1000 × 512"
    x, w = (torch.randn(count, DIM) / DIM**0.5 for count in (512, 1000))
    steps = both_ways(pairwise_distance, x, w), both_ways(lambda x, w: x @ w.mT, x, w)
    ours, product = measure(*steps, rounds=15, burst=4)
    yield at_most(work, ours, "the matrix product", product, 1.5)
    # All rows at once would take geoopt 1 GB for each temporary.
    broadcast = partial(straightforward.distances, kappa=torch.ones(()))
    (quarter,) = measure(both_ways(broadcast, x[:128], w), rounds=4)
    whole = Cost([sum(quarter.times)], quarter.peak)
    yield faster(work, ours, "geoopt, 4 calls of 128 rows", whole, 100)


def episode_rows() -> Iterator[str]:
    for shots in (1, 5):
        episodes = Episodes(shots)
        single = within(straightforward.installed, partial(episodes.step, 0))
        ours, theirs = measure(episodes.step, single, rounds=5, burst=2)
        batch = len(episodes.support)
        work = f"Meta-training, {batch} episodes, 5-way {shots}-shot"
        yield faster(work, ours, "straightforward, 1 episode", theirs, 20, batch)


def loss_rows() -> Iterator[str]:
    for learned, what in [(False, "weights"), (True, "weights and distributions")]:
        steps = [loss_step(kind, 200, learned=learned) for kind in ("geodesic", "paper", "sampled")]
        *closed, sampled = measure(*steps, rounds=5, burst=2)
        for kind, ours in zip(("Geodesic", "Paper"), closed, strict=True):
            work = f"{kind} loss, 100 + 100 classes, gradient for {what}"
            yield faster(work, ours, "50 draws", sampled, 5)

        (large,) = measure(loss_step("geodesic", 2000, learned=learned), rounds=2)
        work = f"Geodesic loss, 1,000 + 1,000 classes, gradient for {what}"
        yield at_most(work, large, "100 + 100 classes", closed[0], 100)
        held = large.peak + 2000 * (Settings().rank + 3) * DIM * 4
        verdict = f"under 2 GB: {'met' if held < 2e9 else 'missed'}"
        yield line("The same: memory, with its inputs", f"{held / 1e6:.0f} MB", "", "", verdict)


def gpu_rows() -> Iterator[str]:
    def vectors(count: int) -> torch.Tensor:
        return torch.randn(count, DIM, device="cuda") / (2 * DIM**0.5)

    kernels: dict[str, Callable[[], Step]] = {
        "pairwise distance, 512 × 1000 × 512": lambda: both_ways(
            pairwise_distance, vectors(512), vectors(1000)
        ),
        "exp₀, 16,384 × 512": lambda: both_ways(expmap0, vectors(2**14)),
        "log₀, 16,384 × 512": lambda: both_ways(logmap0, vectors(2**14)),
        "Möbius addition, 16,384 × 512": lambda: both_ways(mobius_add, *vectors(2**15).chunk(2)),
        "geodesic loss, 100 + 100 classes": lambda: loss_step("geodesic", 200, "cuda"),
        "paper loss, 100 + 100 classes": lambda: loss_step("paper", 200, "cuda"),
    }
    meta = "GPU: meta-training, 5-way 5-shot, as a CUDA graph"
    if not torch.cuda.is_available():
        for work, target in [*((f"GPU kernel: {name}", 3) for name in kernels), (meta, 5)]:
            yield line(work, "not measured", "eager PyTorch: not measured", "", f"{target}×")
        return
    timed = partial(measure, rounds=7, burst=10, device="cuda")
    on_torch, on_triton = (partial(use_backend, name) for name in ("torch", "triton"))  # type: ignore[arg-type]
    for name, make in kernels.items():
        step = make()
        ours, eager = timed(within(on_triton, step), within(on_torch, step))
        yield faster(f"GPU kernel: {name}", ours, "eager PyTorch", eager, 3)
    episodes = Episodes(5, "cuda")
    for name, backend in [("PyTorch", on_torch), ("Triton", on_triton)]:
        graphed = GraphedGradients(episodes.loss, episodes.parameters)
        step = within(backend, partial(graphed, episodes.support, episodes.queries))
        ours, eager = timed(step, within(on_torch, episodes.step))
        yield faster(f"{meta}, {name}", ours, "eager PyTorch", eager, 5)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    settings, load = Settings(), psutil.getloadavg()[0]
    rows = [line("Work", "Ours", "Baseline", "Result", "Target"), line(*["---"] * 5)]
    for section in progress((distance_rows, episode_rows, loss_rows, gpu_rows), "Timing"):
        rows += section()
    write_page(
        RESULTS / "speed.md",
        "Speed",
        "Forward and backward, in float32 and 512 dimensions. A cell gives the median "
        f"{'CPU' if uses_cpu_time() else 'elapsed'} time, its "
        "range, and the peak memory of the step's own tensors. The losses have rank "
        f"{settings.rank} and {settings.rivals} rivals, and bind their classes anew in each step. "
        f"The load average was {load:.1f} at the start. "
        "[docs/speed.md](../../docs/speed.md) describes the baselines.",
        "\n".join(rows),
    )


if __name__ == "__main__":
    main()
