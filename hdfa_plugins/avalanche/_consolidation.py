"""After training on some data: follow the drift, gather statistics, pick exemplars, refit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import check_finite, evaluating
from hdfa_plugins.avalanche._memory import OwnExemplars
from hdfa_plugins.avalanche._samples import (
    batches,
    collate,
    labels_of,
    spread_over,
    without_augmentation,
)
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.statistics import by_label
from hdfa_plugins.tasks.incremental.herding import herd
from hdfa_plugins.tasks.incremental.learning import absorb, follow
from hdfa_plugins.tasks.incremental.predictor import features_of

_SAMPLE = 2048  # Enough to place the centre, or to fit the drift.
_BLOCK = 2048  # The most features of one class that are held at a time.
_DRIFT_PER_CLASS = 50


@dataclass(frozen=True)
class Reader:
    """Runs a network over a data set in eval mode."""

    network: nn.Module
    heads: tuple[str, ...]
    device: torch.device
    batch_size: int
    workers: int

    def stream(self, dataset: Any, indices: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        for x, y, *_ in batches(dataset, indices, self.batch_size, self.workers):
            yield self.features(x), y.to(self.device)

    def features(self, x: Tensor) -> Tensor:
        with evaluating(self.network):
            features = features_of(self.network, self.heads, x.to(self.device))
        check_features(features)
        return features

    def read(self, dataset: Any, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        features, labels = zip(*self.stream(dataset, indices), strict=True)
        return torch.cat(features), torch.cat(labels)


def check_features(features: Tensor) -> None:
    if features.ndim != 2:
        raise ValueError(
            f"The head's input has shape {tuple(features.shape)}, not (samples, dimensions). "
            "Flatten or pool before the head, or name another layer with head=."
        )
    check_finite(
        features,
        "The features that enter the head",
        "Check the inputs, or lower the learning rate.",
    )


def settle(model: Model, reader: Reader, dataset: Any) -> None:
    """Fix the embedding, from features as evaluation will see them."""
    if not model.classifier.settled:
        features, _ = reader.read(dataset, spread_over(len(dataset), _SAMPLE))
        model.settle(torch.cat(distributed.gather(features.cpu())))


def follow_drift(
    model: Model,
    readers: tuple[Reader, Reader],
    exemplars: Any,
    dataset: Any,
) -> None:
    """Compare the previous and the present network on the exemplars and some of the new data."""
    limit = max(_SAMPLE, _DRIFT_PER_CLASS * len(model.statistics))
    sources = [
        (exemplars, spread_over(len(exemplars), limit)),
        (dataset, spread_over(len(dataset), _SAMPLE)),
    ]
    rows = [
        (*(reader.features(x) for reader in readers), y.to(readers[0].device))
        for source, indices in sources
        if indices
        for x, y, *_ in batches(source, indices, readers[0].batch_size, readers[0].workers)
    ]
    before, after, labels = (torch.cat(column) for column in zip(*rows, strict=True))
    follow(model, before, after, labels)


def gather(
    model: Model,
    reader: Reader,
    dataset: Any,
    own: OwnExemplars | None,
    meta: bool,
) -> None:
    """One pass over the data, class by class, into the statistics and the plugin's exemplars."""
    labels = labels_of(dataset)
    ids, groups = labels.unique(), by_label(labels)
    split = _ranks_hold_the_same(dataset, labels)
    if split:
        groups = dict(list(groups.items())[distributed.rank() :: distributed.world_size()])
    blocks = [(label, rows) for label, group in groups.items() for rows in group.split(_BLOCK)]
    stream = reader.stream(dataset, [row for _, rows in blocks for row in rows.tolist()])
    chosen: dict[int, Sequence[int]] = {}

    def embedded_blocks() -> Iterator[tuple[int, Tensor]]:
        waiting: list[Tensor] = []
        for label, rows in blocks:
            while sum(map(len, waiting)) < len(rows):
                waiting.append(model.embed(next(stream)[0]))
            x = torch.cat(waiting)
            x, waiting = x[: len(rows)], [x[len(rows) :]]
            if own is not None and label not in chosen:
                chosen[label] = rows[herd(x, own.room_for(label))].tolist()
            yield label, x

    absorb(model, ids, embedded_blocks(), meta)
    if own is not None:
        parts = distributed.gather(chosen) if split else [chosen]
        own.keep(dataset, dict(sorted(item for part in parts for item in part.items())))


def _ranks_hold_the_same(dataset: Any, labels: Tensor) -> bool:
    """Avalanche gives every rank the whole data set, but a user may have shared it out."""
    if distributed.world_size() == 1:
        return False
    ends = collate(without_augmentation(dataset), [0, len(dataset) - 1])[0]
    first, *others = distributed.gather((labels, ends))
    return all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
