"""The pages that benchmarks write to `results/`."""

import platform
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from benchmarks.catalogue import QUESTIONS
from hdfa_plugins._support.atomic import atomic_path, one_writer

RESULTS = Path(__file__).parent / "results"


def _commit() -> str:
    """The checkout's commit, and whether its code has been edited since."""

    def git(*words: str) -> str:
        return subprocess.check_output(
            ["git", *words], cwd=Path(__file__).parents[1], text=True
        ).strip()

    try:
        edited = git("status", "--porcelain", "--", "*.py", "*.safetensors")
        return git("rev-parse", "--short", "HEAD") + " with uncommitted changes" * bool(edited)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


COMMIT = _commit()  # taken at the start, since a long run may outlast it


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


def machine() -> str:
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return (
        f"{torch.cpu.get_capabilities()['cpu_name']} ({platform.machine()}){gpu}, threads: "
        f"{torch.get_num_threads()}, PyTorch {torch.__version__}"
    )


def section(title: str, *paragraphs: str, origin: str = "") -> str:
    """A page's section in Markdown: its title, how it was measured, and the `paragraphs`.

    It names the running command, this machine and this commit. A section that gathers several runs
    passes their machines and commits as `origin`, in place of the last two.
    """
    spec = sys.modules["__main__"].__spec__
    script = spec.name.removesuffix(".__main__") if spec else ""
    words = ["DATA" if Path(word).is_dir() else word for word in sys.argv[1:]]
    command = shlex.join(["python", "-m", script, *words])
    origin = origin or f"{machine()}. Commit {COMMIT}."
    return "\n\n".join([f"## {title}", f"    {command}", origin, *paragraphs]) + "\n"


def write_section(page: str | None, title: str, *paragraphs: str, origin: str = "") -> None:
    """Print a section, and put it on the `page`, in place of any that has its title."""
    print(text := section(title, *paragraphs, origin=origin))
    if page is not None:
        with one_writer(path := RESULTS / f"{page}.md"), atomic_path(path) as scratch:
            kept = sections_of(path) if path.exists() else {}
            parts = [f"# {QUESTIONS[page]}\n", *(kept | {title: text}).values()]
            scratch.write_text("\n".join(parts), encoding="utf-8")


def sections_of(page: Path) -> dict[str, str]:
    """By their titles."""
    _, *parts = page.read_text(encoding="utf-8").split("\n## ")
    return {part.partition("\n")[0]: f"## {part}" for part in parts}
