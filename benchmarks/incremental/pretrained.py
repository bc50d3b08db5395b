"""Adapting a pretrained backbone as classes arrive, against leaving it frozen."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.finished import once
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, spread, write_page
from benchmarks.pretraining.sources import archived_images
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.experiments.fingerprints import file_digest
from hdfa_plugins.experiments.incremental.recipes import RECIPES, run_incremental
from hdfa_plugins.experiments.incremental.streams import experience_sizes, make_stream
from hdfa_plugins.experiments.results import Result

RECIPE, CACHE = RECIPES["pretrained"], Path(".cache/pretrained")
# An archive, the part of it, and the numbers of classes, of their images and of those that train.
SETS = {
    "Omniglot": ("omniglot.tar.xz", "images_evaluation", 60, 20, 10),
    "CIFAR-100": ("cifar100-images/test.tar.gz", "/test/", 25, 80, 30),
}


def prepare(data: Path) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    for name, (archive, part, classes, images, training) in SETS.items():
        pixels, labels = archived_images([data / archive], part, 32 if "CIFAR" in name else 64)
        rows = torch.cat([own[:images] for own in list(by_label(labels).values())[:classes]])
        is_train = torch.arange(len(rows)) % images < training
        save_file(
            {"x": pixels[rows].contiguous(), "y": labels[rows], "train": is_train},
            CACHE / f"{name}.safetensors",
        )


def run(name: str, frozen: bool, seed: int, device: str, validate: bool = False) -> Result:
    found, classes = load_file(CACHE / f"{name}.safetensors"), SETS[name][2]
    pixels = torch.nn.functional.interpolate(found["x"], RECIPE.size, mode="bilinear")
    sizes = experience_sizes(classes, classes // 5, 4)
    stream = make_stream(pixels, found["y"], found["train"], sizes, validate)
    recipe = replace(RECIPE, step=replace(RECIPE.step, epochs=0)) if frozen else RECIPE
    changes = {"keep_first": False} if frozen else {}
    return run_incremental(stream, recipe, ["hdfa"], seed=seed, device=device, changes=changes)[0]


def accuracy(name: str, *job: Any) -> float:
    data = file_digest(CACHE / f"{name}.safetensors")
    score = once(job, partial(run, name, *job), data)["final_accuracy"]
    print(name, job, score, flush=True)
    return score


def main() -> None:
    args = arguments(__doc__, seeds=3, device="cpu")
    prepare(args.data)
    runs = [(True, 0), *((False, seed) for seed in range(args.seeds))]
    scores = np.transpose([[accuracy(name, *own, args.device) for name in SETS] for own in runs])
    rows = [
        [
            f"{name}, {SETS[name][2]} classes of {SETS[name][4]} images",
            f"{frozen:.1f}",
            spread(adapted),
            spread(np.array(adapted) - frozen),
        ]
        for name, (frozen, *adapted) in zip(SETS, scores, strict=True)
    ]
    write_page(
        "pretrained",
        "Adapting a pretrained backbone",
        f"`{RECIPE.backbone}` at {RECIPE.size} px, with the recipe of `hdfa cil --recipe "
        "pretrained`: the last quarter of its blocks trains. The classes arrive in five equal "
        f"experiences. Cells are the final accuracy, with the standard deviation of {args.seeds} "
        "seeds. Each class's images are divided here into training and test ones. The plugin keeps "
        "its usual 20 exemplars a class, which is all of Omniglot's. The recipe was chosen on "
        "other Omniglot alphabets and other CIFAR-100 images.",
        markdown(["Data", "Frozen", "Adapted", "Gain"], rows),
    )


if __name__ == "__main__":
    main()
