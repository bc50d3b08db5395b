"""The pages that benchmarks write to `results/`."""

import platform
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from benchmarks.digest import digest, running_script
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
    return f"{gains.mean():+.2f} ± {half_width(gains):.2f}"


def half_width(values: np.ndarray) -> float:
    """Of the 95% interval of their mean."""
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def write_page(name: str | Path | None, title: str, *paragraphs: str, code: str = "") -> None:
    """Print the page and write it, with the running command, the hardware and the code's digest."""
    script, words = running_script(), ["DATA" if Path(w).is_dir() else w for w in sys.argv[1:]]
    command = shlex.join(["python", "-m", script.removesuffix(".__main__"), *words])
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    machine = (
        f"{torch.cpu.get_capabilities()['cpu_name']} ({platform.machine()}){gpu}, threads: "
        f"{torch.get_num_threads()}, PyTorch {torch.__version__}. Code: {code or digest(script)}."
    )
    page = "\n\n".join([f"# {title}", f"    {command}", machine, *paragraphs]) + "\n"
    print(page)
    if name is not None:
        with atomic_path(name if isinstance(name, Path) else RESULTS / f"{name}.md") as scratch:
            scratch.write_text(page, encoding="utf-8")
