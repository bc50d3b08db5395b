"""One method on one cell of a table, by a recipe."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.elsewhere import classification_run
from benchmarks.published import datasets
from benchmarks.published.frozen_vit import run_frozen
from benchmarks.published.tables import FROZEN_VIT, SIZES, Cell
from hdfa_plugins.data import ClassSplit, FeatureSet, ImageSet, ZeroShotSet, load_known
from hdfa_plugins.experiments.dividing import train_test_mask
from hdfa_plugins.experiments.episodic import recipes as episodic_recipes
from hdfa_plugins.experiments.episodic.comparison import run_episodes
from hdfa_plugins.experiments.episodic.zero_shot import run_zero_shot
from hdfa_plugins.experiments.incremental import recipes as incremental_recipes
from hdfa_plugins.experiments.incremental.recipes import run_incremental
from hdfa_plugins.experiments.incremental.streams import Stream, open_stream
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.training import Schedule

SMALL_PRETRAINING = 40_000  # images, which keeps tiered-ImageNet within reach of a CPU


@dataclass(frozen=True)
class Plan:
    """How cells are run. A `trial` takes a step or two of each stage, on a few small images."""

    recipe: str
    root: Path
    cache: Path
    seed: int = 0
    device: str = "cpu"
    download: bool = True
    trial: bool = False
    weights: Path | None = None  # of a backbone that has learned the base classes

    def data(self, cell: Cell) -> Any:
        return _load(self, cell.dataset, cell.task == "zeroshot")

    def backbone(self, cell: Cell) -> str:
        if self.recipe != "small":
            return cell.backbone
        own = cell.task in ("incremental", "classification")
        pretraining = episodic_recipes.RECIPES[self.recipe].pretraining
        return (self.training(cell) if own else pretraining).backbone

    def size(self, cell: Cell) -> int:
        if self.trial:
            return 16 if cell.task in ("fewshot", "openset", "zeroshot") else 8
        if self.recipe == "small":
            return 32
        if cell.task == "zeroshot" or (cell.task, cell.backbone) == ("fewshot", "resnet18"):
            return 224
        if cell.dataset == "tiny-imagenet":
            return 64
        return 32 if cell.dataset.startswith(("cifar", "fc100")) else 84

    def schedule(self, full: Schedule) -> Schedule:
        return replace(full, epochs=1) if self.trial else full

    def training(self, cell: Cell) -> Any:
        """How the network is trained: the task's own recipe, or a pretraining schedule."""
        if cell.task == "incremental":
            stages = incremental_recipes.RECIPES[self.recipe]
            stages = stages.for_classes(SIZES[cell.dataset][0], cell.numbers["B"])
            assert stages.base is not None
            base, step = self.schedule(stages.base), self.schedule(stages.step)
            return replace(stages, base=base, step=step, stretches=not self.trial)
        if cell.task == "classification":
            recipe = classification_run.RECIPES["small" if self.recipe == "small" else "paper"]
            return replace(recipe, schedule=self.schedule(recipe.schedule))
        return self.schedule(episodic_recipes.RECIPES[self.recipe].pretraining.schedule)

    def changes(self) -> dict[str, Any]:
        return {"meta_steps": 2, "meta_batch": 1, "inner_steps": 2} if self.trial else {}

    def episodes(self, cell: Cell) -> dict[str, Any]:
        ways, queries, episodes = (3, 1, 4) if self.trial else (5, 15, 2000)
        shots = int(cell.setting.removesuffix("-shot"))
        return {"ways": ways, "shots": shots, "queries": queries, "episodes": episodes}

    def split(self, cell: Cell) -> tuple[int, int]:
        """The numbers of base classes and of steps."""
        return (6, 2) if self.trial else (cell.numbers["B"], cell.numbers["S"])

    def stream(self, cell: Cell) -> Stream:
        return open_stream(self.data(cell), *self.split(cell), size=self.size(cell))

    def data_differences(self, cell: Cell) -> list[str]:
        data = self.data(cell)
        ours, theirs = (len(data.class_names), len(data.labels)), SIZES[cell.dataset]
        note = "This {} has {} classes and {:,} images; the published one has {} and {:,}."
        notes = [] if ours == theirs or self.trial else [note.format(cell.dataset, *ours, *theirs)]
        if (cell.task, cell.dataset) == ("fewshot", "cub") and data.boxes is None:
            notes.append("This CUB has no bounding boxes, so its images are not cropped.")
        return notes


