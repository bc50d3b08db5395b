"""Models as users write or load them, and small data sets to try them on."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from benchmarks.pretraining.networks import Labelled
from benchmarks.pretraining.sources import archived_images, read_texts
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.training import mixed_precision

CLASSES = 100  # Every head has room for so many.
_TOKENS = 24


class Encoded(nn.Module):
    """A Hugging Face encoder and a linear head. Texts come as padded token ids."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained(name)
        self.head = nn.Linear(self.encoder.config.hidden_size, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return self.head(self.encoder(x).last_hidden_state[:, 0])
        mask = x != 0
        tokens = self.encoder(x, attention_mask=mask.long()).last_hidden_state
        return self.head((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class WithLora(Encoded):
    """Only the head and LoRA's matrices train. It computes in bfloat16 where the device can."""

    def __init__(self, name: str) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        super().__init__(name)
        # On a CPU, the fused attention's gradient is slow in bfloat16.
        self.encoder.set_attn_implementation("eager")
        # Releases of transformers name DINOv2's queries and values in either way.
        names = ["query", "value", "q_proj", "v_proj"]
        inject_adapter_in_model(LoraConfig(r=8, target_modules=names), self.encoder)

    def forward(self, x: Tensor) -> Tensor:
        with mixed_precision(x.device):
            return super().forward(x).float()


def from_timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=True, num_classes=CLASSES)


def perceptron(inputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(128, CLASSES))


def convolutions() -> nn.Module:
    layers: list[nn.Module] = []
    for given, made in ((3, 32), (32, 64), (64, 128), (128, 128)):
        layers += nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()
        layers += [nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES))


@cache
def _pixels(archive: Path, part: str) -> Labelled:
    return archived_images([archive], part, 32 if part == "/test/" else 64)


def images(
    archive: str, part: str, data: Path, size: int
) -> tuple[Callable[[Any], Tensor], Tensor]:
    """A function from rows to their inputs, and all labels."""
    pixels, labels = _pixels(data / archive, part)
    resize = partial(nn.functional.interpolate, size=size, mode="bilinear", antialias=True)
    return lambda rows: (resize(pixels[rows] / 255) - 0.45) / 0.225, labels


cifar = partial(images, "cifar100-images/test.tar.gz", "/test/")
omniglot = partial(images, "omniglot.tar.xz", "images_evaluation")


def intents(file: str, data: Path, encoder: str) -> tuple[Callable[[Any], Tensor], Tensor]:
    from transformers import AutoTokenizer

    texts, labels = read_texts(data / "intents" / file, "train")
    options = {"padding": "max_length", "truncation": True, "max_length": _TOKENS}
    ids = AutoTokenizer.from_pretrained(encoder)(texts, return_tensors="pt", **options)["input_ids"]
    return ids.__getitem__, labels


def table(name: str, data: Path) -> tuple[Callable[[Any], Tensor], Tensor]:
    found = read_features(data / "suite" / f"{name}.npz")
    x = (found.features - found.features.mean(0)) / found.features.std(0).mean()
    return x.__getitem__, found.labels
