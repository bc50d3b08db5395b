"""The time of an iteration and the peak memory, for one method on one cell."""

import statistics
import threading
import time
from collections.abc import Callable
from functools import partial

import psutil
import torch

from benchmarks.published import runs
from benchmarks.published.tables import Cell
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.core.meta_training import UNKNOWN
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.experiments.backbones import make_backbone
from hdfa_plugins.experiments.pixels import to_float
from hdfa_plugins.experiments.results import Result, check_methods
from hdfa_plugins.experiments.training import mixed_precision, run_network
from hdfa_plugins.experiments.variants import VARIANTS

_ITERATIONS = 10


def measure(plan: runs.Plan, cell: Cell, method: str) -> Result:
    device, start = torch.device(plan.device), time.perf_counter()
    with seeded(plan.seed, device):
        seconds, peak = _with_peak_memory(_outer_step(plan, cell, method, device), device)
    scores = {"iteration_seconds": seconds, "memory_mb": peak / 1e6}
    return Result(method, time.perf_counter() - start, scores)


def _outer_step(
    plan: runs.Plan, cell: Cell, method: str, device: torch.device
) -> Callable[[], float]:
    """The cost does not depend on the weights or on the images, so one episode is repeated.

    When classes keep arriving, an episode has all the base classes, as in the paper's second stage.
    """
    check_methods([method], VARIANTS)
    images, size = plan.data(cell), plan.size(cell)
    if cell.task == "incremental":
        ways, shots = plan.split(cell)[0], 1 if plan.trial else Settings.paper().meta_shots
        classes, queries = list(range(ways)), shots
    else:
        ways, shots, queries = (plan.episodes(cell)[key] for key in ("ways", "shots", "queries"))
        classes = runs.class_split(plan, cell).train[: ways * (2 if cell.task == "openset" else 1)]
    rows = [(images.labels == label).nonzero()[: shots + queries, 0] for label in classes]
    support, query = [own[:shots] for own in rows[:ways]], [own[shots:] for own in rows]
    chosen = torch.cat(support + query)
    pixels, owners = (
        images.decode(size, chosen),
        images.labels[chosen].unique(return_inverse=True)[1],
    )
    labels = owners[ways * shots :].to(device)
    labels = labels.where(labels < ways, UNKNOWN)

    backbone = make_backbone(plan.backbone(cell), size=size).to(device)
    settings = VARIANTS[method].settings(cell.task, plan.seed, plan.changes())
    core = EpisodicLearner(backbone.out_features, settings).to(device)
    core.metric.fit(run_network(backbone, pixels).to(device), owners.to(device))
    optimizer = torch.optim.Adam([*core.parameters(), *backbone.eval().parameters()], 1e-6)
    inputs = to_float(pixels).to(device)

    def iteration() -> float:
        start = time.perf_counter()
        with mixed_precision(device):
            known, asked = backbone(inputs).float().tensor_split([ways * shots])
        optimizer.zero_grad()
        core.loss(Batch(known.unflatten(0, (ways, shots)), asked, labels)).backward()
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    return partial(_median, iteration, 1 if plan.trial else _ITERATIONS)


def _median(timed: Callable[[], float], count: int) -> float:
    return statistics.median(timed() for _ in range(count))


def _with_peak_memory(work: Callable[[], float], device: torch.device) -> tuple[float, int]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return work(), torch.cuda.max_memory_allocated(device)
    process, done = psutil.Process(), threading.Event()
    peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        return work(), peak
    finally:
        done.set()
