"""The default estimator at every shape of data, with its controls, and its unknown score.

Run `python -m benchmarks.shipped DATA --controls` first, which trains the other flows.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, load_file
from sklearn.metrics import roc_auc_score

from benchmarks.classifier import scarce
from benchmarks.episodes.episode_tables import cifar
from benchmarks.pages import RESULTS, markdown, spread, write_page
from benchmarks.parallel import in_parallel
from benchmarks.shipped.steps import COUNTS_ONLY, STEPS, weights_path
from hdfa_plugins import HDFA
from hdfa_plugins.experiments.episodes import split_tasks
from hdfa_plugins.learn2learn import HDFAHead
from hdfa_plugins.method.shipped.flows import WEIGHTS, shipped_weights
from hdfa_plugins.method.statistics.moments import within_classes

SHIPPED, LEFT_OUT = "Shipped", "Data set left out"
VARIANTS: dict[str, dict[str, Any]] = {
    SHIPPED: {},
    LEFT_OUT: {},
    "No flows": {"flows": False},
    "Flows that see only counts": {},
    "No augmentation loss": {"augment": False},
}
ROWS = {
    "New classes of 1 sample: H": ("H 1", "35 / 65 / 80"),
    "New classes of 1 sample: accuracy": ("accuracy 1", ""),
    "New classes of 5 samples: H": ("H 5", "53 / 87 / 91"),
    "New classes of 5 samples: accuracy": ("accuracy 5", "56.5 / 88 / 91.5"),
    "Full classes: accuracy": ("accuracy all", "67.5 / 94.0 / 94.6"),
    "12 classes of 5 samples: gain": ("12 × 5", "0.5, the mean of the three"),
    "40 classes of 40 down to 1: gain": ("long tail", "3.5, the mean of the three"),
    **{
        f"Calibration error, {n}": (f"ECE {n}", "4 on average, 8 at worst")
        for n in ("1", "5", "all")
    },
}
TITLES = {"cifar": "CIFAR-100", "banking": "Banking77", "clinc": "CLINC150"}
SEEDS = range(3)


def measure(data: Path, name: str, variant: str, seed: int) -> scarce.Scores:
    other = {LEFT_OUT: (name, seed), "Flows that see only counts": (COUNTS_ONLY, 0)}.get(variant)
    shipped_weights().update(
        load_file(weights_path(*other)) if other else load(WEIGHTS.read_bytes())
    )
    split, changes = scarce.read_split(data, name, validate=False), VARIANTS[variant]
    scores, base = scarce.incremental(split, seed, **changes)
    scores |= scarce.small_tasks(split, seed, **changes)
    if variant in (SHIPPED, LEFT_OUT):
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
        f"{theirs:.2f}. The target is 73.3. Those classes' training images were in the "
        "meta-training."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--trained-for", type=int, default=STEPS, help="the controls' --steps")
    args = parser.parse_args()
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

    controls, names = list(VARIANTS)[2:], list(TITLES.values())
    write_page(
        RESULTS / "few_samples.md",
        "Any number of classes and samples",
        "The first 60% of the classes, in the order `RandomState(1993)`, have all their samples, "
        "and the others are new. H is the harmonic mean of the accuracies on the two. A gain is "
        f"over the cosine to centred class means, on {scarce.DRAWS} random tasks a seed. The "
        "calibration error is the ECE over 15 bins, with new classes of 1, 5 and all samples. "
        "Cells are percent on the test split, as the mean and standard deviation of three seeds, "
        "which draw the samples. The order in which classes come does not change the model.",
        "## The shipped flows",
        "**The training samples of these three data sets were in their meta-training.**",
        markdown(
            ["Work", *names, "Target"], [[w, *cells(SHIPPED, k), t] for w, (k, t) in ROWS.items()]
        ),
        "## Flows that never saw the data set",
        "Each seed has flows of its own, trained without any feature of that data set, from any "
        f"backbone. These and the controls' flows were trained for {args.trained_for:,} steps.",
        markdown(["Work", *names], [[work, *cells(LEFT_OUT, k)] for work, (k, _) in ROWS.items()]),
        "## Controls",
        f"Means, as {' / '.join(names)}. Without flows, the states are the best constants.",
        markdown(
            ["Work", SHIPPED, *controls],
            [[w, *(means(v, k) for v in (SHIPPED, *controls))] for w, (k, _) in ROWS.items()],
        ),
        "## Raw tables",
        "None of the four real tables was in the meta-training; generated lines and grids were. "
        "Their columns' scales span six decades. Accuracy over two rounds of five folds. The "
        "target is to be within 1.5 of LDA.",
        markdown(
            ["Table", "HDFA", "LDA"], [[n, f"{a:.1f}", f"{b:.1f}"] for n, a, b in scarce.tables(0)]
        ),
        "## Without base classes",
        unfitted_head(args.data),
    )
    methods = ("HDFA", "Top probability", "Nearest mean", "Relative Mahalanobis")
    rows = [(m, SHIPPED, m) for m in methods] + [("HDFA, data set left out", LEFT_OUT, "HDFA")]
    write_page(
        RESULTS / "unknown.md",
        "Unknown inputs",
        "The classifier learns 60% of the classes, and the other 40% are unknown. For the last "
        "column it learns all of CLINC150, whose own 1,000 out-of-scope texts are unknown. Cells "
        "are the AUROC on the test split. The training samples of these data sets were in the "
        "shipped flows' meta-training; the last row has three seeds of flows that never saw them. "
        "Each baseline gets the best of its forms on the test split.",
        markdown(
            ["Score", *names, "Out of scope"],
            [[n, *cells(v, k), spread(found["clinc", v, f"{k} out"])] for n, v, k in rows]
            + [["Target", "71.5", "93", "92.5", ""]],
        ),
        "The share of known classes' test samples that is rejected when 5% is asked for, over "
        "three draws of the samples. The target is 3 to 8, from 5 samples a class.",
        markdown(
            ["Samples a class", *names, "With the data set left out"],
            [
                [n, *cells(SHIPPED, f"rejected {n}"), means(LEFT_OUT, f"rejected {n}")]
                for n in ("1", "5", "20", "all")
            ],
        ),
    )


if __name__ == "__main__":
    main()
