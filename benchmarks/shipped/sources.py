"""The real features that the shipped weights learn from. Only training splits are read."""

import csv
import io
import json
import tarfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from benchmarks.shipped.networks import Labelled, of_features, of_images
from hdfa_plugins.data import read_features, read_xlsa17


class Source(NamedTuple):
    data_set: str
    make: Callable[[Path], Labelled]
    own: bool = False  # whether its network trained on some of its classes


def load(name: str, data: Path, folder: Path) -> Labelled:
    """A source's features and labels, made from `data` the first time and kept in `folder`."""
    path = folder / f"{name}.npz"
    if not path.exists():
        with torch.no_grad():
            features, labels = SOURCES[name].make(data)
        folder.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path, features=features.half().numpy(), labels=labels.numpy())
    with np.load(path) as file:
        found = torch.from_numpy(file["features"]).float(), torch.from_numpy(file["labels"])
    return _without_test_classes(data, found) if SOURCES[name].data_set == "cifar" else found


def _without_test_classes(data: Path, cifar: Labelled) -> Labelled:
    """The classes on which CIFAR-FS and FC100 are tested train nothing."""
    splits = [json.loads((data / f"splits/{n}.json").read_text()) for n in ("cifar-fs", "fc100")]
    names = sorted(name for part in ("train", "val", "test") for name in splits[0][part])
    tested = torch.tensor([names.index(name) for split in splits for name in split["test"]])
    kept = ~torch.isin(cifar[1], tested)
    return cifar[0][kept], cifar[1][kept]


def _own(
    network: Callable[[Labelled], Labelled],
    inputs: str | Callable[[Path], Labelled],
    cifar: bool = False,
) -> Callable[[Path], Labelled]:
    def make(data: Path) -> Labelled:
        found = _cached(inputs, data) if isinstance(inputs, str) else inputs(data)
        return network(_without_test_classes(data, found) if cifar else found)

    return make


