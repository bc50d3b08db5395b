"""Which parts earn the class-incremental gain, on cached CIFAR-100 features.

With frozen features the plugin's final classifier is the plain entry's, so this uses that.
"""

import argparse
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from benchmarks.pages import RESULTS, markdown, write_page
from hdfa_plugins import HDFA, Settings
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments import variants
from hdfa_plugins.experiments.streams import Stream, open_stream
from hdfa_plugins.method.settings import ReadoutName
from hdfa_plugins.tasks.incremental.hdfa import snapshot_of

ROWS: dict[str, dict[str, Any]] = {
    "HDFA": {},
    "No flows and no augmentation": variants.VARIANTS["no-aug"].changes,
    "16 synthetic classes": {"pairs": 16},
    "Flat space": {"curvature": -1e-8},
    "Curvature −0.1": {"curvature": -0.1},
    "Paper loss": {"loss": "paper"},
    "Sampled loss, 5 draws": {"loss": "sampled"},
    "Rank 16": {"rank": 16},
    "Adapted to this data": {"meta_steps": 20},
    "The local estimator": {
        "estimator": "local",
        "meta_steps": 20,
        "inner_steps": 20,
        "step_size": 1.0,
    },
}


def hits(stream: Stream, changes: dict[str, Any]) -> list[np.ndarray]:
    """Whether each test sample is right after the last step, under each readout."""
    model, later = HDFA(Settings(**changes)), stream.train & ~stream.base
    model.fit(stream.inputs[stream.base], stream.labels[stream.base])
    model.add_classes(stream.inputs[later], stream.labels[later])
    results, truth = [], stream.labels[stream.test].numpy()
    for readout in get_args(ReadoutName):
        classifier = snapshot_of(model).model.classifier
        classifier.readout = readout
        with torch.no_grad():
            results.append(
                100.0 * (classifier(stream.inputs[stream.test]).argmax(1).numpy() == truth)
            )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the feature file")
    stream = open_stream(read_features(parser.parse_args().data), 50, 5)
    results, rows = {name: hits(stream, changes) for name, changes in ROWS.items()}, []
    for name, readouts in results.items():
        rows.append([name])
        for own, reference in zip(readouts, results["HDFA"], strict=True):
            gap = own - reference
            rows[-1] += [
                f"{own.mean():.2f}",
                f"{gap.mean():+.2f} ± {1.96 * gap.std() / len(gap) ** 0.5:.2f}",
            ]
    write_page(
        RESULTS / "ablation_incremental.md",
        "Class-incremental ablation",
        "Final accuracy, 50 base classes + 50, one seed. Δ is the difference to HDFA, with its "
        "paired 95% interval over the test samples. Both readouts are of the same fit. "
        "CIFAR-100's training samples were in the shipped flows' meta-training.",
        markdown(["Variant", "Likelihood readout", "Δ", "Distance readout", "Δ"], rows),
    )


if __name__ == "__main__":
    main()
