"""A generated folder of data, in the layout that benchmarks/inputs.py describes."""

import io
import json
import tarfile

import numpy as np
import scipy.sparse
from PIL import Image
from scipy.io import savemat
from torch import nn

from hdfa_plugins.experiments.backbones import Backbone

CLASSES, DIM = 40, 8
NAMES = [f"class{k:02}" for k in range(CLASSES)]


def write(folder):
    random = np.random.default_rng(0)
    for name in ("suite", "splits", "cifar100-images", "cub100-resnet50", "networks"):
        (folder / name).mkdir()
    features(folder / "cifar100-resnet18.npz", random, CLASSES, 45)
    features(
        folder / "clinc150-minilm.npz", random, CLASSES, 16, out_of_scope=random.random((9, DIM))
    )
    for name in ("letter", "atis-minilm"):
        features(folder / "suite" / f"{name}.npz", random, 10, 16)
    for name in ("cifar-fs", "fc100"):
        split = {"train": NAMES[:20], "val": NAMES[20:30], "test": NAMES[30:]}
        (folder / "splits" / f"{name}.json").write_text(json.dumps(split))
    for part in ("train-1", "train-2", "test"):
        places = [f"cifar100/{part[:5]}/{name}/{part}" for name in NAMES]
        images(folder / "cifar100-images" / f"{part}.tar.gz", places, random)
    parts = {"background": 12, "evaluation": 5}
    places = [f"omniglot/images_{p}/a/{k:02}/" for p, count in parts.items() for k in range(count)]
    images(folder / "omniglot.tar.xz", places, random)
    birds(folder / "cub100-resnet50", random)
    graph(folder, random)
    for name in ("cifar100-b50-adam", "cifar-fs-strong"):
        weights = random.integers(-127, 128, (DIM, 3, 4, 4), dtype=np.int8)
        scales = np.full((DIM, 1, 1, 1), 0.002, np.float32)
        stored = {"layers.0.weight": weights, "layers.0.weight.scale": scales}
        np.savez(folder / "networks" / f"{name}.npz", **stored)


def backbone():
    """The one that the generated networks fit."""
    return Backbone(nn.Sequential(nn.Conv2d(3, DIM, 4, 4, bias=False)), DIM)


def features(path, random, classes, each, **more):
    labels = np.arange(classes).repeat(each)
    x = random.normal(size=(classes, DIM))[labels] + 0.6 * random.normal(size=(len(labels), DIM))
    train = np.arange(len(x)) % each < 0.75 * each
    np.savez(path, features=x, labels=labels, is_train=train, class_names=NAMES[:classes], **more)


def images(path, places, random):
    with tarfile.open(path, f"w:{path.suffix[1:]}") as archive:
        for name in (f"{place}{k}.png" for place in places for k in range(6)):
            Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
                file := io.BytesIO(), "png"
            )
            (member := tarfile.TarInfo(name)).size = file.tell()
            archive.addfile(member, io.BytesIO(file.getvalue()))


def birds(folder, random):
    rows, labels = np.arange(1, 73).reshape(12, 6), np.arange(1, 13).repeat(6)
    savemat(folder / "res101.mat", {"features": random.random((DIM, 72)), "labels": labels})
    parts = {"trainval": rows[:9, :4], "train": rows[:6, :4], "val": rows[6:9, :4]}
    parts |= {"test_seen": rows[:9, 4:], "test_unseen": rows[9:]}
    places = {f"{name}_loc": part.reshape(-1, 1) for name, part in parts.items()}
    savemat(folder / "att_splits.mat", places | {"att": random.random((4, 12))})


def graph(folder, random):
    nodes = scipy.sparse.csr_matrix(random.random((40, 4)))
    scipy.sparse.save_npz(folder / "disease_nc.feats.npz", nodes)
    np.save(folder / "disease_nc.labels.npy", np.arange(40.0) % 2)
    (folder / "disease_nc.edges.csv").write_text("".join(f"{k},{k + 2}\n" for k in range(38)))
