"""Twelve data sets that the pretrained ODEs never saw, beside scikit-learn's classifiers."""

import tempfile
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from benchmarks.inputs import arguments
from benchmarks.pages import markdown, spread, write_section
from benchmarks.parallel import in_parallel
from hdfa_plugins import HDFA
from hdfa_plugins.classifier.hdfa import snapshot_of
from hdfa_plugins.data import read_features

TABLES = ("vowel", "page-blocks", "letter", "satellite", "segment", "dna", "yeast")
EMBEDDINGS = (
    *("atis-minilm", "trec-minilm", "stackoverflow-minilm", "fashion-pixels", "fashion-resnet18"),
)
REGIMES, SEEDS, DRAWS = ("full", "mixed", "20", "5"), range(3), 100
PEERS = ("nearest mean", "LDA", "logistic", "neighbours", "SVM")
CONTROLS = ("without subclusters", "without ODEs")
SAMPLED = ("Real samples", "Plain Gaussians", "`sample`, without ODEs", "`sample`")
REJECTED = ("As fitted", "After a reload and an edit")
Scores = dict[str, float]


def measure(folder: Path, name: str, regime: str, seed: int) -> Scores:
    found, random = read_features(folder / f"{name}.npz"), np.random.default_rng(seed)
    assert found.is_train is not None
    x, y, train = (t.numpy() for t in (found.features, found.labels, found.is_train))
    test, truth, classes = x[~train], y[~train], len(found.class_names)
    scarce = random.permutation(classes) < round(0.4 * classes)
    few, many = {"full": (None, None), "mixed": (5, None), "20": (20, 20), "5": (5, 5)}[regime]
    groups = [random.permutation(np.flatnonzero(train & (y == k))) for k in range(classes)]
    rows = np.concatenate([own[: few if scarce[k] else many] for k, own in enumerate(groups)])
    x, y = x[rows], y[rows]
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        model, plain = HDFA().fit(x, y), HDFA(flows=False).fit(x, y)
        answers = _peers(x, y, test, name in TABLES) | {"HDFA": model.predict(test)}
        answers |= {"without subclusters": _whole(model, test), "without ODEs": plain.predict(test)}
        if regime == "5" and name in EMBEDDINGS:
            drawn = [
                (x, y),
                _gaussians(x, y, random),
                *(m.sample(DRAWS, seed=seed) for m in (plain, model)),
            ]
            answers |= {n: _logistic(*own, test) for n, own in zip(SAMPLED, drawn, strict=True)}
        scores = {n: 100 * balanced_accuracy_score(truth, own) for n, own in answers.items()}
        return scores | (_rejected(model, x, y, test, truth) if regime == "5" else {})


def _peers(x: np.ndarray, y: np.ndarray, test: np.ndarray, table: bool) -> dict[str, np.ndarray]:
    scaler, counts = StandardScaler(with_std=table).fit(x), np.bincount(y)
    centred = scaler.transform(x), scaler.transform(test)
    scaled = centred if table else tuple(map(normalize, centred))
    models: list[Any] = [
        NearestCentroid(),
        LinearDiscriminantAnalysis("lsqr", "auto", np.full(len(counts), 1 / len(counts))),
        LogisticRegression(class_weight="balanced", max_iter=500),
        KNeighborsClassifier(5 if counts.min() >= 8 else 1),
        SVC(C=10, class_weight="balanced"),
    ]
    inputs = (centred if name == "LDA" else scaled for name in PEERS)
    return {n: m.fit(a, y).predict(b) for n, m, (a, b) in zip(PEERS, models, inputs, strict=True)}


def _whole(model: HDFA, test: np.ndarray) -> np.ndarray:
    classifier = snapshot_of(model).model.classifier
    readout = classifier.fitted("likelihood")
    readout = readout._replace(density=replace(readout.density, mixture=None))
    with torch.no_grad():
        logits = classifier.read(readout.logits, classifier.columns_by_id(), torch.from_numpy(test))
    return logits.argmax(1).numpy()


def _gaussians(x: np.ndarray, y: np.ndarray, random: np.random.Generator) -> tuple[Any, Any]:
    """Draws about the class means, with the pooled covariance."""
    means, labels = np.stack([x[y == k].mean(0) for k in np.unique(y)]), np.unique(y).repeat(DRAWS)
    noise = (
        random.normal(size=(len(labels), len(x))) @ (x - means[y]) / (len(x) - len(means)) ** 0.5
    )
    return means[labels] + noise, labels


