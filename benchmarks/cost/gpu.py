"""Time the jobs and the kernels on a GPU, beside eager PyTorch and geoopt. Needs no data."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from geoopt.manifolds.stereographic import math as ball
from torch import Tensor

from benchmarks.cost import straightforward
from benchmarks.cost.jobs import JOBS
from benchmarks.cost.timing import CELLS, HEADING, Cost, beside, measure, within
from benchmarks.cost.workloads import DIM, Episodes, Step, both_ways, forward_steps, loss_step
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_section
from hdfa_plugins._support.cuda_graphs import GraphedGradients
from hdfa_plugins._support.messages import progress
from hdfa_plugins.geometry import expmap0, logmap0, mobius_add, pairwise_distance, use_backend

_WARM_UP = 4  # calls, after which a graph has been captured


def in_pytorch(step: Step) -> Step:
    return within(partial(use_backend, "torch"), step)


def timed(device: str, *steps: Step) -> list[Cost]:
    for step in steps * _WARM_UP:
        step()
    return measure(*steps, rounds=5, burst=3, device=device)


def job_rows(device: str) -> Iterator[list[str]]:
    for name, prepare in progress(JOBS.items(), "Jobs"):
        plain = prepare(device, cuda_graph=False)
        default, kernels, eager = timed(device, prepare(device), plain, in_pytorch(plain))
        yield beside(f"{name}, by default", default, "eager PyTorch", eager)
        yield beside(f"{name}, without graphs", kernels, "eager PyTorch", eager)
    episodes, work = Episodes(5, device), "Meta-training the paper's ODEs, 8 episodes, as a graph"
    graph = GraphedGradients(episodes.loss, episodes.parameters)
    single = within(straightforward.installed, partial(episodes.step, 0))
    step = partial(graph, episodes.support, episodes.queries)
    ours, eager, theirs = timed(device, step, in_pytorch(episodes.step), in_pytorch(single))
    yield beside(work, ours, "eager PyTorch", eager)
    yield beside(work, ours, "geoopt, 8 calls of", theirs, len(episodes.support))


def kernel_rows(device: str) -> Iterator[list[str]]:
    x, y = (torch.randn(2**14, DIM, device=device) / (2 * DIM**0.5) for _ in range(2))
    k = x.new_tensor(-1.0)
    maps: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor], list[Tensor]]] = {
        "Pairwise distance, 512 × 1000 × 512": (
            pairwise_distance,
            partial(straightforward.distances, kappa=-k),
            [x[:512], y[:1000]],
        ),
        "exp₀, 16,384 × 512": (expmap0, partial(ball.expmap0, k=k), [x]),
        "log₀, 16,384 × 512": (logmap0, partial(ball.logmap0, k=k), [x]),
        "Möbius addition, 16,384 × 512": (mobius_add, partial(ball.mobius_add, k=k), [x, y]),
    }
    for name, (own, geoopts, inputs) in maps.items():
        step = both_ways(own, *inputs)
        ours, eager, theirs = timed(device, step, in_pytorch(step), both_ways(geoopts, *inputs))
        yield beside(name, ours, "eager PyTorch", eager)
        yield beside(name, ours, "geoopt", theirs)
    steps = {
        f"The {own} loss, 200 classes": loss_step(own, 200, device) for own in ("geodesic", "paper")
    }
    for name, step in (steps | forward_steps(device)).items():
        ours, eager = timed(device, step, in_pytorch(step))
        yield beside(name, ours, "eager PyTorch", eager)


def main() -> None:
    arguments(__doc__, data=False)
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no CUDA GPU. For a CPU, run benchmarks.cost.speed.")
    torch.manual_seed(0)
    write_section(
        "speed",
        f"Speed on an {torch.cuda.get_device_name()}",
        f"{CELLS} A graph's own memory is not counted. The jobs are those counted above. Kernels "
        "run forward and backward, unless their row says otherwise.",
        markdown(HEADING, list(job_rows("cuda"))),
        markdown(HEADING, list(kernel_rows("cuda"))),
    )


if __name__ == "__main__":
    main()
