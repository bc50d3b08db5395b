"""What the few-shot learner gains by reading earlier layers of a pretrained backbone."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.incremental.layers import PAIRS, Pair
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_section
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.layers.reading import narrowed
from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks
from hdfa_plugins.learn2learn._evaluation import Interval

CLASSES = (40, 16, 20)  # that train, validate and test
SAMPLES, CHOOSING, SHOTS = 20, 60, (1, 5)


def classes_of(pair: Pair, data: Path, validate: bool) -> list[TensorDataset]:
    """To `validate`, some of the training classes take the place of the test's."""
    inputs, labels = pair.data(data)
    groups = [rows[:SAMPLES] for rows in by_label(labels).values()]
    with seeded(0):
        train, validation, test = torch.randperm(len(groups))[: sum(CLASSES)].split(CLASSES)
    parts = (
        (train[len(test) :], validation, train[: len(test)])
        if validate
        else (train, validation, test)
    )
    chosen = (torch.cat([groups[k] for k in part]) for part in parts)
    return [TensorDataset(inputs(rows), labels[rows]) for rows in chosen]


def gains(pair: Pair, sets: list[TensorDataset], episodes: int) -> tuple[list[str], list]:
    """The layers that the learner keeps, and by shots the last layer's accuracy and the gain."""
    backbone = pair.model()
    setattr(backbone, "fc" if hasattr(backbone, "fc") else "head", nn.Identity())
    few = (FewShotTasks(part, 1, queries=5, episodes=CHOOSING) for part in sets[:2])
    encoder = (learner := FewShotLearner(backbone).fit(*few))._encoder
    # The learner runs the backbone in every episode. These many take features that are made once.
    joined = [(encoder(part.tensors[0]), part.tensors[1]) for part in sets]
    last = [(narrowed(encoder.reader.layers, (), x), labels) for x, labels in joined]
    found = []
    for shots in SHOTS:
        evaluations = []
        for features in (last, joined):
            train, validation, test = (
                FewShotTasks(TensorDataset(*part), shots, episodes=episodes) for part in features
            )
            evaluations.append(FewShotLearner().fit(train, validation).evaluate(test))
        # The labels and the seed are the same, so both have the same episodes.
        alone, together = (own.per_episode[:, 0] for own in evaluations)
        found.append((evaluations[0].accuracy, Interval.of(together - alone)))
    return learner.layers, found


def main() -> None:
    args, rows, means = arguments(__doc__, episodes=2000, validate=False), [], []
    for name, pair in PAIRS.items():
        if not pair.epochs:
            layers, found = gains(pair, classes_of(pair, args.data, args.validate), args.episodes)
            cells = [text for last, gain in found for text in (f"{last:.1f}", _signed(gain))]
            rows.append([name, ", ".join(f"`{layer}`" for layer in layers) or "none", *cells])
            means.append([gain.mean for _, gain in found])
            print(rows[-1], flush=True)
    rows.append(
        ["Mean", "", *(text for gain in np.mean(means, 0) for text in ("", f"{gain:+.1f}"))]
    )
    columns = (text for shots in SHOTS for text in (f"Last layer, {shots}-shot", "Gain"))
    write_section(
        "layers",
        "Earlier layers in episodes",
        "The accuracy of `FewShotLearner(backbone, layers=[])` in five-way episodes, and what "
        f'"auto" gains on it. Of each data set, {CLASSES[0]} classes of {SAMPLES} samples train, '
        f"{CLASSES[1]} validate and {CLASSES[2]} test. The layers were chosen on {CHOOSING} "
        f"validation episodes of one shot. ± is a 95% interval over {args.episodes:,} episodes.",
        markdown(["Backbone and data", "Layers kept", *columns], rows),
    )


def _signed(gain: Interval) -> str:
    return f"{gain.mean:+.1f} ± {gain.ci95:.1f}"


if __name__ == "__main__":
    main()
