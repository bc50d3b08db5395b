"""Does training the network pay? Fifty CIFAR-100 classes at 16 px, in five experiences."""

from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.finished import once
from benchmarks.incremental import moving_run
from benchmarks.inputs import arguments, cifar_images
from benchmarks.pages import markdown, spread, write_page
from benchmarks.parallel import in_parallel
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.data import read_images
from hdfa_plugins.experiments.fingerprints import file_digest
from hdfa_plugins.experiments.incremental.comparison import without_avalanche_warnings
from hdfa_plugins.experiments.results import Result

CACHE, SIZE, IMAGES = Path(".cache/moving"), 16, 300
# A name, its method, its exemplars, and which of that run's scores it shows.
ROWS = (
    ("Replay, 1,000 exemplars in all", "replay", 20, "final"),
    ("The network frozen after the first experience", "hdfa", 0, "frozen"),
    ("**The plugin, 20 exemplars**", "hdfa", 20, "final"),
    ("**The plugin, no exemplars**", "hdfa", 0, "final"),
    ("Its last network alone, with statistics taken afresh from all data", "hdfa", 0, "afresh"),
    ("All classes trained together", "joint", 20, "final"),
)
SETUPS = {"plain": "Five convolutions, even classes", "residual": "Residual network, odd classes"}


def prepare(folder: Path) -> None:
    """Write the images of both set-ups, and those on which the first one's settings are chosen."""
    CACHE.mkdir(parents=True, exist_ok=True)
    images = read_images(folder)
    assert images.is_train is not None
    for name, parity in (("plain", 0), ("validation", 0), ("residual", 1)):
        groups = [rows for label, rows in by_label(images.labels).items() if label % 2 == parity]
        train = [rows[images.is_train[rows]] for rows in groups]
        test = [rows[~images.is_train[rows]] for rows in groups]
        test = [rows[IMAGES : IMAGES + 100] for rows in train] if name == "validation" else test
        tensors: dict[str, torch.Tensor] = {}
        for part, rows in (
            ("", torch.cat([r[:IMAGES] for r in train])),
            ("test_", torch.cat(test)),
        ):
            tensors |= {f"{part}x": images.decode(SIZE, rows), f"{part}y": images.labels[rows] // 2}
        save_file(tensors, CACHE / f"{name}.safetensors")


def measure(kind: str, method: str, exemplars: int, seed: int, device: str) -> dict[str, float]:
    data, changes = f"{CACHE / kind}.safetensors", {"exemplars": exemplars}

    def run() -> Result:
        with without_avalanche_warnings():
            return Result(method, 0, moving_run.run(data, kind, method, seed, device, changes))

    scores = once(job := (kind, method, exemplars, seed, device), run, file_digest(Path(data)))
    print(job, scores, flush=True)
    return scores


def main() -> None:
    args = arguments(__doc__, seeds=3, jobs=2, device="cpu")
    prepare(cifar_images(args.data))
    seeds, runs = range(args.seeds), dict.fromkeys(row[1:3] for row in ROWS)
    jobs = [(kind, *run, seed, args.device) for seed, kind, run in product(seeds, SETUPS, runs)]
    found = dict(zip(jobs, in_parallel(measure, jobs, args.jobs), strict=True))
    rows = [
        [name, *(spread(found[k, *run, seed, args.device][key] for seed in seeds) for k in SETUPS)]
        for name, *run, key in ROWS
    ]
    write_page(
        "moving_network",
        "A network that keeps training",
        f"Fifty CIFAR-100 classes arrive ten at a time, with {IMAGES} images each at {SIZE} px. "
        "Cells are the final test accuracy, and ± is the standard deviation of "
        f"{args.seeds} seeds. Each seed has its own class order. With 5,000 test images, one run's "
        "95% interval is about ± 1.3. The plugin's constants were chosen on held-out training "
        "images of the first set-up. The second played no part in that.",
        markdown(["", *SETUPS.values()], rows),
    )


if __name__ == "__main__":
    main()
