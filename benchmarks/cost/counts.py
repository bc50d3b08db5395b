"""Count the launches, the host synchronisations and the memory of each job. Needs no data."""

import torch

from benchmarks.cost.counting import Counts, count
from benchmarks.cost.jobs import JOBS
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_section


def measure() -> dict[str, Counts]:
    torch.manual_seed(0)
    return {name: count(prepare) for name, prepare in JOBS.items()}


def main() -> None:
    arguments(__doc__, data=False)
    rows = [
        [name, f"{own.launches:,}", f"{own.synchronisations:,}", f"{own.peak_bytes / 1e6:.1f}"]
        for name, own in measure().items()
    ]
    write_section(
        "speed",
        "What each job asks of a GPU",
        "The jobs run with default settings on an emulated device, with kernels but without "
        "graphs. Views launch nothing, and a solver counts as the loop that cuSOLVER makes of it. "
        "At a synchronisation the host would wait for the device: it reads a value, the size of a "
        "result or a solver's status, or makes a blocking copy. Memory is the most that the job's "
        "own tensors hold at once. Episodes have 512 dimensions and 15 queries a class. A plugin "
        "step is Avalanche's whole iteration, for a network of two layers, 60 classes and 64 new "
        "samples. The first eight steps of an experience synchronise once or twice more, to read "
        "the labels.",
        markdown(["Job", "Launches", "Host synchronisations", "Peak memory, MB"], rows),
    )


if __name__ == "__main__":
    main()
