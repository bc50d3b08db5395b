"""The page of published cells: the best figure, the paper's and each of our runs, cell by cell."""

from collections.abc import Iterator, Sequence
from decimal import ROUND_HALF_UP, Decimal
from typing import NamedTuple

from benchmarks import pages
from benchmarks.published import tables
from benchmarks.published.tables import FROZEN_VIT, NAMES, TABLES, Cell
from benchmarks.record import Record, Scores
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.experiments.variants import VARIANTS

TITLES = {
    "incremental": "Classes that keep arriving",
    "further": "Protocols of other papers",
    "fewshot": "Few-shot episodes",
    "openset": "Open-set episodes",
    "zeroshot": "Zero-shot",
    "classification": "Ordinary classification",
}
_INTRODUCTION = (
    "The paper is Yu et al., *Hyperbolic Dual Feature Augmentation for Open-Environment*. Where we "
    "found a higher published figure, its row comes first. Our rows are of the whole data, with "
    "the seed 0. ± is a 95% interval over 2,000 episodes, which all methods share. On 10,000 test "
    "images it is about ± 1. The [recipes](../../docs/benchmarks.md#recipes) [differ from the "
    "papers' protocols](../../docs/benchmarks.md#where-the-protocols-differ), so a published "
    "figure is a landmark, and only our own rows compare like with like.",
    "A *given* network was trained on an H100 by a prototype of the recipe, and stored in 8 bits. "
    "The prototype also blended pairs of images as virtual classes, for 50 base classes. `small` "
    "is six convolutions at 32 px, with a schedule for a CPU. Its rows from commit 9d933b5 predate "
    "its virtual classes.",
    "In episodes, all methods share a recipe's features. Those of `strong` and `small` join "
    "several layers and views. They were chosen for our default, and `protonet` and `logistic`, "
    "which do not whiten them, may do better on the last layer alone.",
    "B50-S5 means 50 base classes, and the rest in 5 steps. E0 means no exemplars, and K5 means 5 "
    "samples of each later class. The memory gives the exemplars a class, the networks that "
    "answer, and all that is kept for a class, with its share of any second network.",
)


class Run(NamedTuple):
    cell: Cell
    method: str
    recipe: str
    given: bool = False  # whether it starts from a trained network

    def __str__(self) -> str:
        return f"{self.cell}: {self.method}, {self.recipe}-recipe" + ", given" * self.given

    @property
    def scale(self) -> str:
        return "small" if self.recipe == "small" else "given" if self.given else "full"

    @property
    def network(self) -> str:
        if self.recipe == "small":
            return "`small`"
        how = "frozen" if self.cell == FROZEN_VIT else f"`{self.recipe}`"
        return f"{'given ' * self.given}{self.cell.backbone}, {how}"

    def memory(self, scores: Scores) -> str:
        exemplars = self.cell.numbers.get("E", Settings().exemplars) * (self.method in VARIANTS)
        networks = (
            "2 networks" if self.method == "hdfa" and self.cell != FROZEN_VIT else "1 network"
        )
        size = scores["bytes_per_class"][0] / 1e3
        return f"{exemplars or 'no'} exemplars; {networks}; {size:,.0f} kB"


def write(record: Record, runs: Sequence[Run]) -> None:
    scores = record.scores()
    found = {run: scores[str(run)] for run in runs if str(run) in scores}
    sections = [_section(table, found) for table in TITLES]
    title = "Beside the published tables"
    pages.write_section("published", title, *_INTRODUCTION, *sections, origin=record.origin())


def _section(table: str, found: dict[Run, Scores]) -> str:
    cells = TABLES[table].cells
    every = dict.fromkeys(metric for cell in cells for metric in tables.metrics(cell))
    metrics = [metric for metric in every if metric != "bytes_per_class"]
    remembers, rows, unrun = "bytes_per_class" in every, [], []
    for cell in cells:
        name = " ".join(filter(None, cell[1:3]))
        for method, network, memory, seeds, figures in _entries(cell, found):
            described = [method, network, *[memory] * remembers, seeds]
            rows.append([name, *described, *(figures.get(metric, "") for metric in metrics)])
        if not any(run.cell == cell for run in found):
            unrun.append(f"{name} ({cell.backbone})")
    names = (NAMES.get(metric, metric.replace("_", " ")) for metric in metrics)
    heading = ["Cell", "Method", "Network", *["Memory"] * remembers, "Seeds"]
    heading += [name[0].upper() + name[1:] for name in names]
    ending = [f"We have not run {', '.join(unrun)}."] if unrun else []
    return "\n\n".join([f"### {TITLES[table]}", pages.markdown(heading, rows), *ending])


def _entries(
    cell: Cell, found: dict[Run, Scores]
) -> Iterator[tuple[str, str, str, str, dict[str, str]]]:
    """A row's method, network, memory and seeds, and its figures by their metrics."""
    for (own, rival), best in tables.best_figures().items():
        if own == cell:
            yield *rival, "", {metric: rounded(value) for metric, value in best.items()}
    ours = {run: scores for run, scores in found.items() if run.cell == cell}
    for method in dict.fromkeys(["paper", *(run.method for run in ours)]):
        printed = {
            m: rounded(v)
            for (c, own, m), v in tables.figures().items()
            if (c, own) == (cell, method)
        }
        if printed:
            yield f"Published: {_name(method)}", cell.backbone, "20 exemplars", "", printed
    for run, scores in ours.items():
        memory = run.memory(scores) if "bytes_per_class" in scores else ""
        figures = {m: f"{v:.1f}" + (f" ± {h:.1f}" if h else "") for m, (v, h) in scores.items()}
        yield _name(run.method), run.network, memory, "1", figures


def _name(method: str) -> str:
    return NAMES.get(method, f"`{method}`")


def rounded(published: float) -> str:
    """To one decimal, as a reader would round it. In binary, 35.15 is just below the half."""
    return str(Decimal(str(published)).quantize(Decimal("0.1"), ROUND_HALF_UP))
