"""The real features that the ODEs learn from. No published cell is tested on their classes."""

import csv
import io
import tarfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from benchmarks.inputs import UNPACKED
from benchmarks.pretraining.networks import STAGES, Labelled, joined_stages, of_features, of_images
from hdfa_plugins.data import load_known, read_features, read_split

# mini-ImageNet's training classes that Tiny-ImageNet has, or that tiered-ImageNet is tested on.
TESTED_ELSEWHERE = (
    *("n01910747", "n02074367", "n02165456", "n02795169", "n02823428", "n03400231", "n03838899"),
    *("n03854065", "n04067472", "n04251144", "n04275548", "n04596742", "n07747607", "n09246464"),
    *("n02105505", "n02108089", "n02108551", "n02108915", "n02606052", "n04604644", "n07584110"),
    "n07697537",
)


class Source(NamedTuple):
    """A way to read the `features` that one run of a network has given."""

    features: str  # a key of FEATURES
    view: Callable[[Tensor], Tensor] = lambda x: x
    weight: float = 1.0  # how often tasks are drawn from it
    half_trained: bool = False  # whether its network trained on every other class


def _trained(
    network: Callable[[Labelled], Labelled], inputs: Callable[[Path], Labelled], data: Path
) -> Labelled:
    return network(inputs(data))


def first_rows(labels: Tensor, count: int) -> Tensor:
    """`count` random rows of each class."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.cat([order[labels[order] == label][:count] for label in labels.unique()])


def _cached(file: str, data: Path) -> Labelled:
    found = read_features(data / file)
    return found.features[found.is_train], found.labels[found.is_train]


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
def mini_imagenet(data: Path) -> Labelled:
    """The images of its training classes, less those that are `TESTED_ELSEWHERE`."""
    images = load_known("mini-imagenet", UNPACKED)
    split = read_split(data / "splits" / "mini-imagenet", images.class_names)
    kept = [label for label in split.train if images.class_names[label] not in TESTED_ELSEWHERE]
    rows = torch.isin(images.labels, torch.tensor(kept)).nonzero()[:, 0]
    return images.decode(84, rows), images.labels[rows]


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

    name, _, stages = name.partition(":")
    indices = tuple(map(int, stages))
    network = timm.create_model(name, pretrained=True, features_only=True, out_indices=indices)
    network.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def pooled(x: Tensor) -> Tensor:
        maps = network(x.contiguous(memory_format=torch.channels_last))
        return torch.cat([stage.mean((2, 3)) for stage in maps], 1)

    return pooled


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
_BANKING, _CLINC = (partial(_cached, f"{name}-minilm.npz") for name in ("banking77", "clinc150"))
_mini_resnet18 = cache(partial(_images, mini_imagenet, f"{_R18}:234", 84, 600))
# Each takes the folder of data. A timm model's name ends with the stages that are pooled.
FEATURES: dict[str, Callable[[Path], Labelled]] = {
    "mini-small": partial(_trained, partial(of_images, "small", 32, 30), mini_imagenet),
    "mini-multiscale": partial(_trained, partial(of_images, "multiscale", 32, 14), mini_imagenet),
    "mini-resnet18": _mini_resnet18,
    # It fits its training samples perfectly, as a long training does.
    "mini-perceptron": partial(_trained, partial(of_features, 512, 60), _mini_resnet18),
    "mini-dinov2": partial(_images, mini_imagenet, _DINO, 84, 100),
    "mini-pixels": partial(_images, mini_imagenet, "pixels", 6, 100),
    "mini-table": partial(_images, mini_imagenet, "table", 32, 300),
    "omniglot-small": partial(_trained, partial(of_images, "small", 16, 12), _omniglot),
    "omniglot-resnet18": partial(_images, _omniglot, f"{_R18}:3", 64, 20),
    "omniglot-resnet50": partial(_images, _omniglot, f"{_R50}:2", 32, 20),
    "omniglot-table": partial(_images, _omniglot, "table", 32, 20),
    "banking-minilm": _BANKING,
    "banking-e5": partial(_texts, "banking77.csv", _E5, 70),
    "banking-words": partial(_texts, "banking77.csv", "words", 200),
    "banking-perceptron": partial(_trained, partial(of_features, 256, 20), _BANKING),
    "clinc-minilm": _CLINC,
    "clinc-distilbert": partial(_texts, "clinc150.csv", _BERT, 40),
    "clinc-words": partial(_texts, "clinc150.csv", "words", 100),
    "clinc-perceptron": partial(_trained, partial(of_features, 128, 10), _CLINC),
}


def _first_stage(features: Tensor) -> Tensor:
    return features[:, : STAGES[0]]


def _last_stage(features: Tensor) -> Tensor:
    return features[:, -STAGES[-1] :]


SOURCES = (
    Source("mini-small", _last_stage, 3, half_trained=True),
    Source("mini-small", joined_stages, 3, half_trained=True),
    Source("mini-multiscale", weight=2, half_trained=True),
    Source("mini-perceptron", weight=2, half_trained=True),
    Source("mini-resnet18", _first_stage),
    Source("mini-resnet18", _last_stage, 3),
    Source("mini-resnet18", joined_stages, 2),
    Source("mini-dinov2", weight=1.5),
    Source("mini-pixels"),
    Source("mini-table"),
    Source("omniglot-small", joined_stages, half_trained=True),
    Source("omniglot-resnet18"),
    Source("omniglot-resnet50"),
    Source("omniglot-table"),
    Source("banking-minilm", weight=2),
    Source("banking-e5"),
    Source("banking-words"),
    Source("banking-perceptron", half_trained=True),
    Source("clinc-minilm", weight=2),
    Source("clinc-distilbert"),
    Source("clinc-words"),
    Source("clinc-perceptron", half_trained=True),
)
