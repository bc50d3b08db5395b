"""The scripts' options, and their folder of data, which holds these files:

- `cifar100-images/{train-1,train-2,test}.tar.gz`: CIFAR-100, as `cifar100/{train,test}/CLASS/`.
- `cifar100-resnet18.npz`: a feature file of those, through `timm/resnet18.a1_in1k` at 160 px.
- `intents/{banking77,clinc150}.csv`: texts, with the columns `text`, `label` and `split`.
- `{banking77,clinc150}-minilm.npz`: those through `all-MiniLM-L6-v2`, mean-pooled and of unit norm.
  CLINC150's also has the array `out_of_scope`.
- `omniglot.tar.xz`: `omniglot/images_{background,evaluation}/ALPHABET/CHARACTER/`.
- `cub100-resnet50/`: 100 CUB species through `timm/resnet50.a1_in1k`, as an xlsa17 folder.
- `suite/*.npz`: feature files with a test split. `letter`, `satellite`, `vowel` and `dna` are from
  R's mlbench, and `segment`, `yeast` and `page-blocks` from KEEL and the UCI repository.
  `atis-minilm` (Hemphill et al., 1990), `trec-minilm` (Li and Roth, 2002) and
  `stackoverflow-minilm` (Xu et al., 2015) are texts. `fashion-pixels` and `fashion-resnet18` are
  Fashion-MNIST's test images (Xiao et al., 2017).
- `networks/cifar100-{b50-adam,b50-strong,b10-strong}.npz` and `networks/cifar-fs-strong.npz`: state
  dicts of three ResNet18s and a ResNet12, trained on the base classes.
- `cora/`: Cora in the Planetoid layout.
- `splits/{cifar-fs,fc100,mini-imagenet}.json`: split files.

Tiny-ImageNet, mini-ImageNet and CIFAR-10 are read from `.cache/data`, or downloaded there.
"""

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
        parser.add_argument(
            "data", type=Path, help="the folder that benchmarks/inputs.py describes"
        )
    for name, value in defaults.items():
        kind: Any = {"action": "store_true"} if value is False else {"type": type(value)}
        parser.add_argument(f"--{name}", default=value, help=_HELP.get(name), **kind)
    found = parser.parse_args()
    if data and not found.data.is_dir():
        parser.error(f"{found.data} is not a folder. benchmarks/inputs.py says what it must hold.")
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
