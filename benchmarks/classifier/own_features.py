"""A frozen network's own features: the 50 CIFAR-100 classes that it trained on, and 50 more."""

from pathlib import Path

import torch

from benchmarks.inputs import arguments, cifar_images
from benchmarks.pages import markdown, write_page
from hdfa_plugins import HDFA
from hdfa_plugins.data import read_images
from hdfa_plugins.experiments.incremental.baselines import GaussianClassifier
from hdfa_plugins.experiments.incremental.recipes import RECIPES, base_network
from hdfa_plugins.experiments.incremental.streams import open_stream
from hdfa_plugins.experiments.training import run_network

BASE = 50


def main() -> None:
    stream = open_stream(read_images(cifar_images(arguments(__doc__).data)), BASE, 1)
    network, _ = base_network(stream, RECIPES["small"], 0, torch.device("cpu"), Path(".cache/runs"))
    x, y = run_network(network.backbone, stream.inputs), stream.labels  # type: ignore[arg-type]
    arrivals, test = (stream.base, stream.train & ~stream.base), stream.test
    gaussians, models = (
        GaussianClassifier(2 * BASE),
        {"HDFA": HDFA(), "HDFA, without flows": HDFA(flows=False)},
    )
    for rows in arrivals:
        gaussians.learn(x[rows], y[rows])
        for model in models.values():
            model.add_classes(x[rows], y[rows])
    answers = {name: torch.from_numpy(model.predict(x[test])) for name, model in models.items()}
    answers["Gaussians with full covariances"] = gaussians(x[test]).argmax(1)
    groups = y[test] >= 0, y[test] < BASE, y[test] >= BASE
    write_page(
        "own_features",
        "A network's own features",
        "The base network of `hdfa cil --recipe small --base 50` at seed 0 is frozen, and gives "
        "1,024 features. It did not train the shipped flows, but a network of its kind did, on "
        "smaller images. Cells are the test accuracy of this one network. With 10,000 images, each "
        "figure of the first column has a standard error of 0.5.",
        markdown(
            ["Classifier", "All classes", "Base classes", "New classes"],
            [
                [name, *(f"{100 * (own == y[test])[group].float().mean():.2f}" for group in groups)]
                for name, own in answers.items()
            ],
        ),
    )


if __name__ == "__main__":
    main()
