"""Does training the network pay? Fifty CIFAR-100 classes at 16 px, in five experiences."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.pages import RESULTS, markdown, spread, write_page
from benchmarks.published.finished import DIGEST
from hdfa_plugins.data import read_images
from hdfa_plugins.method.statistics.moments import by_label

RELEASE, CACHE, SIZE, IMAGES = "aecee81", Path(".cache/moving"), 16, 300
# A name, its method, its exemplars, and which of that run's scores it shows.
ROWS = (
    ("Replay, 1,000 exemplars in all", "replay", 20, "final"),
    ("The network frozen after the first experience", "hdfa", 0, "frozen"),
    (f"The plugin of {RELEASE}, 20 exemplars", "released", 20, "final"),
    (f"The plugin of {RELEASE}, no exemplars", "released", 0, "final"),
    ("**The plugin, 20 exemplars**", "hdfa", 20, "final"),
    ("**The plugin, no exemplars**", "hdfa", 0, "final"),
    ("Its last network alone, with statistics taken afresh from all data", "hdfa", 0, "afresh"),
    ("All classes trained together", "joint", 20, "final"),
)
SETUPS = {"plain": "Five convolutions, even classes", "residual": "Residual network, odd classes"}
SEEDS = 3

Job = tuple[str, str, int, int]  # the set-up, the method, the exemplars and the seed


def prepare(folder: Path) -> None:
    """Write the images of both set-ups, and those on which the first one's settings are chosen."""
    if (CACHE / "residual.safetensors").exists():
        return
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


def record(job: Job) -> Path:
    return CACHE / ("-".join(map(str, (*job, DIGEST))) + ".json")


def measure(job: Job, device: str) -> None:
    """Run it in a process of its own, with the released package if it is that row's."""
    kind, method, exemplars, seed = job
    given = {"kind": kind, "method": method, "seed": seed, "changes": {"exemplars": exemplars}}
    given |= {"data": f"{CACHE / kind}.safetensors", "device": device}
    source = CACHE / RELEASE if method == "released" else Path()
    paths = os.pathsep.join([str(source.absolute()), os.environ.get("PYTHONPATH", "")])
    script = Path(__file__).with_name("moving_run.py")
    command = [sys.executable, "-P", str(script), json.dumps(given)]
    output = subprocess.check_output(
        command, env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    )
    record(job).write_bytes(output.splitlines()[-1])
    print(job, record(job).read_text(), flush=True)


def scores(kind: str, method: str, exemplars: int, key: str, seeds: int) -> np.ndarray:
    """Of the seeds that have been run, in this command or an earlier one."""
    paths = (record((kind, method, exemplars, seed)) for seed in range(seeds))
    return np.array([json.loads(p.read_text())[key] if p.exists() else np.nan for p in paths])


def cell(values: np.ndarray) -> str:
    done = values[np.isfinite(values)]
    return f"{spread(done)} ({len(done)})" if len(done) else "not run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    methods = list(dict.fromkeys(method for _, method, _, _ in ROWS))
    parser.add_argument("data", type=Path, help="CIFAR-100's folder that holds train/ and test/")
    parser.add_argument("--setups", nargs="*", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--methods", nargs="*", choices=methods, default=methods)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if not (CACHE / RELEASE).exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "hdfa_plugins"])
        (CACHE / RELEASE).mkdir(parents=True)
        subprocess.run(["tar", "x", "-C", CACHE / RELEASE], input=archive, check=True)
    prepare(args.data)
    runs = product(range(args.seeds), args.setups, ROWS)
    jobs = dict.fromkeys((k, m, n, seed) for seed, k, (_, m, n, _) in runs if m in args.methods)
    with ThreadPoolExecutor(args.jobs) as pool:
        list(
            pool.map(
                partial(measure, device=args.device), [j for j in jobs if not record(j).exists()]
            )
        )

    found = np.array(
        [[scores(kind, *row[1:], max(SEEDS, args.seeds)) for kind in SETUPS] for row in ROWS]
    )
    rows = [[name, *map(cell, own)] for (name, *_), own in zip(ROWS, found, strict=True)]
    gains = [
        [name, *map(cell, found[ours] - found[ours - 2])]
        for name, ours in (("20 exemplars", 4), ("No exemplars", 5))
    ]
    write_page(
        RESULTS / "moving_network.md",
        "A network that keeps training",
        f"Fifty CIFAR-100 classes arrive ten at a time, with {IMAGES} images each at {SIZE} px. "
        "Cells are the final test accuracy, with the number of seeds in brackets. Each seed has "
        "its own class order. With 5,000 test images, one run's 95% interval is about ± 1.3. The "
        "plugin's constants were chosen on held-out training images of the first set-up. The "
        "second played no part in that.",
        markdown(["", *SETUPS.values()], rows),
        markdown([f"Gain over {RELEASE}", *SETUPS.values()], [*gains, ["Target", "4", "2"]]),
    )


if __name__ == "__main__":
    main()
