"""The pages that benchmarks write to `results/`."""

import platform
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from hdfa_plugins._support.atomic import atomic_path

RESULTS = Path(__file__).parent / "results"


def markdown(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heading, ["---"] + ["---:"] * (len(heading) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def spread(values: Iterable[float], digits: int = 1) -> str:
    """The mean and the standard deviation."""
    array = np.array(list(values), dtype=float)
    deviation = f" ± {array.std(ddof=1):.{digits}f}" if len(array) > 1 else ""
    return f"{array.mean():.{digits}f}{deviation}"


def paired(gains: np.ndarray) -> str:
    """The mean of paired differences, one a seed, and half the width of its 95% interval."""
    half = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    return f"{gains.mean():+.2f} ± {half:.2f}"


def write_page(path: Path | None, title: str, *paragraphs: str) -> None:
    """Print the page and write it, with the command that is running and the hardware."""
    script = Path(sys.argv[0])
    module = f"{script.parent.name}.{script.stem}".removesuffix(".__main__")
    command = shlex.join(["python", "-m", f"benchmarks.{module}", *sys.argv[1:]])
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    machine = (
        f"{torch.cpu.get_capabilities()['cpu_name']} ({platform.machine()}){gpu}, "
        f"threads: {torch.get_num_threads()}, PyTorch {torch.__version__}."
    )
    page = "\n\n".join([f"# {title}", f"    {command}", machine, *paragraphs]) + "\n"
    print(page)
    if path is not None:
        with atomic_path(path) as scratch:
            scratch.write_text(page, encoding="utf-8")
