"""Run the published cells, and write them all on one page.

--scale small takes the recipe for a CPU. --scale full takes the strong recipe from pixels, on a
GPU. --scale given starts the full-scale recipes from the trained networks in DATA.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.inputs import UNPACKED, arguments, cifar_images, network_weights
from benchmarks.parallel import in_parallel
from benchmarks.published.comparison import compare
from benchmarks.published.page import Run, write
from benchmarks.published.runs import Plan
from benchmarks.published.tables import FROZEN_VIT, TABLES, Cell
from benchmarks.record import Record, Scores, words
from hdfa_plugins._support.atomic import one_writer
from hdfa_plugins.cli.options import parse_device
from hdfa_plugins.experiments.variants import LADDER

_EPISODIC = ("hdfa", "paper", "whitened", "logistic", "protonet")
METHODS = {
    "incremental": ("hdfa", "paper", "gaussian"),
    "further": ("hdfa", "gaussian"),
    "fewshot": _EPISODIC,
    "openset": _EPISODIC,
    "classification": TABLES["classification"].methods,
}
DATA_SETS = ("cifar100", "cifar-fs", "fc100", "tiny-imagenet", "mini-imagenet", "cifar10")
ABLATED = ("incremental tiny-imagenet B100-S5", "fewshot mini-imagenet")
# The trained networks in DATA, by the recipe, the data set and the number of base classes.
NETWORKS = {
    ("paper", "cifar100", 50): "cifar100-b50-adam",
    ("strong", "cifar100", 50): "cifar100-b50-strong",
    ("strong", "cifar100", 10): "cifar100-b10-strong",
    ("paper", "cifar-fs", None): "cifar-fs-strong",
    ("strong", "cifar-fs", None): "cifar-fs-strong",
}
_PLAN = Plan("small", UNPACKED, Path(".cache/runs"))


def every_run() -> Iterator[tuple[str, Run]]:
    """Each with the name of its table."""
    for table, methods in METHODS.items():
        for cell in (cell for cell in TABLES[table].cells if _is_run(cell)):
            own = (*methods, "ranpac") if cell == FROZEN_VIT else methods
            # In a few-shot cell (K samples a class), Gaussians cannot estimate the new classes'
            # covariances, so the baselines that use only class means run too.
            if "K" in cell.numbers:
                own = (*own, "ncm", "teen")
            for recipe in ("strong", "paper"):
                if cell != FROZEN_VIT and _network(recipe, cell):
                    yield from ((table, Run(cell, method, recipe, True)) for method in own)
            yield from ((table, Run(cell, method, "strong")) for method in own)
            if cell != FROZEN_VIT:
                own = (*own, *LADDER[:-1]) if str(cell).startswith(ABLATED) else own
                yield from ((table, Run(cell, method, "small")) for method in own)


def _is_run(cell: Cell) -> bool:
    """The second few-shot table enlarges small images to 224 px, and adds nothing to the first."""
    return cell.dataset in DATA_SETS and (cell.task, cell.backbone) != ("fewshot", "resnet18")


def _network(recipe: str, cell: Cell) -> str | None:
    return NETWORKS.get((recipe, cell.dataset, cell.numbers.get("B")))


def measure(data: Path, table: str, run: Run) -> Scores:
    """Each metric's value, and half the width of its 95% interval."""
    with one_writer(UNPACKED):
        _lay_out(data, run.cell.dataset)
        name = _network(run.recipe, run.cell) if run.given else None
        weights = network_weights(data, name) if name else None
    plan = replace(_PLAN, recipe=run.recipe, weights=weights, device=str(parse_device(None)))
    rows = compare(table, plan, str(run.cell).split(), [run.method])
    return {row.metric: [row.ours, row.ci95] for row in rows}


def _lay_out(data: Path, name: str) -> None:
    """CIFAR-FS and FC100 are CIFAR-100's images, in folders by their split of the classes."""
    if name not in ("cifar100", "cifar-fs", "fc100") or (UNPACKED / name).exists():
        return
    images = cifar_images(data).resolve()
    if name != "cifar100":
        split = json.loads((data / "splits" / f"{name}.json").read_text())
        scratch = UNPACKED / f"{name}.part"
        for part in ("train", "val", "test"):
            for file in (f for label in split[part] for f in images.glob(f"*/{label}/*")):
                link = scratch / part / file.parent.name / f"{file.parts[-3]}-{file.name}"
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.hardlink_to(file)
        scratch.rename(UNPACKED / name)


def _record(data: Path, table: str, run: Run, again: bool) -> None:
    """The page is written after each run, so that a kill leaves it true."""
    record = Record("published")
    record.measure({str(run): partial(measure, data, table, run)}, "", again)
    write(record, [run for _, run in every_run()])


def main() -> None:
    args = arguments(__doc__, scale="small", only="", again=False, jobs=1)
    wanted = [words(choice) for choice in args.only.split() or [""]]
    chosen = [
        (args.data, table, run, args.again)
        for table, run in every_run()
        if run.scale == args.scale and any(own <= words(str(run)) for own in wanted)
    ]
    if not chosen:
        raise SystemExit(
            f"No run has the scale {args.scale!r} and the words {args.only!r}. The scales are "
            "small, given and full, and the words are like cifar100,B50-S5."
        )
    # Runs with one base network wait for it in turn, so those of different cells come first.
    chosen.sort(key=lambda job: job[2].method != "hdfa")
    in_parallel(_record, chosen, args.jobs)


if __name__ == "__main__":
    main()
