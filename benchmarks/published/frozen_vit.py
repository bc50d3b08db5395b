"""Runs on a frozen vision transformer, whose features are read as the plugin would read them.

A network that does not train gives the same features in every experience. So they are made once,
where a run from pixels would make the test images' again after each.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.incremental.models import Encoded
from benchmarks.published.datasets import identity
from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.data import FeatureSet, ImageSet
from hdfa_plugins.experiments.fingerprints import PACKAGE, code_digest, fingerprint
from hdfa_plugins.experiments.incremental.recipes import FEATURES, run_incremental
from hdfa_plugins.experiments.incremental.setup import ToTheHead
from hdfa_plugins.experiments.incremental.streams import open_stream
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.training import has_bfloat16, mixed_precision
from hdfa_plugins.layers.reading import widths_of
from hdfa_plugins.layers.search import TRIAL_SAMPLES, find_layers

MODEL, SIZE = "google/vit-base-patch16-224", 224
_FROZEN = replace(FEATURES, step=replace(FEATURES.step, epochs=0))
_BATCH, _FILE = 20, 1000  # images. A CPU takes hours, so each file is kept as soon as it is made.


def run_frozen(
    images: ImageSet, split: tuple[int, int], methods: Sequence[str], cache: Path, **options: Any
) -> list[Result]:
    features, widths = _features(images, options["device"], cache)
    # The plugin scales each layer by itself, and cannot see in stored features where they end.
    with patch("hdfa_plugins.avalanche._attachment.widths_of", lambda _: widths):
        return run_incremental(open_stream(features, *split), _FROZEN, methods, **options)


@torch.no_grad()
def _features(images: ImageSet, device: str, cache: Path) -> tuple[FeatureSet, tuple[int, ...]]:
    target, everything = torch.device(device), torch.arange(len(images))
    network = ToTheHead(Encoded(MODEL), ("head",)).eval().to(target)

    def inputs(rows: Tensor) -> Tensor:
        # Bicubic enlargement validated 0.6 points above the bilinear one of `decode`.
        pixels = images.decode(images.image(0).width, rows).to(target) / 127.5 - 1
        return torch.nn.functional.interpolate(pixels, SIZE, mode="bicubic").clamp(-1, 1)

    with seeded(0, target):
        examples = inputs(everything[:TRIAL_SAMPLES])
        network.layers = find_layers(network.model, lambda: network(examples), "auto")
    code = code_digest(Path(__file__), PACKAGE / "layers" / "reading.py")
    name = fingerprint(identity(images), network.layers, has_bfloat16(target), code)
    parts = []
    for rows in progress(everything.split(_FILE), "Extracting features"):
        if not (path := cache / f"vit-{name}" / f"{int(rows[0])}.safetensors").exists():
            with mixed_precision(target), atomic_path(path) as scratch:
                features = torch.cat([network(inputs(some)) for some in rows.split(_BATCH)])
                save_file({"features": features.float().cpu()}, scratch)
        parts.append(load_file(path)["features"])
    found = FeatureSet(torch.cat(parts), images.labels, images.class_names, images.is_train)
    return found, widths_of(network.layers)
