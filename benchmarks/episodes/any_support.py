"""Does the rate of false rejections hold for supports of other ways and shots?"""

from pathlib import Path

import numpy as np
import torch

from benchmarks import pages
from benchmarks.episodes.episode_tables import cifar
from benchmarks.inputs import SPLITS, arguments
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.data import ClassSplit, FeatureSet, read_features
from hdfa_plugins.experiments.dividing import random_split
from hdfa_plugins.experiments.episodic.comparison import split_tasks
from hdfa_plugins.learn2learn import FewShotLearner

SUPPORTS = {
    "5 × 1": [1] * 5,
    "5 × 5": [5] * 5,
    "1, 1, 1, 1, 5": [1, 1, 1, 1, 5],
    "1, 20, 20": [1, 20, 20],
    "2 × 1": [1] * 2,
    "2 × 10": [10] * 2,
    "15 × 2": [2] * 15,
    "5 × 30": [30] * 5,
}
SETS, SHOTS = (*SPLITS, "CLINC150"), (1, 5)
QUERIES, CLASSES_DRAWN = 10, 600


def rate(learner: FewShotLearner, data: FeatureSet, classes: list[int], shots: list[int]) -> float:
    random, groups, rejected = np.random.default_rng(0), by_label(data.labels), []
    for _ in range(CLASSES_DRAWN // len(shots)):
        rows = [random.permutation(groups[k]) for k in random.permutation(classes)[: len(shots)]]
        support = np.concatenate([own[:n] for own, n in zip(rows, shots, strict=True)])
        query = np.concatenate([own[-QUERIES:] for own in rows])
        found = learner.predict(data.features[support], data.labels[support], data.features[query])
        rejected.append(found.rejected)
    return 100 * float(torch.cat(rejected).float().mean())


def read(folder: Path, name: str) -> tuple[FeatureSet, ClassSplit]:
    if name in SPLITS:
        return cifar(folder, name)
    data = read_features(folder / "clinc150-minilm.npz")
    return data, random_split(len(data.class_names), 0)


def main() -> None:
    args, rows = arguments(__doc__, seed=0), []
    for name in SETS:
        data, split = read(args.data, name)
        for shots in SHOTS:
            tasks = split_tasks(data, split, open_set=True, shots=shots, seed=args.seed)
            learner = FewShotLearner(seed=args.seed).fit(tasks.train, tasks.val)
            rates = [f"{rate(learner, data, split.test, own):.1f}" for own in SUPPORTS.values()]
            rows.append([f"{name}, 5 × {shots}", *rates])
    pages.write_section(
        "supports",
        "Rejection with any support",
        "The percent of known queries that are rejected where 5 are asked for, on the test "
        "classes. A column is a support, as ways × shots or as each class's shots. A cell has "
        f"{QUERIES * CLASSES_DRAWN:,} queries, and a standard error of about 0.6.",
        pages.markdown(["Calibrated on", *SUPPORTS], rows),
    )


if __name__ == "__main__":
    main()
