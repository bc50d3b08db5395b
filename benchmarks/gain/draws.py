"""The closed-form losses against 5, 10, 20 and 50 explicit draws, in accuracy and CPU time."""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.pages import RESULTS, markdown, write_page
from hdfa_plugins._support.modules import seeded
from hdfa_plugins._support.progress import progress
from hdfa_plugins.data import read_features, read_split
from hdfa_plugins.learn2learn._evaluation import Interval
from hdfa_plugins.method.meta_training import meta_train
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.method.statistics.metric import BaseMetric
from hdfa_plugins.tasks.episodic.learner import Batch, EpisodicLearner, measure

WAYS, QUERIES, BATCH, VALIDATION_EPISODES = 5, 15, 25, 100
REFERENCE = "geodesic closed form"
LOSSES: dict[str, dict] = {
    REFERENCE: {"loss": "geodesic"},
    "paper's closed form": {"loss": "paper"},
    **{f"{draws} draws": {"loss": "sampled", "draws": draws} for draws in (5, 10, 20, 50)},
    "no augmentation": {"augment": False},
}


def sample(classes: list[Tensor], shots: int, episodes: int) -> Batch:
    """Episodes from each class's (n, d) features."""
    ways = torch.rand(episodes, len(classes)).topk(WAYS).indices
    picks = [classes[k][torch.randperm(len(classes[k]))[: shots + QUERIES]] for k in ways.flatten()]
    support, query = torch.stack(picks).unflatten(0, ways.shape).split([shots, QUERIES], -2)
    labels = torch.arange(WAYS).repeat_interleave(QUERIES).expand(episodes, -1)
    kept = torch.ones(episodes, len(classes), dtype=torch.bool).scatter(1, ways, False)
    return Batch(support, query.flatten(1, 2), labels, kept)


def trained(
    settings: Settings, metric: BaseMetric, base: list[Tensor], validation: list[Batch]
) -> EpisodicLearner:
    learner, shots = EpisodicLearner(base[0].shape[1], settings), validation[0].support.shape[-2]
    learner.metric = metric
    # Drawn first, since the sampled loss would shift the generator and get other episodes.
    batches = iter([sample(base, shots, settings.meta_batch) for _ in range(settings.meta_steps)])
    meta_train(
        learner, lambda: learner.loss(next(batches)), lambda: learner.validate(validation), settings
    )
    return learner


def compare(parts: list[list[Tensor]], shots: int, episodes: int, meta_steps: int) -> str:
    base, val, test = parts
    common = {
        "estimator": "local",
        "readout": "distance",
        "meta_steps": meta_steps,
        "meta_batch": 4,
    }
    validation = [sample(val, shots, BATCH) for _ in range(VALIDATION_EPISODES // BATCH)]
    first = EpisodicLearner(base[0].shape[1], Settings.episodic())
    rows = torch.arange(len(base)).repeat_interleave(torch.tensor([len(x) for x in base]))
    first.metric.fit(torch.cat(base), rows)
    first.choose_metric(validation)
    learners = {}
    for name, changes in progress(LOSSES.items(), f"{shots}-shot"):
        with seeded(1):
            settings = Settings.episodic(**common, **changes)
            learners[name] = trained(settings, first.metric, base, validation)

    # The losses take turns on each batch, so that a change in the machine's load meets them all.
    accuracies: dict[str, list[Tensor]] = {name: [] for name in LOSSES}
    seconds = dict.fromkeys(LOSSES, 0.0)
    for start in range(0, episodes, BATCH):
        batch = sample(test, shots, min(BATCH, episodes - start))
        for name, learner in learners.items():
            with torch.no_grad():
                before = time.process_time()
                fitted = learner.fit(batch.support)
                seconds[name] += time.process_time() - before
                scores = learner.score(fitted, batch.query)
            accuracies[name].append(measure(scores, batch.labels)[:, 0])
    table = []
    for name in LOSSES:
        own, reference = torch.cat(accuracies[name]), torch.cat(accuracies[REFERENCE])
        gain = "" if name == REFERENCE else "{:+.2f} ± {:.2f}".format(*Interval.of(own - reference))
        accuracy, ratio = Interval.of(own), seconds[name] / seconds[REFERENCE]
        timing = [f"{seconds[name]:.2f}", f"{ratio:.1f}"]
        table.append([name, "{:.2f} ± {:.2f}".format(*accuracy), gain, *timing])
    return markdown(["loss", "accuracy", "paired difference", "CPU seconds", "time ratio"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path)
    parser.add_argument("split", type=Path)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--meta-steps", type=int, default=48)
    parser.add_argument("--out", type=Path, default=RESULTS / "draws.md")
    options = parser.parse_args()
    torch.manual_seed(0)
    data = read_features(options.features)
    split = read_split(options.split, data.class_names)
    parts = [[data.features[data.labels == label] for label in part] for part in split]
    sections = [
        f"## {shots}-shot\n\n{compare(parts, shots, options.episodes, options.meta_steps)}"
        for shots in (1, 5)
    ]
    write_page(
        options.out,
        "Closed forms against draws",
        f"The same {options.episodes:,} {WAYS}-way test episodes for every loss, with 95% "
        "intervals; one seed. As in the HFA supplement there are no synthetic classes, and the "
        "readout is the distance. Each row meta-trains its own flows for up to "
        f"{options.meta_steps} steps of 4 episodes, stopped early on {VALIDATION_EPISODES} "
        "validation episodes. The seconds are for estimating the distributions and fitting the "
        "classifiers of all test episodes, "
        f"{BATCH} at a time; the last row shows the part that is not the loss.",
        *sections,
        "The supplement, on mini-ImageNet and a GPU, has its closed form 0.8 to 1.3 points above "
        "the draws, which take 2.4 to 4.0 times as long.",
    )


if __name__ == "__main__":
    main()
