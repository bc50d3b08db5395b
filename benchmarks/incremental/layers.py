"""What the plugin gains by reading earlier layers, on several kinds of model and data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn

from benchmarks.incremental import models
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, spread, write_section
from benchmarks.parallel import in_parallel
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.experiments.incremental.comparison import without_avalanche_warnings
from hdfa_plugins.experiments.incremental.streams import Stream, experience_sizes, make_stream


class Pair(NamedTuple):
    model: Callable[[], nn.Module]
    data: Callable[[Path], tuple[Callable[[Any], Tensor], Tensor]]
    classes: int
    samples: int  # a class, that train
    tested: int
    epochs: int = 0  # With none, the network is frozen.


DINO, _MINILM = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
_BERT = "distilbert/distilbert-base-uncased"
PAIRS = {
    "ResNet18, CIFAR-100": Pair(
        partial(models.from_timm, "resnet18.a1_in1k"), partial(models.cifar, size=64), 50, 20, 30
    ),
    "ResNet50, Omniglot": Pair(
        partial(models.from_timm, "resnet50.a1_in1k"), partial(models.omniglot, size=48), 80, 5, 10
    ),
    "DINOv2-small, CIFAR-100": Pair(
        partial(models.Encoded, DINO), partial(models.cifar, size=84), 50, 5, 20
    ),
    "DINOv2-small, Omniglot": Pair(
        partial(models.Encoded, DINO), partial(models.omniglot, size=84), 80, 5, 10
    ),
    "MiniLM, Banking77": Pair(
        partial(models.Encoded, _MINILM),
        partial(models.intents, "banking77.csv", encoder=_MINILM),
        *(38, 5, 30),
    ),
    "DistilBERT, CLINC150": Pair(
        partial(models.Encoded, _BERT),
        partial(models.intents, "clinc150.csv", encoder=_BERT),
        *(50, 10, 15),
    ),
    "Four new convolutions, Omniglot": Pair(
        models.convolutions, partial(models.omniglot, size=28), 100, 10, 10, 8
    ),
    "A new perceptron, Fashion-MNIST": Pair(
        partial(models.perceptron, 784), partial(models.table, "fashion-pixels"), 10, 150, 100, 8
    ),
}


def draw(pair: Pair, data: Path, seed: int, validate: bool) -> Stream:
    """Validation takes every other class, and testing the rest. Ten classes part their samples."""
    inputs, labels = pair.data(data)
    groups = list(by_label(labels).values())
    few = len(groups) < 2 * pair.classes
    groups = [rows[validate::2] for rows in groups] if few else groups[validate::2]
    with seeded(seed):
        drawn = [rows[torch.randperm(len(rows))] for rows in groups[: pair.classes]]
    each = pair.samples + pair.tested
    rows = torch.cat([own[:each] for own in drawn])
    places = torch.cat([torch.arange(len(own[:each])) for own in drawn])
    ids, sizes = (
        labels[rows].unique(return_inverse=True)[1],
        experience_sizes(pair.classes, pair.classes * 2 // 5, 2),
    )
    return make_stream(inputs(rows), ids, places < pair.samples, sizes, validate=False)


def run(name: str, layers: Any, seed: int, data: Path, validate: bool) -> tuple[float, list[str]]:
    """The final accuracy, and the layers that were read."""
    pair = PAIRS[name]
    stream, plugin = draw(pair, data, seed, validate), HDFAPlugin(layers=layers, seed=seed)
    with seeded(seed), without_avalanche_warnings():
        model = pair.model().requires_grad_(pair.epochs > 0)
        Naive(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.02, momentum=0.9),
            train_mb_size=32,
            train_epochs=pair.epochs,
            plugins=[plugin],
            evaluator=EvaluationPlugin(),
        ).train(stream.benchmark().train_stream)
    with torch.no_grad():
        logits = torch.cat([*map(plugin.predictor(), stream.inputs[stream.test].split(100))])
    accuracy = 100 * float((logits.argmax(1) == stream.labels[stream.test]).float().mean())
    print(name, plugin.layers, f"{accuracy:.1f}", flush=True)
    return accuracy, plugin.layers


def main() -> None:
    args = arguments(__doc__, seeds=3, jobs=2, validate=False)
    cells = [(n, own, s) for n in PAIRS for own in ((), "auto") for s in range(args.seeds)]
    runs = in_parallel(run, [(*cell, args.data, args.validate) for cell in cells], args.jobs)
    scores = np.reshape([accuracy for accuracy, _ in runs], (len(PAIRS), 2, args.seeds))
    read = {name: layers for (name, *_), (_, layers) in zip(cells, runs, strict=True)}
    rows = [
        [
            f"{name}: {pair.classes} classes of {pair.samples}",
            ", ".join(f"`{layer}`" for layer in read[name]),
            *map(spread, (last, joined, joined - last)),
        ]
        for (name, pair), (last, joined) in zip(PAIRS.items(), scores, strict=True)
    ]
    rows.append(["Mean", "", *map(spread, (*scores.mean(0), np.diff(scores.mean(0), axis=0)[0]))])
    write_section(
        "layers",
        "Earlier layers beside the last",
        'The final accuracy of `Naive` with `HDFAPlugin(layers=[])`, and with the default, "auto". '
        "Two fifths of the classes come first, and the rest in two steps. The pretrained models "
        f"are frozen, and the new ones train. ± is the standard deviation of {args.seeds} seeds, "
        "each of which draws its own samples.",
        markdown(["Model and data", "Layers found", "Last layer", "Automatic", "Gain"], rows),
    )


if __name__ == "__main__":
    main()
