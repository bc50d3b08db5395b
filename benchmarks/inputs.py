"""The scripts' options, and the folder of data that docs/benchmarks.md describes."""

import argparse
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from hdfa_plugins._support.atomic import atomic_path

UNPACKED = Path(".cache/data")
CIFAR_FEATURES = "cifar100-resnet18.npz"
SPLITS = {"CIFAR-FS": "cifar-fs.json", "FC100": "fc100.json"}
_HELP = {
    "jobs": "runs at a time",
    "validate": "score held-out training data, to choose settings",
    "only": "words that a run's name must have",
    "again": "also measure the runs that are on record",
}


def arguments(description: str | None, data: bool = True, **defaults: Any) -> argparse.Namespace:
    """Each of the `defaults` becomes an option of its type."""
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    for name, value in defaults.items():
        kind: Any = {"action": "store_true"} if value is False else {"type": type(value)}
        parser.add_argument(f"--{name}", default=value, help=_HELP.get(name), **kind)
    found = parser.parse_args()
    if data and not found.data.is_dir():
        parser.error(f"{found.data} is not a folder. docs/benchmarks.md says what it must hold.")
    return found


def cifar_images(data: Path) -> Path:
    """CIFAR-100 as {train,test}/CLASS/, unpacked when first needed."""
    if not (folder := UNPACKED / "cifar100").exists():
        UNPACKED.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=UNPACKED) as scratch:
            for part in ("train-1", "train-2", "test"):
                with tarfile.open(data / "cifar100-images" / f"{part}.tar.gz") as archive:
                    archive.extractall(scratch, filter="data")
            (Path(scratch) / folder.name).rename(folder)
    return folder


def network_weights(data: Path, name: str) -> Path:
    """The network `networks/NAME.npz` as a file for `--weights`.

    An array KEY that is stored in 8 bits has its scales under KEY.scale.
    """
    with np.load(data / "networks" / f"{name}.npz") as stored:
        arrays = dict(stored)
    for key in [key for key in arrays if key.endswith(".scale")]:
        quantised = key.removesuffix(".scale")
        arrays[quantised] = np.ascontiguousarray(arrays[quantised] * arrays.pop(key))
    with atomic_path(path := UNPACKED / "networks" / f"{name}.safetensors") as scratch:
        save_file(arrays, scratch)
    return path
