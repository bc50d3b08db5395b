"""Each Avalanche strategy without and with HDFAPlugin, on cached features."""

from statistics import mean, stdev

import torch
from avalanche.evaluation.metrics import StreamAccuracy
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

from benchmarks.incremental.strategy_zoo import STRATEGIES, build
from benchmarks.inputs import CIFAR_FEATURES, arguments
from benchmarks.pages import markdown, write_section
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.incremental.comparison import without_avalanche_warnings
from hdfa_plugins.experiments.incremental.streams import Stream, make_stream

SIZES, PER_CLASS, SEEDS = (10, 5, 5), 100, 3


def final_accuracy(name: str, stream: Stream, plugin: bool, seed: int) -> float:
    with seeded(seed), without_avalanche_warnings():
        model = nn.Sequential(
            nn.Linear(stream.inputs.shape[1], 128), nn.ReLU(), nn.Linear(128, sum(SIZES))
        )
        accuracy, benchmark = StreamAccuracy(), stream.benchmark()
        strategy = build(
            name,
            model,
            20 * sum(SIZES),
            len(SIZES),
            optimizer=torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
            train_mb_size=16 if name == "ER_AML" else 50,
            train_epochs=3,
            eval_mb_size=1000,
            plugins=[HDFAPlugin(seed=seed)] if plugin else [],
            evaluator=EvaluationPlugin(accuracy),
        )
        strategy.train(benchmark.train_stream)
        strategy.eval(benchmark.test_stream)
    return 100 * float(accuracy.result())


def main() -> None:
    data = read_features(arguments(__doc__).data / CIFAR_FEATURES)
    assert data.is_train is not None, "the file needs a test split"
    kept = (data.labels < sum(SIZES)) & ~data.is_train
    for label in range(sum(SIZES)):
        rows = (data.is_train & (data.labels == label)).nonzero()[:, 0]
        kept[rows[:: len(rows) // PER_CLASS]] = True
    stream = make_stream(data.features[kept], data.labels[kept], data.is_train[kept], SIZES, False)

    def cell(name: str, plugin: bool) -> str:
        values = [final_accuracy(name, stream, plugin, seed) for seed in range(SEEDS)]
        return f"{mean(values):.1f} ± {stdev(values):.1f}"

    write_section(
        "plugin",
        "Avalanche strategies without and with the plugin",
        f"Final accuracy on features of {sum(SIZES)} CIFAR-100 classes (10 + 5 + 5), {PER_CLASS} "
        "training samples each, a trainable hidden layer of 128 units, 3 epochs. Strategies with a "
        "buffer hold 400 samples; to the others the plugin adds 20 a class. No strategy is tuned, "
        f"so this shows that the plugin works and is no ranking. Mean ± SD of {SEEDS} seeds.",
        markdown(
            ["Strategy", "Without", "With"],
            [[name, cell(name, False), cell(name, True)] for name in STRATEGIES],
        ),
    )


if __name__ == "__main__":
    main()
