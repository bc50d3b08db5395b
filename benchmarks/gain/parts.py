"""Each of the paper's parts against its own control, on data that the pretrained ODEs never saw."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.episodes.episode_tables import cifar
from benchmarks.finished import once
from benchmarks.inputs import CIFAR_FEATURES, SPLITS, arguments
from benchmarks.pages import markdown, paired, write_section
from benchmarks.parallel import in_parallel
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.episodic.comparison import split_tasks
from hdfa_plugins.experiments.fingerprints import file_digest
from hdfa_plugins.experiments.incremental.methods import METHODS, Hdfa
from hdfa_plugins.experiments.incremental.recipes import FEATURES, run_incremental
from hdfa_plugins.experiments.incremental.streams import open_stream
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.variants import Variant
from hdfa_plugins.learn2learn import FewShotLearner

Changes = dict[str, Any]
_PLAIN = {"augment": False, "pairs": 0}
_FLAT = {"curvature": -1e-8}
_KEPT = {"learn_curvature": False}
# A part, its control, and for our default and then the paper's method: the changes with the part
# and those without it. None marks a part that the estimator does not have.
PARTS: list[tuple[str, str, tuple[Changes, Changes] | None, tuple[Changes, Changes]]] = [
    ("Augmentation", "none", ({}, _PLAIN), ({}, _PLAIN)),
    ("The closed form", "five draws", ({}, {"loss": "sampled"}), ({}, {"loss": "sampled"})),
    ("The ODEs", "direct estimates", ({}, {"flows": False}), ({}, {"flows": False})),
    ("Synthetic classes", "none", ({"pairs": 10}, {}), ({}, {"pairs": 0})),
    ("The hierarchy penalty", "none", None, ({}, {"hierarchy_weight": 0.0})),
    ("Curvature", "flat space", ({"curvature": -0.1}, _FLAT), ({}, _FLAT | _KEPT)),
    ("Learning the curvature", "keeping it", None, ({}, _KEPT)),
    (
        "The likelihood readout, which is ours",
        "the paper's distances",
        ({}, {"readout": "distance"}),
        ({"readout": "likelihood"}, {}),
    ),
]
SUITE = ("stackoverflow-minilm", "fashion-resnet18", "letter")
# A column: its data sets, and the samples of a new class.
TASKS: dict[str, tuple[tuple[str, ...], int | None]] = {
    "New classes of 5 samples": (SUITE, 5),
    "Full classes": (SUITE, None),
    "1-shot episodes": (("CIFAR-FS",), 1),
}
EPISODES = 1000


def run(folder: Path, name: str, shots: int | None, variant: Variant, seed: int) -> Result:
    if name not in SUITE:
        tasks = split_tasks(*cifar(folder, name), False, episodes=EPISODES, seed=seed)
        learner = FewShotLearner(settings=variant.settings("fewshot", seed))
        accuracy = learner.fit(tasks.train, tasks.val).evaluate(tasks.test).accuracy
        return Result(name, 0, {"accuracy": accuracy})
    data, METHODS["part"] = read_features(folder / "suite" / f"{name}.npz"), Hdfa(variant)
    stream = open_stream(data, round(0.6 * len(data.class_names)), 2)
    (result,) = run_incremental(stream, FEATURES, ["part"], seed=seed, shots=shots)
    return Result(name, 0, {"accuracy": result.scores["final_accuracy"]})


def accuracy(folder: Path, name: str, *job: Any) -> float:
    files = [f"suite/{name}.npz"] if name in SUITE else [CIFAR_FEATURES, f"splits/{SPLITS[name]}"]
    data = file_digest(*(folder / file for file in files))
    score = once(job, partial(run, folder, name, *job), data)["accuracy"]
    print(name, job, f"{score:.2f}", flush=True)
    return score


def section(folder: Path, of_paper: bool, seeds: int, workers: int) -> str:
    def scores(task: str, changes: Changes) -> np.ndarray:
        (names, shots), variant = TASKS[task], Variant(of_paper, changes)
        jobs = [(folder, n, shots, variant, seed) for n, seed in product(names, range(seeds))]
        return np.array(in_parallel(accuracy, jobs, workers))

    rows = [
        ["The estimator as it comes", "", *(f"{scores(task, {}).mean():.2f}" for task in TASKS)]
    ]
    for part, control, *estimators in PARTS:
        if pair := estimators[of_paper]:
            gains = (scores(task, pair[0]) - scores(task, pair[1]) for task in TASKS)
            rows.append([part, control, *map(paired, gains)])
    return markdown(["Part", "Against", *TASKS], rows)


def main() -> None:
    args = arguments(__doc__, seeds=3, jobs=2)
    write_section(
        "parts",
        "Each part against its control",
        "A table's first row is the accuracy. Each later cell is the gain of one part over the "
        "same estimator without it, paired by data set and seed, with its 95% interval. In the "
        f"first two columns the plugin learns the fixed features of {', '.join(SUITE)}: 60% of "
        f"the classes at first, and the others in two steps. The last has {EPISODES:,} five-way "
        "episodes of CIFAR-FS's test classes, on ResNet18 features. The pretrained ODEs trained on "
        f"none of these classes. Each data set has {args.seeds} seeds.",
        "### Our default",
        "It has no synthetic classes and is nearly flat, so those two rows switch the part on.",
        section(args.data, False, args.seeds, args.jobs),
        "### The paper's method",
        section(args.data, True, args.seeds, args.jobs),
    )


if __name__ == "__main__":
    main()
