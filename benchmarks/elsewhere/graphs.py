"""Node classification on Cora, PubMed or Disease, with and without the augmentation."""

import statistics

import torch

from benchmarks.elsewhere.graph_data import Graph, read_graph
from benchmarks.elsewhere.graph_networks import DIM, Training, f1, refit, train
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, paired, write_section
from hdfa_plugins._support.messages import progress

BASELINE, AUGMENTED = "HGCN", "HGCN + HDFALoss"
PLAIN, REFITTED = "HGCN + HDFALoss at strength 0", "HGCN frozen + HFA"
PUBLISHED = {  # HFA supplement, table 1: without and with the augmentation
    "cora": ("79.9 ± 0.6", "81.1 ± 0.7"),
    "pubmed": ("80.3 ± 0.3", "81.5 ± 0.2"),
    "disease": ("74.5 ± 0.9", "78.0 ± 0.7"),
}
CANDIDATES = {
    BASELINE: [Training(dropout=p, weight_decay=w) for p in (0.5, 0.7) for w in (5e-4, 1.5e-3)],
    PLAIN: [Training(0.0, scale, p) for scale in (1.0, 3.0) for p in (0.5, 0.7)],
    AUGMENTED: [Training(strength, scale, 0.7) for strength in (2.0, 6.0) for scale in (1.0, 3.0)],
}
TUNING_SEEDS = (100, 101)


def choose(graph: Graph, candidates: list[Training]) -> Training:
    def merit(training: Training) -> float:
        runs = (train(graph, training, seed) for seed in TUNING_SEEDS)
        return sum(f1(graph, run.predictions, graph.val) for run in runs)

    return max(progress(candidates, "Choosing settings"), key=merit)


def gain(scores: list[float], reference: list[float]) -> str:
    differences = (torch.tensor(scores) - torch.tensor(reference)).numpy()
    return "" if scores is reference else paired(differences)


def describe(training: Training) -> str:
    common = f"dropout {training.dropout}, weight decay {training.weight_decay}"
    own = f", strength {training.strength}, scale {training.scale}"
    return common if training.strength is None else common + own


def main() -> None:
    options = arguments(__doc__, graph="cora", runs=10)
    try:
        graph = read_graph(options.data, options.graph)
    except (ValueError, OSError, ImportError) as error:
        raise SystemExit(f"Error: {error}") from error
    chosen = {name: choose(graph, candidates) for name, candidates in CANDIDATES.items()}
    scores: dict[str, list[float]] = {name: [] for name in (*chosen, REFITTED)}
    for seed in progress(range(options.runs), "Runs"):
        runs = {name: train(graph, training, seed) for name, training in chosen.items()}
        predictions = {name: run.predictions for name, run in runs.items()}
        predictions[REFITTED] = refit(graph, runs[BASELINE].features, seed)
        for name, predicted in predictions.items():
            scores[name].append(f1(graph, predicted, graph.test))

    without, augmented = PUBLISHED[options.graph.lower()]
    published = {BASELINE: without, PLAIN: "", AUGMENTED: augmented, REFITTED: augmented}
    rows = [
        [
            name,
            f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}",
            published[name],
            gain(values, scores[BASELINE]),
            gain(values, scores[PLAIN]) if name == AUGMENTED else "",
        ]
        for name, values in scores.items()
    ]
    write_section(
        "elsewhere",
        f"Graph node classification: {options.graph}",
        f"Test F1, as the mean and deviation of {options.runs} runs. Gains are paired by seed, "
        "with 95% intervals. F1 is that of class 1 for two classes, and accuracy for more.",
        markdown(["method", "F1", "published", "over HGCN", "over strength 0"], rows),
        f"The encoder is two hyperbolic graph convolutions of {DIM} dimensions, without attention. "
        "HGCN has a linear head. `HDFALoss` replaces that head and augments during training, from "
        "running statistics and without ODEs. The last row fits the default `HDFA` "
        "to HGCN's features of the training nodes. The supplement states neither its "
        "settings nor its split, so the protocols may differ.",
        "Validation nodes choose each run's epoch, and one of four settings for each network:",
        "\n".join(f"- {name}: {describe(training)}" for name, training in chosen.items()),
    )


if __name__ == "__main__":
    main()
