"""Pretrained image backbones: 5-shot accuracy through HDFA, and time."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.classifier.scarce import drawn, flat
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, spread, write_page
from benchmarks.pretraining.sources import archived_images
from hdfa_plugins import HDFA
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.data import ImageSet
from hdfa_plugins.service.extraction import extract_features, load_backbone

CANDIDATES = (
    *("mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k", "resnet18.a1_in1k"),
    *("resnet50.a1_in1k", "vit_small_patch16_224.augreg_in21k_ft_in1k"),
    "vit_small_patch14_dinov2.lvd142m",
)
SETS = {
    "CIFAR-100": ("cifar100-images/train-1.tar.gz", "/train/", 32),
    "Omniglot": ("omniglot.tar.xz", "images_background", 105),
}
SIZE, CLASSES, IMAGES, SHOTS, DRAWS = 224, 15, 10, 5, 20


def some_images(archive: Path, part: str, size: int) -> ImageSet:
    pixels, labels = archived_images([archive], part, size)
    groups = list(by_label(labels).values())
    rows = torch.cat([own[:IMAGES] for own in groups[:: len(groups) // CLASSES][:CLASSES]])
    sources = list(pixels[rows].permute(0, 2, 3, 1).contiguous().numpy())
    return replace(ImageSet.unlabelled(sources), labels=torch.arange(len(rows)) // IMAGES)


def accuracies(features: torch.Tensor) -> list[float]:
    random, found = np.random.default_rng(0), []
    for _ in range(DRAWS):
        classes = drawn(list(features.split(IMAGES)), IMAGES, random)
        (x, y), model = flat([c[SHOTS:] for c in classes]), HDFA()
        found.append(100 * (model.fit(*flat([c[:SHOTS] for c in classes])).predict(x) == y).mean())
    return found


def main() -> None:
    data, rows = arguments(__doc__).data, []
    sets = [some_images(data / archive, part, size) for archive, part, size in SETS.values()]
    for name in CANDIDATES:
        size = sum(p.nbytes for p in load_backbone(name, SIZE)[0].parameters())
        start = time.process_time()
        found = [
            extract_features(images, name, size=SIZE, batch_size=15).features for images in sets
        ]
        each = (time.process_time() - start) / sum(map(len, sets))
        scores = [spread(accuracies(features)) for features in found]
        rows.append(
            [f"`{name}`", *scores, f"{1e3 * each:.0f}", str(found[0].shape[1]), f"{size / 1e6:.0f}"]
        )
        print(rows[-1], flush=True)
    write_page(
        "backbones",
        "Image backbones",
        f"{CLASSES} classes of {IMAGES} training images each, at {SIZE} px. HDFA learns {SHOTS} of "
        f"each and is scored on the others. Cells are the mean and standard deviation over {DRAWS} "
        "such divisions. The images are few, so differences under about 5 points say little. The "
        "time is CPU time on one thread, and includes loading the model.",
        markdown(["Backbone", *SETS, "ms an image", "Features", "MB"], rows),
    )


if __name__ == "__main__":
    main()
