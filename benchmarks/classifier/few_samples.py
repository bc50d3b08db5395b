"""The default estimator at every shape of data, with its controls, and its unknown score."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.classifier import scarce
from benchmarks.episodes.episode_tables import cifar
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, spread, write_section
from benchmarks.parallel import in_parallel
from hdfa_plugins import HDFA
from hdfa_plugins.core.statistics import within_classes
from hdfa_plugins.experiments.episodic.comparison import split_tasks
from hdfa_plugins.learn2learn import HDFAHead

DEFAULT = "Default"
VARIANTS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "No ODEs": {"flows": False},
    "No augmentation loss": {"augment": False},
    "By distance": {"readout": "distance"},
    "By distance, no ODEs": {"readout": "distance", "flows": False},
}
ROWS = {
    "New classes of 1 sample: H": "H 1",
    "New classes of 1 sample: accuracy": "accuracy 1",
    "New classes of 5 samples: H": "H 5",
    "New classes of 5 samples: accuracy": "accuracy 5",
    "Full classes: accuracy": "accuracy all",
    "12 classes of 5 samples: gain": "12 × 5",
    "40 classes of 40 down to 1: gain": "long tail",
    **{f"Calibration error, {n}": f"ECE {n}" for n in ("1", "5", "all")},
}
TITLES = {"cifar": "CIFAR-100", "banking": "Banking77", "clinc": "CLINC150"}
SEEDS = range(3)


def measure(data: Path, name: str, variant: str, seed: int) -> scarce.Scores:
    split, changes = scarce.read_split(data, name, validate=False), VARIANTS[variant]
    scores, base = scarce.incremental(split, seed, **changes)
    scores |= scarce.small_tasks(split, seed, **changes)
    if variant == DEFAULT:
        scores |= scarce.false_rejections(split, seed, base)
        x, y = scarce.flat(split.test)
        scores |= unknown_scores(base, split.train[: split.base], x, y >= split.base, "")
        if name == "clinc":
            outside = torch.from_numpy(
                np.load(data / "clinc150-minilm.npz")["out_of_scope"]
            ).float()
            whole, both = HDFA().fit(*scarce.flat(split.train)), torch.cat([x, outside])
            scores |= unknown_scores(
                whole, split.train, both, np.arange(len(both)) >= len(x), " out"
            )
    return scores


def unknown_scores(
    model: HDFA, train: scarce.Classes, x: torch.Tensor, unknown: np.ndarray, suffix: str
) -> scarce.Scores:
    """The AUROC of HDFA's score and of three others. Each baseline gets its better form."""
    samples, labels = scarce.flat(train)
    means, deviations = within_classes(samples, torch.from_numpy(labels))
    unit, centre = torch.nn.functional.normalize, samples.mean(0)

    def squared_distances(rows: torch.Tensor, to: torch.Tensor, ridge: float) -> torch.Tensor:
        values, axes = torch.linalg.eigh(rows.mT @ rows / len(rows))
        whiten = axes * (values.clamp_min(0) + ridge * values.mean()).rsqrt()
        return torch.cdist(x @ whiten, to @ whiten).square().amin(1)

    forms = {
        "HDFA": [model.unknown_score(x)],
        "Top probability": [-model.predict_proba(x).max(1)],
        "Nearest mean": [-(unit(x - c) @ unit(means - c).mT).amax(1) for c in (0, centre)],
        "Relative Mahalanobis": [
            squared_distances(deviations, means, r)
            - squared_distances(samples - centre, centre[None], r)
            for r in (1e-3, 0.1, 1.0)
        ],
    }
    return {
        n + suffix: 100 * max(roc_auc_score(unknown, s) for s in own) for n, own in forms.items()
    }


def unfitted_head(data: Path) -> str:
    hits = []
    for e in split_tasks(*cifar(data, "CIFAR-FS"), open_set=False).test:
        predicted = HDFAHead(e.support, e.support_labels)(e.query).argmax(1)
        cosine = (e.query @ torch.nn.functional.normalize(e.support).mT).argmax(1)
        hits.append(
            [100 * float((p == e.query_labels).float().mean()) for p in (predicted, cosine)]
        )
    (ours, theirs), error = np.mean(hits, 0), 1.96 * np.std(hits, 0)[0] / len(hits) ** 0.5
    return (
        f"An `HDFAHead` that knows no base classes scores {ours:.2f} ± {error:.2f} on "
        f"{len(hits):,} episodes of CIFAR-FS, 5-way 1-shot, where the plain cosine scores "
        f"{theirs:.2f}."
    )


