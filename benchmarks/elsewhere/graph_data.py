"""Graphs for node classification: Planetoid's Cora and PubMed, and HGCN's Disease.

`cora` and `pubmed` are Planetoid's `ind.NAME.*`, which are pickles and need the `graph` extra.
`disease` is HGCN's `disease_nc.*`. Only Cora has been run on the real data.
"""

import warnings
import zipfile
from pathlib import Path
from pickle import UnpicklingError
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from hdfa_plugins.data.checks import StrPath, reading
from hdfa_plugins.data.tables import read_table, rows_of

# The file by which each graph's folder is recognised.
GRAPHS = {
    "cora": "ind.cora.graph",
    "pubmed": "ind.pubmed.graph",
    "disease": "disease_nc.edges.csv",
}


class Graph(NamedTuple):
    features: Tensor  # (N, d)
    edges: Tensor  # (2, E), read as undirected
    labels: Tensor  # (N,), from 0
    train: Tensor  # the nodes of each part
    val: Tensor
    test: Tensor


def read_graph(folder: StrPath, name: str) -> Graph:
    """Read the graph's files from anywhere under `folder`. Nothing is downloaded or written.

    Planetoid's files are pickles, which can run code: read only those that you trust.
    """
    if name.lower() not in GRAPHS:
        raise ValueError(f"Unknown graph {name!r}. Choose from {', '.join(GRAPHS)}.")
    name = name.lower()
    with reading(folder) as root:
        found = sorted(root.rglob(GRAPHS[name]))
        if len(found) != 1:
            raise ValueError(
                f"there are {len(found)} files named {GRAPHS[name]} in this folder and below it. "
                f"Name a folder that holds one copy of the {name} files."
            )
        try:
            return _disease(found[0].parent) if name == "disease" else _planetoid(found[0], name)
        except (UnpicklingError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"a {name} file is truncated or damaged. Copy it again.") from error


def _planetoid(file: Path, name: str) -> Graph:
    with warnings.catch_warnings():  # PyTorch Geometric adds filters of its own.
        try:
            from torch_geometric.io import read_planetoid_data
        except ImportError as error:
            raise ModuleNotFoundError(
                f"Reading {name} needs PyTorch Geometric. Run: pip install torch-geometric"
            ) from error
        data = read_planetoid_data(str(file.parent), name)
    parts = (mask.nonzero()[:, 0] for mask in (data.train_mask, data.val_mask, data.test_mask))
    return Graph(data.x, data.edge_index, data.y, *parts)


def _disease(folder: Path) -> Graph:
    features = torch.tensor(scipy.sparse.load_npz(folder / "disease_nc.feats.npz").toarray())
    labels = torch.tensor(np.load(folder / "disease_nc.labels.npy").ravel()).long()
    if len(labels) != len(features) or labels.unique().tolist() != [0, 1]:
        raise ValueError(
            f"there are {len(features)} rows of features and {len(labels)} labels. Give each node "
            "one label, 0 or 1, and use both."
        )
    edges = []
    for line, cells in rows_of(read_table(folder / GRAPHS["disease"])).items():
        ends = [int(cell) for cell in cells if cell.isdecimal() and int(cell) < len(labels)]
        if len(ends) != 2 or any(cells[2:]):
            raise ValueError(
                f"line {line} of {GRAPHS['disease']} is not an edge. Give two node numbers a "
                f"line, from 0 to {len(labels) - 1}, and no heading."
            )
        edges.append(ends)
    return Graph(features.float(), torch.tensor(edges).mT, labels, *_balanced_split(labels))


def _balanced_split(labels: Tensor) -> list[Tensor]:
    """As HGCN's code does: each class gives 10% and 60% of the rarer one's size to val and test."""
    generator, sizes = torch.Generator().manual_seed(0), labels.bincount().tolist()
    val, test = round(0.1 * min(sizes)), round(0.6 * min(sizes))
    if not val:
        raise ValueError(f"one class has only {min(sizes)} nodes. A split needs at least 6.")
    order = torch.randperm(len(labels), generator=generator)
    parts = [
        order[labels[order] == label].split([size - val - test, val, test])
        for label, size in enumerate(sizes)
    ]
    return [torch.cat(part) for part in zip(*parts, strict=True)]
