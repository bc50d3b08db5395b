"""The wrappers on pixels: Omniglot through learn2learn's CNN4, beside ProtoNet."""

import copy
import io
import tarfile
import time
from collections.abc import Iterable
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import learn2learn as l2l
import numpy as np
import torch
from learn2learn.data.transforms import FusedNWaysKShots, LoadData
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.finished import once
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, spread, write_section
from hdfa_plugins._support.messages import progress
from hdfa_plugins.core.settings import FINE_TUNING_STEPS, Settings
from hdfa_plugins.data import ClassSplit
from hdfa_plugins.experiments.episodic.baselines import BASELINES
from hdfa_plugins.experiments.episodic.comparison import SplitTasks, run_baseline
from hdfa_plugins.experiments.fingerprints import file_digest
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.learn2learn import Episode, FewShotLearner, FewShotTasks
from hdfa_plugins.learn2learn._encoder import Encoder

WAYS, QUERIES, PRETRAINING, TUNING = 20, 3, 400, FINE_TUNING_STEPS
RATE, TUNING_RATE = 1e-3, 3e-4
RIVAL, VALIDATING = "protonet, fine-tuned", 100  # characters
ROWS = (
    *("protonet", RIVAL, "whitened", "hdfa", "hdfa, after ProtoNet's fine-tuning"),
    *("hdfa, fine-tuned", "hdfa, from scratch"),
)


@cache
def characters(archive: Path) -> tuple[Tensor, tuple[str, ...], Tensor, ClassSplit]:
    """Images (N, 1, 28, 28) of white strokes, the class names, the labels and the classes' split.

    The background alphabets train, but for their last 100 characters. The others test.
    """
    images = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.name.endswith(".png") and (file := tar.extractfile(member)):
                image = Image.open(io.BytesIO(file.read())).convert("L")
                images[member.name] = np.asarray(image.resize((28, 28), Image.Resampling.LANCZOS))
    paths = sorted(images)
    pixels = torch.from_numpy(np.stack([images[path] for path in paths]))
    names, labels = np.unique([path.rpartition("/")[0] for path in paths], return_inverse=True)
    background = sum("images_background" in name for name in names)
    edges = [0, background - VALIDATING, background, len(names)]
    split = ClassSplit(*(list(range(*ends)) for ends in pairwise(edges)))
    return 1 - pixels[:, None] / 255, tuple(names.tolist()), torch.from_numpy(labels), split


def new_network() -> nn.Module:
    return l2l.vision.models.CNN4(WAYS, channels=1).features.to(memory_format=torch.channels_last)


def make_tasks(archive: Path, episodes: int, seed: int) -> SplitTasks:
    images, _, labels, split = characters(archive)
    dataset, tasks = l2l.data.MetaDataset(TensorDataset(images, labels)), []
    for classes, length in zip(split, (None, 40, episodes), strict=True):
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


def compare(archive: Path, episodes: int, seed: int) -> Result:
    """Each row's accuracy, from one pretrained network and on the same episodes."""
    start = time.perf_counter()
    torch.manual_seed(seed)
    tasks = make_tasks(archive, episodes, seed)
    new = new_network()
    first = progress(range(TUNING, TUNING + PRETRAINING), "Training ProtoNet")
    trained = train_protonet(copy.deepcopy(new), (tasks.train[i] for i in first), RATE)
    last = (tasks.train[i] for i in range(TUNING))
    tuned = train_protonet(copy.deepcopy(trained), last, TUNING_RATE)

    def baseline(name: str, backbone: nn.Module) -> float:
        return run_baseline(BASELINES[name], tasks, Encoder(backbone)).accuracy

    def hdfa(backbone: nn.Module, **training: Any) -> float:
        changes = {"meta_batch": 1} if training else {}
        learner = FewShotLearner(copy.deepcopy(backbone), Settings.episodic(seed=seed, **changes))
        return learner.fit(tasks.train, tasks.val, **training).evaluate(tasks.test).accuracy

    found = (
        *(
            baseline("protonet", trained),
            baseline("protonet", tuned),
            baseline("whitened", trained),
        ),
        *(hdfa(trained), hdfa(tuned), hdfa(trained, backbone_lr=TUNING_RATE)),
        hdfa(new, backbone_lr=RATE, steps=PRETRAINING + TUNING, train_mode=True),
    )
    scores = dict(zip(ROWS, found, strict=True))
    print(seed, scores, flush=True)
    return Result("omniglot", time.perf_counter() - start, scores)


def main() -> None:
    args = arguments(__doc__, episodes=200, seeds=3)
    archive = args.data / "omniglot.tar.xz"
    jobs = [(args.episodes, seed) for seed in range(args.seeds)]
    runs = [once(job, partial(compare, archive, *job), file_digest(archive)) for job in jobs]
    rows = [
        [name, spread((r[name] for r in runs), 2), spread((r[name] - r[RIVAL] for r in runs), 2)]
        for name in ROWS
    ]
    write_section(
        "episodes",
        "Omniglot from pixels",
        f"One CNN4 is trained as a ProtoNet for {PRETRAINING} episodes at 28 px without rotations, "
        "which is far short of published schedules. The fine-tuned rows get the same "
        f"{TUNING} further episodes. The last row starts from the same untrained network, and "
        f"trains through HDFA on all of those episodes. All rows are scored on the same "
        f"{args.episodes} {WAYS}-way, 1-shot episodes of the evaluation alphabets. Cells are the "
        f"mean and standard deviation of {args.seeds} seeds. Each has its own network.",
        markdown(["Method", "Accuracy", "Over the fine-tuned ProtoNet"], rows),
    )


if __name__ == "__main__":
    main()
