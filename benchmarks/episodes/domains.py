"""A learner that is fitted on one data set and asked about another, beside plain baselines."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from benchmarks import pages
from benchmarks.episodes.episode_tables import cifar
from benchmarks.inputs import CIFAR_FEATURES, arguments
from benchmarks.pretraining.sources import archived_images
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.data import ImageSet, read_features
from hdfa_plugins.episodic.learner import Batch, Scores, nearest_mean
from hdfa_plugins.experiments.dividing import random_split
from hdfa_plugins.experiments.episodic.baselines import Logistic
from hdfa_plugins.experiments.episodic.comparison import SplitTasks, run_baseline, split_tasks
from hdfa_plugins.learn2learn import FewShotLearner, FewShotTasks
from hdfa_plugins.learn2learn._evaluation import evaluate
from hdfa_plugins.service.extraction import extract_features

BACKBONE, SIZE, CHARACTERS, QUERIES = "resnet18.a1_in1k", 160, 40, 10
FILES = {
    "CIFAR-FS": CIFAR_FEATURES,
    "Fashion-MNIST": "suite/fashion-resnet18.npz",
    "Banking77": "banking77-minilm.npz",
    "CLINC150": "clinc150-minilm.npz",
    "Stack Overflow": "suite/stackoverflow-minilm.npz",
    "TREC": "suite/trec-minilm.npz",
}
# Each data set that a learner is fitted on, and those that it is asked about.
PAIRS = {
    "CIFAR-FS": ("Omniglot", "Fashion-MNIST"),
    "Banking77": ("Stack Overflow", "TREC"),
    "CLINC150": ("Stack Overflow", "Banking77"),
}


@cache
def other_domain(data: Path, name: str, validate: bool) -> TensorDataset:
    """Its test samples or, to `validate`, its training samples, without the smallest classes."""
    if name == "Omniglot":
        part = "images_background" if validate else "images_evaluation"
        pixels, labels = archived_images([data / "omniglot.tar.xz"], part, 105)
        kept = labels % max(1, (int(labels.max()) + 1) // CHARACTERS) == 0
        images = ImageSet(list(pixels[kept].permute(0, 2, 3, 1).numpy()), labels[kept], ())
        return TensorDataset(extract_features(images, BACKBONE, size=SIZE).features, labels[kept])
    found = read_features(data / FILES[name])
    x, y = (own[found.is_train == validate] for own in (found.features, found.labels))
    rows = torch.cat([own for own in by_label(y).values() if len(own) >= 5 + QUERIES])
    return TensorDataset(x[rows], y[rows])


def cosine(support: Tensor, query: Tensor, mask: Tensor | None) -> Scores:
    return nearest_mean(lambda features: features, support, query, mask)


def uncentred_logistic(features: Tensor, rows: Tensor, validation: Sequence[Batch]) -> Logistic:
    """The base classes' centre would mislead it in another domain."""
    return Logistic(torch.zeros_like(features), rows, validation)


def cells(learner: FewShotLearner, tasks: SplitTasks) -> list[str]:
    """The cosine's accuracy, and the gains over it, in the order of the table's columns."""
    plain = evaluate(cosine, learner._encoder, tasks.test, lambda _: torch.zeros(0))
    gains = [run_baseline(uncentred_logistic, tasks, learner._encoder).difference(plain)]
    shift = learner._core.shift
    for usual in (shift.usual[:0], shift.usual):  # Without a usual distance, nothing is checked.
        shift.usual = usual
        gains.append(learner.evaluate(tasks.test).difference(plain))
    return [f"{plain.accuracy:.1f}", *(f"{mean:+.2f} ± {half:.2f}" for mean, half in gains)]


def main() -> None:
    args, rows = arguments(__doc__, episodes=1000, validate=False), []
    shape = {"queries": QUERIES, "episodes": args.episodes}
    for name, others in PAIRS.items():
        data = read_features(args.data / FILES[name])
        split = (
            cifar(args.data, name)[1]
            if name == "CIFAR-FS"
            else random_split(len(data.class_names), 0)
        )
        own = {shots: split_tasks(data, split, False, shots=shots, **shape) for shots in (1, 5)}
        learner = FewShotLearner().fit(own[1].train, own[1].val)
        for other in ("its own other classes", *others):
            row = [name, other]
            for shots, tasks in own.items():
                asked = tasks.val if args.validate else tasks.test
                if other in others:
                    asked = FewShotTasks(
                        other_domain(args.data, other, args.validate), shots, **shape
                    )
                row += cells(learner, tasks._replace(test=asked))
            rows.append(row)
    columns = ["Cosine", "Logistic", "Learner without the check", "Learner"]
    pages.write_section(
        None if args.validate else "supports",
        "Fitted on one domain, and asked about another",
        "`FewShotLearner()` is fitted at one shot, on ResNet18 features of images or MiniLM "
        f"features of texts. Each row has {args.episodes:,} five-way episodes. The first column of "
        "each four is the accuracy of the cosine to class means, on the features as they are. The "
        "others are paired gains over it, with their 95% intervals. The logistic regression is "
        "fitted to each support's unit vectors, with the penalty that the first domain's "
        "validation episodes chose. The check is the learner's test of whether a support is from "
        "its domain. Its constants were chosen on the training samples of these and other data "
        "sets, and on other Omniglot alphabets.",
        pages.markdown(
            ["Fitted on", "Asked about", *(f"{c}, {k}-shot" for k in (1, 5) for c in columns)], rows
        ),
    )


if __name__ == "__main__":
    main()
