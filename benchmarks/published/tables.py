"""What each published table holds, and where our protocol departs from it.

figures.csv has the figures of Yu et al., "Hyperbolic Dual Feature Augmentation for
Open-Environment", under our names for the methods, each with the number of its table there.
best.csv has the highest figures that we found elsewhere, where they are above that paper's.
"""

import csv
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hdfa_plugins.experiments.variants import LADDER, VARIANTS


class Cell(NamedTuple):
    task: str
    dataset: str
    setting: str
    backbone: str  # the paper's

    def __str__(self) -> str:
        return " ".join(filter(None, self))

    @property
    def numbers(self) -> dict[str, int]:
        """Of an incremental setting: B base classes, S steps, E exemplars and K shots a class."""
        return {letter: int(n) for letter, n in re.findall(r"([BSEK])(\d+)", self.setting)}


class Table(NamedTuple):
    cells: list[Cell]
    methods: tuple[str, ...] = ("hfa", "paper", "hdfa")


def _incremental(dataset: str, *settings: str) -> list[Cell]:
    return [Cell("incremental", dataset, setting, "resnet18") for setting in settings]


def _episodic(task: str, backbone: str, *datasets: str) -> list[Cell]:
    return [Cell(task, name, f"{k}-shot", backbone) for name in datasets for k in (1, 5)]


_CIFAR = _incremental("cifar100", "B50-S5", "B50-S10", "B40-S20")
_TINY = _incremental("tiny-imagenet", "B100-S5", "B100-S10", "B100-S20")
_IMAGENETS = _episodic("fewshot", "resnet12", "mini-imagenet", "tiered-imagenet")
_OPEN_SET = _episodic("openset", "resnet12", "mini-imagenet", "cifar-fs")
FROZEN_VIT = Cell("incremental", "cifar100", "B10-S9-E0", "vit-b16")
TABLES = {
    "incremental": Table(_CIFAR + _TINY),
    "openset": Table(_OPEN_SET),
    "fewshot": Table(
        _IMAGENETS
        + _episodic("fewshot", "resnet12", "cub", "cifar-fs", "fc100")
        + _episodic("fewshot", "resnet18", "mini-imagenet", "cub", "cifar-fs")
    ),
    "zeroshot": Table([Cell("zeroshot", "cub", "", "resnet101")]),
    "classification": Table(
        [Cell("classification", "cifar10", "", "wrn-28-10")],
        ("cross-entropy", "isda", "no-aug", "hfa", "paper"),
    ),
    # Protocols that other papers use, and that the HDFA paper lacks.
    "further": Table(
        [*_incremental("cifar100", "B50-S5-E0", "B10-S9", "B10-S9-E0", "B60-S8-K5"), FROZEN_VIT],
        ("gaussian", "hdfa"),
    ),
    "ablation": Table(_TINY + _IMAGENETS, LADDER),
    "cost": Table([_IMAGENETS[0], _OPEN_SET[2], _CIFAR[2]]),
}
# How a table prints a method or a metric.
NAMES = {
    "paper": "HDFA (the paper's method)",
    "hfa": "HFA",
    "hdfa": "Our default",
    "paper-no-aug": "No augmentation",
    "inf-aug": "Closed form on direct estimates",
    "5-draws": "Neural ODEs with five draws",
    "gaussian": "Gaussians on the frozen network",
    "ece": "calibration error",
    "harmonic": "harmonic mean",
    "auroc": "AUROC",
}
COST_BASELINE = "paper-no-aug"
METRICS = {
    "incremental": ("final_accuracy", "average_accuracy", "ece", "bytes_per_class"),
    "fewshot": ("accuracy",),
    "openset": ("accuracy", "auroc"),
    "zeroshot": ("t1", "unseen", "seen", "harmonic"),
    "classification": ("accuracy",),
}
# Classes and images.
SIZES = {
    "cifar10": (10, 60_000),
    "tiny-imagenet": (200, 110_000),
    "tiered-imagenet": (608, 779_165),
    "cub": (200, 11_788),
} | dict.fromkeys(("cifar100", "mini-imagenet", "cifar-fs", "fc100"), (100, 60_000))


def metrics(cell: Cell) -> tuple[str, ...]:
    return METRICS[cell.task] + ("harmonic",) * ("K" in cell.numbers)


class Rival(NamedTuple):
    method: str  # with its source
    network: str
    memory: str


@cache
def best_figures() -> dict[tuple[Cell, Rival], dict[str, float]]:
    """By their metrics."""
    found: dict[tuple[Cell, Rival], dict[str, float]] = {}
    for row in _rows("best.csv"):
        found.setdefault((Cell(*row[:4]), Rival(*row[6:])), {})[row[4]] = float(row[5])
    return found


