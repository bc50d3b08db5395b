"""The wrappers on pixels: Omniglot through learn2learn's CNN4, beside ProtoNet."""

import copy
import tarfile
import time
from collections.abc import Iterable
from pathlib import Path

import learn2learn as l2l
import numpy as np
import torch
from learn2learn.data.transforms import FusedNWaysKShots, LoadData
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.episode_tables import options, section, write_page
from hdfa_plugins._support.progress import progress
from hdfa_plugins.experiments.episodes import SplitTasks, run_baseline, scores_of
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.learn2learn import Episode, FewShotLearner, FewShotTasks
from hdfa_plugins.method.presets import FINE_TUNING_STEPS
from hdfa_plugins.method.settings import Settings

WAYS, QUERIES, PRETRAINING, TUNING, TUNING_RATE = 20, 3, 400, FINE_TUNING_STEPS, 3e-4


def read(archive: Path) -> tuple[Tensor, list[str]]:
    """Images (N, 1, 28, 28) of white strokes, and the folder of each."""
    images = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.name.endswith(".png") and (file := tar.extractfile(member)):
                image = Image.open(file).convert("L").resize((28, 28), Image.Resampling.LANCZOS)
                images[member.name] = np.asarray(image)
    names = sorted(images)
    pixels = torch.from_numpy(np.stack([images[name] for name in names]))
    return 1 - pixels[:, None] / 255, [name.rpartition("/")[0] for name in names]


def make_tasks(archive: Path, episodes: int, seed: int) -> SplitTasks:
    """The background alphabets train, but for their last 100 characters; the others test."""
    images, folders = read(archive)
    names, labels = np.unique(folders, return_inverse=True)
    dataset = l2l.data.MetaDataset(TensorDataset(images, torch.from_numpy(labels)))
    background = sum("images_background" in name for name in names)
    edges = [0, background - 100, background, len(names)]
    tasks = []
    for part, length in enumerate((None, 40, episodes)):
        classes = list(range(edges[part], edges[part + 1]))
        steps = [FusedNWaysKShots(dataset, WAYS, 1 + QUERIES, False, classes), LoadData(dataset)]
        taskset = l2l.data.Taskset(dataset, steps)
        tasks.append(FewShotTasks(taskset, shots=1, episodes=length, seed=seed))
    return SplitTasks(*tasks)


def train_protonet(backbone: nn.Module, episodes: Iterable[Episode], rate: float) -> nn.Module:
    optimizer = torch.optim.Adam(backbone.parameters(), rate)
    for episode in episodes:
        features = backbone(torch.cat([episode.support, episode.query]))
        head = l2l.nn.PrototypicalClassifier(features[:WAYS], episode.support_labels)
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(features[WAYS:]), episode.query_labels).backward()
        optimizer.step()
    return backbone


def main() -> None:
    args = options(__doc__, episodes=200)
    torch.manual_seed(args.seed)
    tasks = make_tasks(args.data / "omniglot.tar.xz", args.episodes, args.seed)
    settings = Settings.episodic(meta_batch=1, seed=args.seed)
    pretrained = l2l.vision.models.CNN4(WAYS, channels=1).features
    pretrained.to(memory_format=torch.channels_last)
    first = progress(range(TUNING, TUNING + PRETRAINING), "Training ProtoNet")
    train_protonet(pretrained, (tasks.train[i] for i in first), 1e-3)

    runs = {}
    for name in ("protonet", "protonet, fine-tuned", "whitened", "hdfa", "hdfa, fine-tuned"):
        start, backbone = time.perf_counter(), copy.deepcopy(pretrained)
        method, _, tuned = name.partition(", ")
        if method == "hdfa":
            learner = FewShotLearner(backbone, settings)
            learner.fit(tasks.train, tasks.val, backbone_lr=TUNING_RATE if tuned else 0.0)
            evaluation = learner.evaluate(tasks.test)
        else:
            if tuned:
                train_protonet(backbone, (tasks.train[i] for i in range(TUNING)), TUNING_RATE)
            evaluation = run_baseline(method, tasks, backbone=backbone)
        runs[name] = evaluation, time.perf_counter() - start
    results = [Result(n, t, scores_of(e, runs["protonet"][0])) for n, (e, t) in runs.items()]
    summary = (
        f"Every row starts from one CNN4, trained as a ProtoNet for {PRETRAINING} episodes at 28 "
        f"px without rotations, which is far short of published schedules. The fine-tuned rows "
        f"get the same {TUNING} further episodes. {args.episodes} shared episodes of the "
        "evaluation alphabets. Δ is the paired difference to `protonet`. Seconds leave out the "
        "shared training."
    )
    write_page(
        "omniglot", "Omniglot from pixels", summary, [section(f"{WAYS}-way, 1-shot", results)]
    )


if __name__ == "__main__":
    main()
