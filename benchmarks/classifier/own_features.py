"""HDFA beside plain Gaussians, on the features of ResNet18s that trained on some of the classes."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.inputs import arguments
from benchmarks.network_features import LAYERS, RESNET18S, network_features
from benchmarks.pages import markdown, paired, write_section
from hdfa_plugins import HDFA
from hdfa_plugins.data import FeatureSet
from hdfa_plugins.experiments.incremental.baselines import GaussianClassifier


def answers(found: FeatureSet, base: int) -> list[Tensor]:
    """Of HDFA, of the Gaussians, and of those after the Tukey transform. The `base` come first."""
    assert found.is_train is not None
    x, y, train = found.features, found.labels, found.is_train
    arrivals, model = (train & (y < base), train & (y >= base)), HDFA()
    for rows in arrivals:
        model.add_classes(x[rows], y[rows])

    def gaussians(transform: Callable[[Tensor], Tensor]) -> Tensor:
        baseline = GaussianClassifier(len(found.class_names))
        for rows in arrivals:
            baseline.learn(transform(x[rows]), y[rows])
        return baseline(transform(x[~train])).argmax(1)

    return [
        torch.from_numpy(model.predict(x[~train])),
        gaussians(torch.clone),
        gaussians(torch.sqrt),
    ]


def main() -> None:
    data, rows = arguments(__doc__).data, []
    for name, base in RESNET18S.items():
        for layers in LAYERS:
            found = network_features(data, name, layers)
            assert found.is_train is not None
            truth = found.labels[~found.is_train]
            ours, *theirs = (100.0 * (predicted == truth) for predicted in answers(found, base))
            groups = (slice(None), truth < base, truth >= base)
            cells = [" / ".join(f"{s[g].mean():.1f}" for g in groups) for s in (ours, *theirs)]
            lead = paired((ours - max(theirs, key=torch.mean)).numpy())
            rows.append([f"`{name}`, {layers}", *cells, lead])
    write_section(
        "suite",
        "A network's own features",
        "Each frozen ResNet18 trained on the first 50 or 10 classes of CIFAR-100, and then gives "
        "features of all 100. The pretrained ODEs have seen neither these networks nor these "
        "classes. Cells are the test accuracy on all / base / later classes. The Gaussians have "
        "full covariances. The lead is over the better kind of them, with its 95% interval over "
        "the 10,000 images.",
        markdown(["Features", "HDFA", "Gaussians", "Gaussians, Tukey transform", "Lead"], rows),
    )


if __name__ == "__main__":
    main()
