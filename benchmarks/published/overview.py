"""Every published cell on one page. Those that DATA and two cores allow are run."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import pages
from benchmarks.inputs import UNPACKED, arguments, cifar_images
from benchmarks.published.comparison import compare
from benchmarks.published.runs import Plan
from benchmarks.published.tables import NAMES, TABLES, Cell, differences, figures
from benchmarks.record import Record, Scores

_EPISODIC = ("hdfa", "paper", "whitened", "protonet")
METHODS = {"incremental": ("hdfa", "paper", "gaussian"), "fewshot": _EPISODIC, "openset": _EPISODIC}
DATA_SETS = ("cifar100", "cifar-fs", "fc100")
TITLES = {
    "incremental": "Classes that keep arriving",
    "fewshot": "Few-shot episodes",
    "openset": "Open-set episodes",
    "zeroshot": "Zero-shot",
    "classification": "Ordinary classification",
}
_OURS_ALONE = {"incremental": ("ece", "bytes_per_class")}
_PLAN = Plan("small", UNPACKED, Path(".cache/runs"), download=False)


def why_not(cell: Cell) -> str:
    if cell.dataset not in DATA_SETS:
        return "its images are not in DATA"
    return (
        "its backbone needs a GPU" if (cell.task, cell.backbone) == ("fewshot", "resnet18") else ""
    )


def runs() -> Iterator[tuple[Cell, str]]:
    for task, methods in METHODS.items():
        cells = (cell for cell in TABLES[task].cells if not why_not(cell))
        yield from ((cell, method) for cell in cells for method in methods)


def measure(data: Path, cell: Cell, method: str) -> Scores:
    """Each metric's value, and half the width of its 95% interval."""
    _lay_out(data, cell.dataset)
    rows = compare(cell.task, _PLAN, str(cell).split(), [method])
    return {row.metric: [row.ours, row.ci95] for row in rows}


def _lay_out(data: Path, name: str) -> None:
    """CIFAR-FS and FC100 are CIFAR-100's images, in folders by their split of the classes."""
    images = cifar_images(data).resolve()
    if not (UNPACKED / name).exists():
        split, scratch = json.loads((data / "splits" / f"{name}.json").read_text()), f"{name}.part"
        for part in ("train", "val", "test"):
            for file in (f for label in split[part] for f in images.glob(f"*/{label}/*")):
                link = (
                    UNPACKED / scratch / part / file.parent.name / f"{file.parts[-3]}-{file.name}"
                )
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.hardlink_to(file)
        (UNPACKED / scratch).rename(UNPACKED / name)


def section(task: str, found: dict[str, Scores]) -> str:
    methods, rows = METHODS.get(task, ("hdfa", "paper")), []

    def ours(cell: Cell, method: str, metric: str) -> str:
        if (scores := found.get(f"{cell}: {method}")) is None:
            return "not run"
        value, half = scores[metric]
        text = f"{value / 1e3:,.0f}" if metric == "bytes_per_class" else f"{value:.1f}"
        return text + (f" ± {half:.1f}" if half else "")

    for cell in TABLES[task].cells:
        theirs = {m: v for (c, method, m), v in figures().items() if (c, method) == (cell, "paper")}
        metrics = [m for m in theirs if m not in ("iteration_seconds", "memory_mb")]
        for metric in [*metrics, *(() if why_not(cell) else _OURS_ALONE.get(task, ()))]:
            name = {"bytes_per_class": "kB a class", **NAMES}.get(metric, metric.replace("_", " "))
            published = f"{theirs[metric]:.1f} ({cell.backbone})" if metric in theirs else ""
            cells = [ours(cell, method, metric) for method in methods]
            cells[0] += f": {why_not(cell)}" * bool(why_not(cell))
            rows.append([" ".join(filter(None, cell[1:3])), name, published, *cells])
    heading = ["Cell", "Metric", "Published", *(NAMES.get(m, f"`{m}`") for m in methods)]
    cell = TABLES[task].cells[0]
    notes = differences(task, cell, "small", "gaussian") if task in METHODS else []
    return "\n\n".join([f"## {TITLES[task]}", pages.markdown(heading, rows), *notes])


def main() -> None:
    args, record = arguments(__doc__, only="", again=False), Record("published")
    jobs = {
        f"{cell}: {method}": partial(measure, args.data, cell, method) for cell, method in runs()
    }
    record.measure(jobs, args.only, args.again)
    pages.write_page(
        "published",
        "Beside the paper's tables",
        "The published figures are from Yu et al., *Hyperbolic Dual Feature Augmentation for "
        "Open-Environment*. Ours are from the `small` recipe on the whole data, with one seed. The "
        "protocols differ as each section says, so they neither reproduce nor refute the paper's. "
        "± is a 95% interval over 2,000 episodes. On CIFAR-100's 10,000 test images it is about "
        "± 1. The paper's ablation and cost tables have commands, and have not been run.",
        *(section(task, record.scores()) for task in TITLES),
        origin=record.origin(),
    )


if __name__ == "__main__":
    main()
