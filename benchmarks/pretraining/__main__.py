"""Train the ODEs that come with the package, and replace its weights with them.

The sources' features and the tasks are kept in the cache, so a killed run does not repeat those.

It needs 6 GB under `.cache`, and downloads the networks that SOURCES.md names. Another CPU rounds
differently, and so gives other weights of the same quality.
"""

from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save, save_file

from benchmarks.finished import CODE
from benchmarks.inputs import arguments
from benchmarks.parallel import in_parallel
from benchmarks.pretraining.networks import Labelled
from benchmarks.pretraining.sources import FEATURES, SOURCES
from benchmarks.pretraining.tasks import Tasks
from benchmarks.pretraining.training import train
from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.core.estimators.pretrained import WEIGHTS
from hdfa_plugins.experiments.fingerprints import PACKAGE, code_digest, file_digest, fingerprint

CACHE = Path(".cache/pretraining")
SHARD = 50  # tasks in a file


@cache
def _features_folder(data: Path) -> Path:
    """Named by the data, and by the code that reads it and that trains the small networks."""
    here = (Path(__file__).with_stem(name) for name in ("sources", "networks"))
    shared = (
        PACKAGE / "experiments" / f"{name}.py" for name in ("backbones", "pixels", "training")
    )
    inputs = sorted([*data.glob("*-minilm.npz"), *data.glob("intents/*"), *data.glob("omniglot*")])
    return CACHE / fingerprint(code_digest(*here, *shared), file_digest(*inputs))


def features(name: str, data: Path) -> Labelled:
    if not (path := _features_folder(data) / f"{name}.safetensors").exists():
        with torch.no_grad(), atomic_path(path) as scratch:
            x, labels = FEATURES[name](data)
            save_file({"features": x.half().contiguous(), "labels": labels.contiguous()}, scratch)
    stored = load_file(path)
    return stored["features"].float(), stored["labels"]


def make_features(names: list[str], data: Path) -> None:
    for name in names:
        features(name, data)


def make_tasks(start: int, data: Path) -> None:
    if not (path := _shard_path(start, data)).exists():
        with atomic_path(path) as scratch:
            torch.save([_tasks(data)[index] for index in range(start, start + SHARD)], scratch)


def make_weights(count: int, steps: int, data: Path, path: Path) -> None:
    shards = (_shard_path(start, data) for start in range(0, count, SHARD))
    tasks = [task for shard in shards for task in torch.load(shard, weights_only=False, mmap=True)]
    weights = save(train(tasks, steps, seed=0).state_dict())
    with atomic_path(path) as scratch:
        scratch.write_bytes(weights)


def _shard_path(start: int, data: Path) -> Path:
    """Tasks are made by the project's code, so they do not outlast a change to it."""
    return _features_folder(data) / CODE / f"tasks-{start}.pt"


@cache
def _tasks(data: Path) -> Tasks:
    return Tasks({source: features(source.features, data) for source in SOURCES})


def main() -> None:
    args = arguments(__doc__, tasks=3000, steps=20_000, jobs=2)
    names = [(list(FEATURES)[start :: args.jobs], args.data) for start in range(args.jobs)]
    in_parallel(make_features, names, args.jobs)
    shards = [(start, args.data) for start in range(0, args.tasks, SHARD)]
    in_parallel(make_tasks, shards, args.jobs)
    torch.set_num_threads(1)  # The tasks are too small to share, and the result then repeats.
    make_weights(args.tasks, args.steps, args.data, Path(str(WEIGHTS)))


if __name__ == "__main__":
    main()
