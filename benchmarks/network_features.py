"""CIFAR-100 through the ResNet18s of the data folder, each of which trained on some classes."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.inputs import UNPACKED, cifar_images, network_weights
from benchmarks.pretraining.networks import STAGES, joined_stages
from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.data import FeatureSet, read_images
from hdfa_plugins.experiments.fingerprints import code_digest, file_digest, fingerprint
from hdfa_plugins.experiments.incremental.streams import CLASS_ORDER_SEED
from hdfa_plugins.experiments.pixels import to_float
from hdfa_plugins.experiments.weights import trained_backbone

# Each network, and how many classes it trained on.
RESNET18S = {"cifar100-b50-adam": 50, "cifar100-b50-strong": 50, "cifar100-b10-strong": 10}
LAYERS = ("last layer", "three stages")


def network_features(data: Path, name: str, layers: str) -> FeatureSet:
    """The classes are numbered in their order of arrival, so the network's own come first."""
    key = fingerprint(file_digest(data / f"networks/{name}.npz"), code_digest(Path(__file__)))
    if not (path := UNPACKED / "networks" / f"{name}-{key}.safetensors").exists():
        with atomic_path(path) as scratch:
            save_file(_pooled_stages(data, name), scratch)
    stored = load_file(path)
    stages, classes = stored["features"].float(), int(stored["labels"].max()) + 1
    order = torch.from_numpy(np.random.RandomState(CLASS_ORDER_SEED).permutation(classes))
    labels, names = order.argsort()[stored["labels"]], tuple(map(str, range(classes)))
    features = stages[:, -STAGES[-1] :] if layers == LAYERS[0] else joined_stages(stages)
    return FeatureSet(features, labels, names, stored["is_train"])


@torch.no_grad()
def _pooled_stages(data: Path, name: str) -> dict[str, Tensor]:
    images, rows = read_images(cifar_images(data)), []
    assert images.is_train is not None
    backbone = trained_backbone(network_weights(data, name), "resnet18", 32).eval()
    for pixels in images.decode(32).split(64):
        maps, pooled = to_float(pixels).contiguous(memory_format=torch.channels_last), []
        for layer in backbone.layers.children():
            pooled.append((maps := layer(maps)).mean((2, 3)))
        rows.append(torch.cat(pooled[-len(STAGES) :], 1).half())
    return {"features": torch.cat(rows), "labels": images.labels, "is_train": images.is_train}