def _rows(name: str) -> list[list[str]]:
    with (Path(__file__).parent / name).open(encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


@cache
def figures() -> dict[tuple[Cell, str, str], float]:
    """The published value of each cell, method and metric."""
    return {(Cell(*row[:4]), row[4], row[5]): float(row[6]) for row in _rows("figures.csv")}


TRIAL = "A trial: a step or two on a few small images. Its figures mean nothing."
_SMALL = (
    "Small recipe: six convolutions at 32 px and a schedule for two cores, in place of the paper's "
    "backbone and schedule."
)
_SMALL_ZERO_SHOT = "Small recipe: the features in res101.mat as they are."
_DEFAULT = "This is the library's default, not the paper's method."
_ENLARGED = (
    "The images of this data set are stored at 84 px or less, and are enlarged to the 224 px that "
    "the ResNet18 takes."
)
_CORE = (
    "Features are centred and bounded, logits have a scale, weights share one radius, and "
    "covariances are low-rank plus shared. docs/method.md lists every departure, with its reason."
)
_EPISODES = "The backbone is frozen, and meta-training stops early on the validation classes."
_PAPER = {
    "incremental": [
        "The base network is trained with a linear head, on nine tenths of the base images. "
        "Classes arrive in the order RandomState(1993).permutation, and exemplars are herded. The "
        "paper states neither, and its forerunner HFA draws exemplars at random.",
        "Memory: every method that replays keeps 20 exemplars a class, as the paper does. "
        "Our default also keeps class statistics and the base network, "
        "and Gaussians keep a full covariance a class. The bytes per class count all of these.",
    ],
    "fewshot": [_EPISODES],
    "openset": [
        _EPISODES,
        "The backbone is pretrained by cross-entropy, where the paper tunes FEAT's. The unknown "
        "score is ours; the paper states none.",
    ],
    "zeroshot": [
        _EPISODES,
        "The ResNet101 sees central crops, where the paper tunes it on random ones. Attributes "
        "enter by regression; the paper does not say how.",
    ],
}
# Where the `paper` recipe leaves the printed schedules, which end far below the paper's figures.
_PRETRAINING = (
    "Pretraining takes 100 epochs of SGD at a rate of 0.1 with a cosine, with rotated images as "
    "further classes, colour jitter, Cutout and smoothed labels. A feature is the mean for an "
    "image and its mirror image. The paper prints 120 epochs of plain cross-entropy at 0.01."
)
_PAPER_RECIPE = {
    "incremental": "The base network trains with Adam, where the paper prints SGD. The steps have "
    "a rate of 0.005, where it prints 0.0003.",
    "fewshot": _PRETRAINING,
    "openset": _PRETRAINING,
}
_STRONG_RECIPE = {
    "incremental": "The strong recipe trains the base network with rotated images as virtual "
    "classes, colour jitter and Cutout, and reads its last three stages.",
    "fewshot": f"{_PRETRAINING} The strong recipe reads several stages and views.",
}
_STRONG_RECIPE["openset"] = _STRONG_RECIPE["fewshot"]
_FROZEN = (
    "The network is google/vit-base-patch16-224, which knows ImageNet and does not train. All "
    "methods read its output and two earlier blocks, of images that are enlarged bicubically."
)
_CLASSIFICATION = (
    "HDFALoss has running statistics and the geodesic loss, and no ODEs: the paper does not say "
    "how they would be trained here, nor give a schedule. The row of HFA is also our default."
)
_COST = (
    "The paper does not state its hardware, so compare the ratios only. Memory is the peak of "
    "allocated tensors on a GPU, and of the whole process on a CPU."
)
_ITERATION = (
    "An iteration is one outer step, as in the paper. Ours takes one episode, or 16 + 16 images of "
    "each base class, forward and backward through the backbone too. The baseline has no "
    "augmentation; the paper's are HyperProto, ProtoNet and IL2A."
)


def differences(table: str, cell: Cell, recipe: str, method: str) -> list[str]:
    """How a run departs from the published protocol, whatever the data."""
    if cell == FROZEN_VIT:
        return [_FROZEN]
    notes = [_SMALL_ZERO_SHOT if cell.task == "zeroshot" else _SMALL] if recipe == "small" else []
    if cell.task == "classification":
        notes.append(_CLASSIFICATION)
    elif method in VARIANTS:
        notes.append(_CORE if VARIANTS[method].of_paper else _DEFAULT)
    if recipe != "small" and cell.task in _PAPER_RECIPE:
        notes.append((_PAPER_RECIPE if recipe == "paper" else _STRONG_RECIPE)[cell.task])
    if recipe != "small" and (cell.task, cell.backbone) == ("fewshot", "resnet18"):
        notes += [_ENLARGED] * (cell.dataset != "cub")
    if table == "cost":
        return [*notes, _COST, _ITERATION]
    return notes + _PAPER.get(cell.task, [])