def first_rows(labels: Tensor, count: int) -> Tensor:
    """`count` random rows of each class."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.cat([order[labels[order] == label][:count] for label in labels.unique()])


def _cached(file: str, data: Path) -> Labelled:
    found = read_features(data / file)
    return found.features[found.is_train], found.labels[found.is_train]


def _cub(data: Path) -> Labelled:
    found = read_xlsa17(data / "cub100-resnet50")
    rows = torch.cat([found.train, found.val])
    return found.features[rows], found.labels[rows]


def archived_images(archives: Iterable[Path], part: str, size: int) -> Labelled:
    """(N, 3, size, size) uint8 of the images whose path holds `part`; a folder is a class."""
    images = {}
    for archive in archives:
        with tarfile.open(archive) as tar:
            for member in tar:
                if part in member.name and (file := tar.extractfile(member)):
                    image = Image.open(io.BytesIO(file.read())).convert("RGB")
                    images[member.name] = np.asarray(image.resize((size, size)))
    names = sorted(images)
    labels = np.unique([name.rpartition("/")[0] for name in names], return_inverse=True)[1]
    pixels = np.stack([images[name] for name in names])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(labels)


@cache
def _cifar(data: Path) -> Labelled:
    return archived_images(sorted(data.glob("cifar100-images/train-*")), "/train/", 32)


@cache
def _omniglot(data: Path) -> Labelled:
    return archived_images([data / "omniglot.tar.xz"], "images_background", 64)


def _images(
    images: Callable[[Path], Labelled], network: str, size: int, per_class: int, data: Path
) -> Labelled:
    pixels, labels = images(data)
    rows, embed = first_rows(labels, per_class), _image_encoder(network)
    resize = partial(nn.functional.interpolate, size=size, mode="bilinear", antialias=True)
    parts = [embed((resize(part / 255) - 0.45) / 0.225) for part in pixels[rows].split(100)]
    return torch.cat(parts), labels[rows]


def _image_encoder(name: str) -> Callable[[Tensor], Tensor]:
    if name == "pixels":
        return lambda x: x.flatten(1)
    if name == "table":
        return _measurements
    if name.startswith("facebook/"):
        from transformers import AutoModel

        transformer = AutoModel.from_pretrained(name).eval()
        return lambda x: transformer(x).pooler_output
    import timm

    name, _, stage = name.partition(":")
    stages = (int(stage or 4),)
    network = timm.create_model(name, pretrained=True, features_only=True, out_indices=stages)
    network.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return lambda x: network(x.contiguous(memory_format=torch.channels_last))[0].mean((2, 3))


def _measurements(x: Tensor) -> Tensor:
    """Moments and edge energies of an image: skewed, collinear columns, as real tables have."""
    x, size = x * 0.225 + 0.45, x.shape[-1]
    ink, axis = (1.001 - x.mean(1)).abs(), torch.linspace(-1, 1, size)
    powers = [axis[:, None] ** i * axis**j for i in range(4) for j in range(4 - i)]
    edges = [x.diff(n, dim=dim).abs().mean((1, 2, 3)) for n in (1, 2) for dim in (2, 3)]
    moments = [(ink * power).sum((1, 2)) for power in powers]
    centre = x[..., size // 4 : -size // 4, size // 4 : -size // 4].mean((2, 3))
    return torch.cat([x.mean((2, 3)), x.std((2, 3)), centre, torch.stack(edges + moments, 1)], 1)


def read_texts(path: Path, split: str) -> tuple[list[str], Tensor]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    labels = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    return [row["text"] for row in rows], torch.from_numpy(labels)


def _texts(file: str, encoder: str, per_class: int, data: Path) -> Labelled:
    texts, labels = read_texts(data / "intents" / file, "train")
    rows = sorted(first_rows(labels, per_class).tolist(), key=lambda row: len(texts[row]))
    texts = [texts[row] for row in rows]
    if encoder == "words":
        from sklearn.feature_extraction.text import TfidfVectorizer

        counts = TfidfVectorizer(max_features=400).fit_transform(texts)
        return torch.from_numpy(counts.toarray()), labels[rows]
    from transformers import AutoModel, AutoTokenizer

    tokenise, network = AutoTokenizer.from_pretrained(encoder), AutoModel.from_pretrained(encoder)
    parts = []
    for start in range(0, len(texts), 100):
        batch = tokenise(texts[start : start + 100], padding=True, return_tensors="pt")
        mask = batch["attention_mask"].unsqueeze(-1)
        parts.append((network(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(parts), labels[rows]


_R18, _R50, _DINO = "resnet18.a1_in1k", "resnet50.a1_in1k", "facebook/dinov2-small"
_E5, _BERT = "intfloat/e5-small-v2", "distilbert/distilbert-base-uncased"
SOURCES = {
    "cifar-resnet18": Source("cifar", partial(_cached, "cifar100-resnet18.npz")),
    "banking-minilm": Source("banking", partial(_cached, "banking77-minilm.npz")),
    "clinc-minilm": Source("clinc", partial(_cached, "clinc150-minilm.npz")),
    "cub-resnet50": Source("cub", _cub),
    "cifar-pixels": Source("cifar", partial(_images, _cifar, "pixels", 6, 100)),
    "cifar-table": Source("cifar", partial(_images, _cifar, "table", 32, 300)),
    "cifar-resnet18-early": Source("cifar", partial(_images, _cifar, f"{_R18}:2", 48, 120)),
    "cifar-dinov2": Source("cifar", partial(_images, _cifar, _DINO, 84, 60)),
    "omniglot-resnet18": Source("omniglot", partial(_images, _omniglot, f"{_R18}:3", 64, 20)),
    "omniglot-resnet50": Source("omniglot", partial(_images, _omniglot, f"{_R50}:2", 32, 20)),
    "omniglot-table": Source("omniglot", partial(_images, _omniglot, "table", 32, 20)),
    "banking-e5": Source("banking", partial(_texts, "banking77.csv", _E5, 70)),
    "banking-words": Source("banking", partial(_texts, "banking77.csv", "words", 200)),
    "clinc-distilbert": Source("clinc", partial(_texts, "clinc150.csv", _BERT, 40)),
    "clinc-words": Source("clinc", partial(_texts, "clinc150.csv", "words", 100)),
    "banking-own": Source(
        "banking", _own(partial(of_features, 256, 20), "banking77-minilm.npz"), True
    ),
    "clinc-own": Source("clinc", _own(partial(of_features, 128, 10), "clinc150-minilm.npz"), True),
    "cifar-own-perceptron": Source(
        "cifar", _own(partial(of_features, 512, 6), "cifar100-resnet18.npz", True), True
    ),
    "cifar-own-multiscale": Source(
        "cifar", _own(partial(of_images, "multiscale", 16, 20), _cifar, True), True
    ),
    "cifar-own-32": Source(
        "cifar", _own(partial(of_images, "multiscale", 32, 10), _cifar, True), True
    ),
    "cifar-own-small": Source(
        "cifar", _own(partial(of_images, "small", 16, 12), _cifar, True), True
    ),
    "omniglot-own": Source(
        "omniglot", _own(partial(of_images, "multiscale", 16, 12), _omniglot), True
    ),
}
