"""Whether curvature pays when a network must fit 100 classes into few dimensions."""

import time
from functools import partial

import torch
from torch import nn

from benchmarks.elsewhere.classification_run import CrossEntropy
from benchmarks.inputs import CIFAR_FEATURES, arguments
from benchmarks.pages import write_section
from benchmarks.study import Choice, Study
from hdfa_plugins import HDFALoss
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.fingerprints import fingerprint
from hdfa_plugins.experiments.incremental.streams import Stream, open_stream
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.training import Schedule

DIMENSIONS, SEEDS = (4, 8, 32), 6
EPOCHS, BATCH, HIDDEN = 8, 250, 256
RATES = (0.1, 0.3, 1.0, 3.0)
SCALES = (1.5, 3.0, 6.0, 12.0)


def train_and_score(stream: Stream, choice: Choice, seed: int, final: bool) -> Result:
    options, classes, start = dict(choice.options), sum(stream.sizes), time.perf_counter()
    dim, rows = options.pop("dimensions"), (stream.train & ~stream.held_out).nonzero()[:, 0]
    x = (stream.inputs - stream.inputs[rows].mean(0)) / stream.inputs[rows].std()
    schedule = Schedule(EPOCHS, choice.lr)
    with seeded(seed):
        network = nn.Sequential(
            nn.Linear(x.shape[1], HIDDEN), nn.BatchNorm1d(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, dim)
        )
        batches = torch.cat([rows[torch.randperm(len(rows))] for _ in range(EPOCHS)]).split(BATCH)
        head = CrossEntropy if choice.method == "linear" else partial(HDFALoss, strength=0.0)
        loss = head(dim, classes, **options)
    optimizer = schedule.optimizer(nn.ModuleList([network, loss]))
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = schedule.rate(EPOCHS * step / len(batches))
        optimizer.zero_grad()
        loss(network(x[batch]), stream.labels[batch]).backward()
        optimizer.step()
    scored = stream.test if final else stream.held_out
    logits = nn.Sequential(network, loss.classifier).eval()(x[scored])
    accuracy = 100 * float((logits.argmax(1) == stream.labels[scored]).double().mean())
    return Result(choice.method, time.perf_counter() - start, {"accuracy": accuracy})


def tune(study: Study, dim: int) -> dict[str, Choice]:
    """Flat space and the ball each choose among as many settings."""
    size = {"dimensions": dim}
    chosen = {"linear": study.best(Choice("linear", lr, size) for lr in RATES)}
    for name, curvature in (("flat", -1e-8), ("ball", -1.0)):
        start = Choice(name, RATES[1], size | {"curvature": curvature})
        scaled = study.best(start.but(name, scale=scale) for scale in SCALES)
        chosen[name] = study.best(Choice(name, lr, scaled.options) for lr in RATES[:3])
    return {f"{name}, {dim}": choice for name, choice in chosen.items()}


def main() -> None:
    data = read_features(arguments(__doc__).data / CIFAR_FEATURES)
    stream = open_stream(data, len(data.class_names), 0)
    name = fingerprint(*vars(stream).values(), EPOCHS, BATCH, HIDDEN)
    study = Study(lambda *run: train_and_score(stream, *run), name)
    chosen = {name: choice for dim in DIMENSIONS for name, choice in tune(study, dim).items()}
    comparisons = [
        (part, f"ball, {dim}", f"{other}, {dim}")
        for part, other in (("Curvature", "flat"), ("Against a linear head", "linear"))
        for dim in DIMENSIONS
    ]
    write_section(
        "parts",
        "Curvature in few dimensions",
        f"A perceptron of {HIDDEN} hidden units maps cached features to a few dimensions, and is "
        f"trained for {EPOCHS} epochs under `HDFALoss(strength=0)`, in flat space and in the ball, "
        "or under a linear head and cross-entropy. Settings are chosen on a held-out tenth of the "
        "training data. Within a seed, all methods share the first weights and the batches.",
        *study.report(chosen, comparisons, SEEDS),
    )


if __name__ == "__main__":
    main()
