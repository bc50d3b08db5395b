"""What a cell needs before it is run. All but the sizes of the data are rough estimates."""

from collections.abc import Sequence

from benchmarks.pages import markdown
from benchmarks.published.runs import SMALL_PRETRAINING, Plan
from benchmarks.published.tables import SIZES, Cell

_PASSES_AN_HOUR = 2e6  # of an image through the small network and back, on 2 cores
_TRAINING_SHARE = {"cifar10": 5 / 6, "cifar100": 5 / 6, "tiny-imagenet": 10 / 11, "cub": 0.5}
_BASE_SHARE = 0.62  # of the images, in the few-shot splits
_STEP_COST = 3  # A step also replays exemplars, runs the previous network and is evaluated.
_OVERHEAD_GB = 3.0


def passes(cell: Cell, plan: Plan) -> float:
    """Of an image through the network and back, for the first method of a cell."""
    (classes, images), training = SIZES[cell.dataset], plan.training(cell)
    images = round(images * _TRAINING_SHARE.get(cell.dataset, _BASE_SHARE))
    if cell.task == "incremental":
        base = plan.split(cell)[0] / classes
        return images * (
            base * training.base.epochs + (1 - base) * training.step.epochs * _STEP_COST
        )
    if cell.task == "classification":
        return images * training.schedule.epochs
    images = min(images, SMALL_PRETRAINING) if plan.recipe == "small" else images
    return 0 if cell.task == "zeroshot" else images * training.epochs


def listing(cells: Sequence[Cell], plan: Plan) -> str:
    rows = []
    for cell in cells:
        (classes, images), size, work = SIZES[cell.dataset], plan.size(cell), passes(cell, plan)
        hours = (
            f"{max(0.1, work / _PASSES_AN_HOUR):.1f}" if plan.recipe == "small" else "needs a GPU"
        )
        data = f"{cell.dataset}: {classes} classes, {images:,} images at {size} px"
        memory = _OVERHEAD_GB + images * (3 * size**2 + 4 * 1024) / 1e9
        rows.append([str(cell), data, f"{work / 1e6:.1f}", hours, f"{memory:.0f}"])
    heading = ["Cell", "Data", "Million image passes", "Hours on 2 cores", "GB of memory"]
    note = "Times and memory are estimates. Cells with the same base images share most of the time."
    return f"{markdown(heading, rows)}\n\n{note}"
