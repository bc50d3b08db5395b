"""Node classification by a hyperbolic graph convolutional network, augmented or not."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.metrics import f1_score
from torch import Tensor, nn

from benchmarks.elsewhere.graph_data import Graph
from hdfa_plugins._support.modules import evaluating, seeded
from hdfa_plugins.classifier.hdfa import HDFA
from hdfa_plugins.classifier.loss import HDFALoss
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.geometry import expmap0, logmap0, mobius_add

DIM = 16
_CHECK_EVERY = 5


@dataclass(frozen=True)
class Training:
    """With a `strength`, the head is `HDFALoss`; without one, it is HGCN's linear layer."""

    strength: float | None = None
    scale: float = 10.0  # of HDFALoss
    dropout: float = 0.5
    weight_decay: float = 1e-3
    lr: float = 0.02
    epochs: int = 100


class Trained(NamedTuple):
    """At the epoch of highest validation F1."""

    features: Tensor  # (N, DIM)
    predictions: Tensor  # (N,)


class _SparseProduct(torch.autograd.Function):
    """A fixed sparse matrix times a tensor, by SciPy, which need not sort to transpose."""

    @staticmethod
    def forward(ctx: Any, matrix: csr_array, x: Tensor) -> Tensor:
        ctx.matrix = matrix
        return torch.from_numpy(matrix @ x.detach().numpy())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, torch.from_numpy(ctx.matrix.T @ gradients[0].numpy())


def _product(matrix: Tensor | csr_array, x: Tensor) -> Tensor:
    return matrix @ x if isinstance(matrix, Tensor) else _SparseProduct.apply(matrix, x)


class Convolution(nn.Module):
    """Möbius linear map and bias, then the neighbours' mean in the origin's tangent space.

    This is HGCN's layer (Chami et al. 2019) without attention, at c = −1. It takes and gives
    tangent vectors, on which the Möbius matrix product is the ordinary one.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_features, out_features)))
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x: Tensor | csr_array, neighbours: csr_array) -> Tensor:
        moved = mobius_add(expmap0(_product(x, self.weight)), expmap0(self.bias))
        return _product(neighbours, logmap0(moved))


class Encoder(nn.Module):
    """Two convolutions over one graph. Calling it gives every node's feature, (N, DIM)."""

    def __init__(self, graph: Graph, dropout: float) -> None:
        super().__init__()
        self.inputs = csr_array(nn.functional.normalize(graph.features, dim=-1).numpy())
        self.neighbours = neighbour_mean(graph.edges, len(graph.features))
        self.first, self.second = Convolution(graph.features.shape[1], DIM), Convolution(DIM, DIM)
        self.dropout = nn.Dropout(dropout)

    def forward(self) -> Tensor:
        x = self.inputs.copy()
        x.data = self.dropout(torch.from_numpy(x.data)).numpy()
        hidden = self.first(x, self.neighbours).relu()
        return self.second(self.dropout(hidden), self.neighbours)


def neighbour_mean(edges: Tensor, nodes: int) -> csr_array:
    """The (N, N) matrix that averages each node with its neighbours."""
    pairs = torch.cat([edges, edges.flip(0), torch.arange(nodes).expand(2, -1)], 1).numpy()
    linked = csr_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (nodes, nodes))
    return csr_array(linked / linked.sum(1)[:, None], dtype=np.float32)


def f1(graph: Graph, predictions: Tensor, nodes: Tensor) -> float:
    """In percent: of class 1 where there are two, and else micro-averaged, which is accuracy."""
    average = "binary" if graph.labels.max() == 1 else "micro"
    truth, answers = graph.labels[nodes].numpy(), predictions[nodes].numpy()
    return 100 * float(f1_score(truth, answers, average=average))


def train(graph: Graph, training: Training, seed: int) -> Trained:
    """Train encoder and head together. The test nodes' labels are never read."""
    classes, labels = int(graph.labels[graph.train].max()) + 1, graph.labels[graph.train]
    with seeded(seed):
        encoder = Encoder(graph, training.dropout)
        head: nn.Module = nn.Linear(DIM, classes)
        if training.strength is not None:
            head = HDFALoss(DIM, classes, strength=training.strength, scale=training.scale)
        network = nn.ModuleList([encoder, head])
        optimizer = torch.optim.Adam(
            network.parameters(), training.lr, weight_decay=training.weight_decay
        )
        checks = []
        for epoch in range(1, training.epochs + 1):
            optimizer.zero_grad()
            x = encoder()[graph.train]
            augmented = isinstance(head, HDFALoss)
            loss = head(x, labels) if augmented else nn.functional.cross_entropy(head(x), labels)
            loss.backward()
            optimizer.step()
            if epoch % _CHECK_EVERY == 0 or epoch == training.epochs:
                with evaluating(network):
                    x = encoder()
                    checks.append(Trained(x, getattr(head, "classifier", head)(x).argmax(-1)))
    return max(checks, key=lambda check: f1(graph, check.predictions, graph.val))


def refit(graph: Graph, features: Tensor, seed: int) -> Tensor:
    """The predictions of HFA, fitted to a frozen encoder's training nodes."""
    labels = graph.labels[graph.train]
    settings = Settings(seed=seed)
    return torch.from_numpy(HDFA(settings).fit(features[graph.train], labels).predict(features))