def _logistic(x: np.ndarray, y: np.ndarray, test: np.ndarray) -> np.ndarray:
    x, test = (normalize(own - x.mean(0)) for own in (x, test))
    return LogisticRegression(max_iter=500).fit(x, y).predict(test)


def _rejected(model: HDFA, x: np.ndarray, y: np.ndarray, test: Any, truth: Any) -> Scores:
    """The mean over classes. The edit adds the last two fifths of them to a loaded file."""
    first = y < round(0.6 * (y.max() + 1))
    with tempfile.TemporaryDirectory() as folder:
        HDFA().fit(x[first], y[first]).save(path := Path(folder) / "model")
        edited = HDFA.load(path).add_classes(x[~first], y[~first])
    share = 100 / np.bincount(truth)[truth] / len(set(truth))
    return {n: share @ m.is_unknown(test) for n, m in zip(REJECTED, (model, edited), strict=True)}


def main() -> None:
    args, names = arguments(__doc__, jobs=2), (*TABLES, *EMBEDDINGS)
    cells = [(n, r, s) for n in names for r in REGIMES for s in SEEDS[: 1 if r == "full" else None]]
    runs = in_parallel(measure, [(args.data / "suite", *cell) for cell in cells], args.jobs)
    found: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for (name, regime, _), scores in zip(cells, runs, strict=True):
        for key, value in scores.items():
            found[name, regime, key].append(value)

    def best(name: str, regime: str) -> str:
        return max(PEERS, key=lambda peer: np.mean(found[name, regime, peer]))

    def lead(name: str, regime: str, method: str = "HDFA") -> np.ndarray:
        return np.subtract(found[name, regime, method], found[name, regime, best(name, regime)])

    def summary(method: str) -> list[str]:
        leads = {(n, r): lead(n, r, method).mean() for n in names for r in REGIMES}
        means = [
            np.mean([leads[n, r] for n in own for r in REGIMES]) for own in (TABLES, EMBEDDINGS)
        ]
        worst = min(leads, key=leads.__getitem__)
        return [method, *(f"{m:+.2f}" for m in means), f"{leads[worst]:+.1f} ({', '.join(worst)})"]

    def cell(name: str, regime: str) -> str:
        ours = np.mean(found[name, regime, "HDFA"])
        return f"{ours:.1f}; {spread(lead(name, regime))} over {best(name, regime)}"

    def at_five(sets: tuple[str, ...], keys: tuple[str, ...]) -> str:
        rows = [[n, *(spread(found[n, "5", key]) for key in keys)] for n in sets]
        means = (spread(np.mean([found[n, "5", key] for n in sets], 0), 2) for key in keys)
        return markdown(["Data", *keys], [*rows, ["Mean", *means]])

    write_section(
        "suite",
        "Twelve data sets that the ODEs never saw",
        "Scores are the balanced accuracy on the test rows, and ± is the standard deviation of "
        "three draws of the training samples. `full` has all of those, `mixed` has 5 for 40% of "
        "the classes, and the others have at most 20 or 5 a class. The *lead* is HDFA's score less "
        "that of the best of five peers, picked on the test rows: nearest mean, LDA with "
        "shrinkage, logistic regression, nearest neighbours and an RBF SVM. Tables are "
        "standardised for the peers. Embeddings and pixels are centred and, but for LDA, scaled to "
        "unit length. HDFA gets the features as they are. No ODE trained on these sets, but the "
        "design of the subclusters and of the asinh transform "
        "was chosen on held-out training rows of theirs.",
        markdown(
            ["Mean lead", "7 tables", "5 embeddings and pixels", "Worst cell"],
            [summary(method) for method in ("HDFA", *CONTROLS)],
        ),
        "Each cell has HDFA's score, and then its lead.",
        markdown(["Data", *REGIMES], [[n, *(cell(n, r) for r in REGIMES)] for n in names]),
        "### Augmented features for another classifier",
        f"Logistic regression on 5 real samples a class, or on {DRAWS} a class that are drawn from "
        "what those show. It gets them centred and of unit length.",
        at_five(EMBEDDINGS, SAMPLED),
        "### Known inputs that are rejected",
        "The percentage when 5 is asked for, from 5 samples a class. For the second column, 60% of "
        "the classes are fitted, saved and loaded, and the others are then added.",
        at_five(names, REJECTED),
    )


if __name__ == "__main__":
    main()