def main() -> None:
    args = arguments(__doc__, jobs=2)
    jobs = [(args.data, n, v, seed) for n in TITLES for v in VARIANTS for seed in SEEDS]
    found: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for (_, name, variant, _), scores in zip(
        jobs, in_parallel(measure, jobs, args.jobs), strict=True
    ):
        for key, value in scores.items():
            found[name, variant, key].append(value)

    def cells(variant: str, key: str) -> list[str]:
        return [spread(found[name, variant, key]) for name in TITLES]

    def means(variant: str, key: str) -> str:
        return " / ".join(f"{np.mean(found[name, variant, key]):.1f}" for name in TITLES)

    def gains(key: str) -> list[str]:
        on, off = ([found[n, v, key] for n in TITLES] for v in list(VARIANTS)[-2:])
        return list(map(spread, np.subtract(on, off)))

    names = list(TITLES.values())
    write_section(
        "few_samples",
        "Any number of classes and samples",
        "The first 60% of the classes, in the order `RandomState(1993)`, have all their samples, "
        "and the others are new. H is the harmonic mean of the accuracies on the two. A gain is "
        f"over the cosine to centred class means, on {scarce.DRAWS} random tasks a seed. The "
        "calibration error is the ECE over 15 bins, with new classes of 1, 5 and all samples. "
        "Cells are percent on the test split, as the mean and standard deviation of three seeds, "
        "which draw the samples.",
        "**The pretrained ODEs trained on the training samples of both text sets, but on no "
        "class of CIFAR-100.** [The suite](suite.md) has data that they never saw.",
        markdown(["Work", *names], [[work, *cells(DEFAULT, key)] for work, key in ROWS.items()]),
        "### Controls",
        f"Means, as {' / '.join(names)}. Without ODEs, the statistical estimates are augmented, "
        "and the readout's states are the best constants. Distances use only the weights.",
        markdown(
            ["Work", *VARIANTS], [[w, *(means(v, k) for v in VARIANTS)] for w, k in ROWS.items()]
        ),
        "What the ODEs add by the distance readout, where they act only through the augmentation:",
        markdown(["Work", *names], [[w, *gains(k)] for w, k in list(ROWS.items())[:5]]),
        "### Raw tables",
        "None of the four real tables was in the meta-training; generated lines and grids were. "
        "Their columns' scales span six decades. Accuracy over two rounds of five folds.",
        markdown(
            ["Table", "HDFA", "LDA"], [[n, f"{a:.1f}", f"{b:.1f}"] for n, a, b in scarce.tables(0)]
        ),
        "### Without base classes",
        unfitted_head(args.data),
    )
    methods = ("HDFA", "Top probability", "Nearest mean", "Relative Mahalanobis")
    write_section(
        "few_samples",
        "Unknown inputs",
        "The classifier learns 60% of the classes, and the other 40% are unknown. For the last "
        "column it learns all of CLINC150, whose own 1,000 out-of-scope texts are unknown. Cells "
        "are the AUROC on the test split. The pretrained ODEs trained on the training samples of "
        "both text sets. Each baseline gets the best of its forms on the test split.",
        markdown(
            ["Score", *names, "Out of scope"],
            [
                [
                    m,
                    *(means(DEFAULT, m).split(" / ")),
                    f"{found['clinc', DEFAULT, f'{m} out'][0]:.1f}",
                ]
                for m in methods
            ],
        ),
        "The share of known classes' test samples that is rejected when 5% is asked for, over "
        "three draws of the samples. [The suite](suite.md) has more data, a reload and an edit.",
        markdown(
            ["Samples a class", *names],
            [[n, *cells(DEFAULT, f"rejected {n}")] for n in ("1", "5", "20", "all")],
        ),
    )


if __name__ == "__main__":
    main()
