"""A published table, run cell by cell and set beside the paper's figures."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.elsewhere import classification_run
from benchmarks.finished import once
from benchmarks.pages import half_width
from benchmarks.published import cost, datasets, runs, tables
from benchmarks.published.tables import Cell
from hdfa_plugins.experiments.episodic import comparison as episodes
from hdfa_plugins.experiments.episodic import zero_shot
from hdfa_plugins.experiments.fingerprints import file_digest
from hdfa_plugins.experiments.incremental import methods as incremental_methods
from hdfa_plugins.experiments.results import check_methods

_METHODS = {
    "incremental": tuple(incremental_methods.METHODS),
    "fewshot": episodes.METHODS,
    "openset": episodes.METHODS,
    "zeroshot": zero_shot.METHODS,
    "classification": classification_run.METHODS,
}


class Row(NamedTuple):
    cell: Cell
    method: str
    metric: str
    ours: float
    ci95: float | None
    published: float | None
    differences: list[str]


def choose_cells(table: str, recipe: str, only: Sequence[str]) -> list[Cell]:
    """The cells that have every word of `only`."""
    cells = tables.TABLES[table].cells
    if recipe == "small":
        # With one backbone for all, the second few-shot table would repeat the first.
        cells = [c for c in cells if (c.task, c.backbone) != ("fewshot", "resnet18")]
        cells = [c for c in cells if c != tables.FROZEN_VIT]
    words = {word.lower() for word in only}
    if chosen := [cell for cell in cells if words <= set(str(cell).lower().split())]:
        return chosen
    raise ValueError(
        f"No cell has {' and '.join(only)}. The cells are: {'; '.join(map(str, cells))}."
    )


def compare(
    table: str,
    plan: runs.Plan,
    only: Sequence[str] = (),
    methods: Sequence[str] = (),
    seeds: int = 1,
) -> list[Row]:
    """Over several `seeds`, from the plan's on, an interval is that of their mean."""
    cells = choose_cells(table, plan.recipe, only)
    methods = methods or tables.TABLES[table].methods
    for cell in cells:
        check_methods(methods, _METHODS[cell.task])
    if plan.weights:
        _check_one_network(cells)
    plans = (replace(plan, seed=plan.seed + k) for k in range(seeds))
    found = ([row for cell in cells for row in _rows(table, own, cell, methods)] for own in plans)
    return [_mean(same) for same in zip(*found, strict=True)]


def _check_one_network(cells: Sequence[Cell]) -> None:
    """A network that has learned one cell's base classes may have seen another's test classes."""
    if any(c.task in ("zeroshot", "classification") or c == tables.FROZEN_VIT for c in cells):
        raise ValueError("--weights is for the cells that train a network on base classes.")
    if len(bases := {(c.dataset, c.numbers.get("B"), c.backbone) for c in cells}) > 1:
        raise ValueError(
            f"--weights is one network, and these cells need {len(bases)} different ones. Choose "
            "cells with the same base classes, by --only."
        )


def _mean(rows: Sequence[Row]) -> Row:
    values = np.array([row.ours for row in rows])
    return rows[0]._replace(ours=values.mean(), ci95=half_width(values)) if rows[1:] else rows[0]


def _rows(table: str, plan: runs.Plan, cell: Cell, methods: Sequence[str]) -> Iterator[Row]:
    common = [tables.TRIAL] * plan.trial + plan.data_differences(cell)

    def row(method: str, metric: str, ours: float, ci95: float | None, theirs: float | None) -> Row:
        notes = common + tables.differences(table, cell, plan.recipe, method)
        return Row(cell, method, metric, ours, ci95, theirs, notes)

    published = partial(_published, cell)
    if table != "cost":
        for method in methods:
            scores = _scores(plan, cell, method, timed=False)
            for metric in (m for m in tables.metrics(cell) if scores[m] is not None):
                ci95 = scores.get("ci95" if metric == "accuracy" else f"{metric}_ci95")
                yield row(method, metric, scores[metric], ci95, published(method, metric))
        return
    baseline, seconds = tables.COST_BASELINE, "iteration_seconds"
    costs = {m: _scores(plan, cell, m, timed=True) for m in dict.fromkeys([baseline, *methods])}
    for method, scores in costs.items():
        for metric in (seconds, "memory_mb"):
            yield row(method, metric, scores[metric], None, published(method, metric))
        if method != baseline:
            theirs = published(method, seconds)
            theirs = theirs and theirs / tables.figures()[cell, baseline, seconds]
            ratio = scores[seconds] / costs[baseline][seconds]
            yield row(method, "time_over_baseline", ratio, None, theirs)


def _published(cell: Cell, method: str, metric: str) -> float | None:
    return tables.figures().get((cell, method, metric))


def _scores(plan: runs.Plan, cell: Cell, method: str, timed: bool) -> dict[str, float]:
    print(f"{cell}: {method}", file=sys.stderr, flush=True)
    how = (plan.recipe, plan.trial, plan.seed, plan.device, plan.size(cell), plan.training(cell))
    data = datasets.identity(plan.data(cell)) + (file_digest(plan.weights) if plan.weights else "")
    work = partial(cost.measure if timed else runs.run, plan, cell, method)
    return once((cell, method, timed, *how), work, data, plan.cache)


def markdown(rows: Sequence[Row]) -> str:
    """The table, and under it a numbered note for each way in which the protocols differ."""
    notes = list(dict.fromkeys(note for row in rows for note in row.differences))
    lines = [("Cell", "Method", "Metric", "Ours", "Published", "Protocol")]
    for row in rows:
        ours = _number(row.ours) + (f" ± {row.ci95:.2f}" if row.ci95 is not None else "")
        marks = ", ".join(str(n) for n, note in enumerate(notes, 1) if note in row.differences)
        name = " ".join(filter(None, row.cell[:3]))
        metric = tables.NAMES.get(row.metric, row.metric.replace("_", " "))
        theirs = "" if row.published is None else f"{_number(row.published)} ({row.cell.backbone})"
        method = tables.NAMES.get(row.method, row.method)
        lines.append((name, method, metric, ours, theirs, f"DIFFERS: {marks}"))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    heading, *body = ("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
    rule = "|" + "|".join("-" * (width + 2) for width in widths) + "|"
    numbered = [f"{number}. {note}" for number, note in enumerate(notes, 1)]
    ending = ["", "The protocols differ, so these figures do not reproduce the paper's:", ""]
    return "\n".join([heading, rule, *body, *ending, *numbered])


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 1 else f"{value:.2f}" if value <= 100 else f"{value:,.0f}"
