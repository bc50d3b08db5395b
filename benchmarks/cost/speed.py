"""Time the jobs and the core's operations against their baselines, on a CPU. Needs no data."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from benchmarks.cost import jobs, straightforward
from benchmarks.cost.timing import CELLS, HEADING, Cost, beside, measure, uses_cpu_time, within
from benchmarks.cost.workloads import DIM, Episodes, both_ways, loss_step
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_section
from hdfa_plugins._support.messages import import_learn2learn, progress
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.geometry import pairwise_distance


def job_rows() -> Iterator[list[str]]:
    small, middle, large = measure(*(jobs.fit("cpu", n) for n in (250, 1000, 4000)), rounds=3)
    yield beside("Fit 1,000 classes of 20 × 128", middle, "250 classes", small)
    yield beside("Fit 4,000 classes of 20 × 128", large, "1,000 classes", middle)
    layer = partial(nn.Linear(jobs.WIDTH, jobs.CLASSES), torch.randn(1, jobs.WIDTH))
    ours, linear = measure(jobs.answer("cpu"), within(torch.no_grad, layer), rounds=15, burst=40)
    yield beside("One answer among 1,000", ours, "a linear layer", linear)
    protonet = jobs.episode(
        "cpu", head=import_learn2learn("nn", "ProtoNet").PrototypicalClassifier()
    )
    steps = jobs.episode("cpu"), jobs.episode("cpu", (jobs.BATCH,)), protonet
    one, batch, theirs = measure(*steps, rounds=15, burst=10)
    yield beside("A 5-way 5-shot episode with its gradient", one, "ProtoNet's head", theirs)
    yield beside("8 such episodes as a batch", batch, "8 calls of", theirs, jobs.BATCH)


def distance_rows() -> Iterator[list[str]]:
    work = "Pairwise distance, 512 × 1000 × 512"
    x, w = (torch.randn(count, DIM) / DIM**0.5 for count in (512, 1000))
    steps = both_ways(pairwise_distance, x, w), both_ways(lambda x, w: x @ w.mT, x, w)
    ours, product = measure(*steps, rounds=15, burst=4)
    yield beside(work, ours, "the matrix product", product)
    # All rows at once would take geoopt 1 GB for each temporary.
    broadcast = partial(straightforward.distances, kappa=torch.ones(()))
    (quarter,) = measure(both_ways(broadcast, x[:128], w), rounds=4)
    yield beside(
        work, ours, "geoopt, 4 calls of 128 rows", Cost([sum(quarter.times)], quarter.peak)
    )


def episode_rows() -> Iterator[list[str]]:
    for shots in (1, 5):
        episodes = Episodes(shots)
        single = within(straightforward.installed, partial(episodes.step, 0))
        ours, theirs = measure(episodes.step, single, rounds=5, burst=2)
        work = f"Meta-training the paper's ODEs, 8 episodes, 5-way {shots}-shot"
        yield beside(work, ours, "geoopt, 8 calls of", theirs, len(episodes.support))


def loss_rows() -> Iterator[list[str]]:
    for learned, what in [(False, "weights"), (True, "weights and distributions")]:
        steps = [loss_step(kind, 200, learned=learned) for kind in ("geodesic", "paper", "sampled")]
        *closed, sampled = measure(*steps, rounds=5, burst=2)
        for kind, ours in zip(("Geodesic", "Paper"), closed, strict=True):
            yield beside(
                f"{kind} loss, 200 classes, gradient for {what}", ours, "50 draws", sampled
            )


def main() -> None:
    arguments(__doc__, data=False)
    torch.manual_seed(0)
    settings, sections = Settings(), (job_rows, distance_rows, episode_rows, loss_rows)
    write_section(
        "speed",
        "Speed on a CPU",
        f"{CELLS} Times are {'CPU' if uses_cpu_time() else 'elapsed'} times, in float32. From the "
        "episodes on, each row is forward and backward, in 512 dimensions. The losses have rank "
        f"{settings.rank} and {settings.rivals} rivals, and bind their classes anew in each step. "
        "The geoopt baseline is the method as its equations read, with full covariances and one "
        "episode at a time. The draws are this library's own sampled loss.",
        markdown(HEADING, [row for section in progress(sections, "Timing") for row in section()]),
    )


if __name__ == "__main__":
    main()