def run(plan: Plan, cell: Cell, method: str) -> Result:
    methods, data = [method], plan.data(cell)
    common: dict[str, Any] = {"seed": plan.seed, "device": plan.device}
    if cell.task == "classification":
        train = train_test_mask(data.labels, data.is_train, 0, data.class_names)
        samples = (data.decode(plan.size(cell)), data.labels, train, ~train)
        return classification_run.run_classification(
            *samples, plan.training(cell), methods, cache=plan.cache, **common
        )[0]
    common["changes"] = plan.changes()
    if cell.task == "incremental":
        common["changes"] |= {"exemplars": cell.numbers["E"]} if "E" in cell.numbers else {}
        if cell == FROZEN_VIT:
            return run_frozen(data, plan.split(cell), methods, plan.cache, **common)[0]
        common |= {"shots": cell.numbers.get("K"), "weights": plan.weights, "cache": plan.cache}
        return run_incremental(plan.stream(cell), plan.training(cell), methods, **common)[0]
    if cell.task == "zeroshot":
        if plan.recipe != "small":
            imagenet = _imagenet_features(replace(plan, recipe="paper"), cell)
            data = replace(data, features=imagenet.features)
        return run_zero_shot(data, methods=methods, **common)[0]
    # Cells that differ only in their episodes share their features.
    features = _features(plan, cell._replace(task="fewshot", setting=""))
    common |= plan.episodes(cell) | {"open_set": cell.task == "openset", "cache": plan.cache}
    common["brief"] = plan.recipe != "paper"
    return run_episodes(features, class_split(plan, cell), methods=methods, **common)[0]


def class_split(plan: Plan, cell: Cell) -> ClassSplit:
    if (split := plan.data(cell).split) is None:
        raise ValueError(
            f"{plan.root / cell.dataset} has no class split. Put its class folders under train/, "
            "val/ and test/."
        )
    return split


@lru_cache(1)
def _load(plan: Plan, name: str, zero_shot: bool) -> ImageSet | ZeroShotSet:
    if zero_shot:
        return datasets.zero_shot_cub(plan.root)
    images = load_known(name, plan.root, download=plan.download)
    return datasets.few(images) if plan.trial else images


@lru_cache(1)
def _features(plan: Plan, cell: Cell) -> FeatureSet:
    images, base = plan.data(cell), class_split(plan, cell).train
    rows = torch.isin(images.labels, torch.tensor(base))
    if plan.recipe == "small":
        rows &= datasets.first_of_each(images.labels, SMALL_PRETRAINING // len(base))
    return _pretrained(plan, cell, images, rows)


@lru_cache(1)
def _imagenet_features(plan: Plan, cell: Cell) -> FeatureSet:
    cub = load_known(cell.dataset, plan.root, download=plan.download)
    images = datasets.in_xlsa17_order(cub, plan.data(cell), plan.root)
    return _pretrained(plan, cell, images, torch.zeros(len(images), dtype=torch.bool))


def _pretrained(plan: Plan, cell: Cell, images: ImageSet, rows: torch.Tensor) -> FeatureSet:
    return episodic_recipes.pretrained_features(
        images,
        rows,
        plan.recipe,
        cell.task,
        size=plan.size(cell),
        seed=plan.seed,
        device=plan.device,
        cache=plan.cache,
        backbone=plan.backbone(cell),
        schedule=plan.training(cell),
        weights=plan.weights,
    )
