"""How a model takes in new data: statistics, one round of meta-training, and drift."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.method.estimator import Estimator
from hdfa_plugins.method.meta_training import meta_train, outer_loss
from hdfa_plugins.method.model import Model
from hdfa_plugins.method.statistics import ClassStatistics, Moments

MIN_CLASSES = 6
_EVERY = 5  # One sample in five is a query in meta-training, and joins the statistics after it.
_MAX_QUERIES = 100  # a class
_MAX_META_CLASSES = 100
_WAYS = 20
_EPISODE_QUERIES = 30  # a class


def absorb(
    model: Model, ids: Tensor, blocks: Iterable[tuple[int, Tensor]], meta: bool = True
) -> None:
    """Take in (class id, embedded features) blocks of classes `ids`; meta-train if it is due.

    Nothing is kept until all have been read. Ranks pool the blocks that each was given.
    """
    meta = meta and not model.meta_trained and model.settings.meta_steps > 0
    fresh, queries = model.new_statistics(), dict[int, Tensor]()
    fresh.reserve(ids.to(fresh.classes))
    for label, x in blocks:
        if meta and label not in queries and len(x) >= _EVERY and len(queries) < _MAX_META_CLASSES:
            held = torch.zeros(len(x), dtype=torch.bool, device=x.device)
            held[_EVERY - 1 : _EVERY * _MAX_QUERIES : _EVERY] = True
            queries[label], x = x[held], x[~held]
        if model.settings.estimate_from:
            x = x[: model.settings.estimate_from]
        fresh.add(label, x)
    fresh, queries = _pool(model, fresh, queries)
    if meta:
        _meta_train(model, fresh, queries)
    if not model.settings.estimate_from:
        for label, x in queries.items():
            fresh.add(label, x)
    model.statistics.merge(fresh)


def follow(model: Model, before: Tensor, after: Tensor, labels: Tensor) -> None:
    """Follow a network that has changed, by its features of the same samples."""
    parts = zip(*distributed.gather((before.cpu(), after.cpu(), labels.cpu())), strict=True)
    before, after, labels = (torch.cat(part).to(after.device) for part in parts)
    before = model.embed(before)
    if model.settings.refit:
        # The centre and the scale follow too. Weights that are kept must keep their frame.
        model.settle(after)
    after = model.embed(after)
    known, limit = model.statistics.classes, model.settings.estimate_from
    if not limit or not torch.isin(known, labels).all():
        model.statistics.follow_drift(before, after, labels)
        return
    model.statistics = model.new_statistics()
    model.statistics.reserve(known)
    for label in known.tolist():
        model.statistics.add(label, after[labels == label][:limit])


def _pool(
    model: Model, fresh: ClassStatistics, queries: dict[int, Tensor]
) -> tuple[ClassStatistics, dict[int, Tensor]]:
    if distributed.world_size() == 1:
        return fresh, queries
    pooled, parts = model.new_statistics(), dict[int, list[Tensor]]()
    for statistics, held in distributed.gather(
        (fresh.cpu(), {k: x.cpu() for k, x in queries.items()})
    ):
        pooled.merge(statistics.to(pooled.mean))
        for label, x in held.items():
            parts.setdefault(label, []).append(x.to(pooled.mean))
    return pooled, {label: torch.cat(parts[label]) for label in sorted(parts)}


def _meta_train(model: Model, statistics: ClassStatistics, queries: dict[int, Tensor]) -> None:
    if len(queries) < MIN_CLASSES:
        if not len(model.statistics):
            warnings.warn(
                f"HDFA meta-trains on at least {MIN_CLASSES} classes of {_EVERY} samples or "
                f"more, and the first data has {len(queries)}. It goes on with the statistical "
                "estimates, and will meta-train when that many arrive together.",
                stacklevel=2,
            )
        return
    moments = statistics.moments()
    basis, ids = moments.basis, sorted(queries)
    assert basis is not None
    moments = moments.select(statistics.rows_of(statistics.classes.new_tensor(ids)))
    with seeded(model.settings.seed, moments.mean.device):
        episodes = _Episodes(model.estimator, moments, [queries[k] @ basis for k in ids])
        model.history = meta_train(
            model.estimator,
            episodes.loss,
            episodes.validate,
            model.settings,
            next_inputs=episodes.draw,
        )
    model.meta_trained.fill_(True)


class _Episodes:
    """Random sets of training classes; held-out classes meet all the others at once."""

    def __init__(self, estimator: Estimator, moments: Moments, queries: list[Tensor]) -> None:
        self.estimator, self.moments, device = estimator, moments, moments.mean.device
        self.counts = torch.tensor([len(x) for x in queries], device=device)
        self.queries = nn.utils.rnn.pad_sequence(queries, batch_first=True)
        order, held = torch.randperm(len(queries)).to(device), max(2, len(queries) // 5)
        self.training = order[held:]
        self.held_queries = torch.cat([queries[k] for k in order[:held]])
        self.held_labels = order[:held].repeat_interleave(self.counts[order[:held]])

    def draw(self) -> tuple[Tensor, Tensor]:
        """The episodes' classes (episodes, ways), and queries (episodes, ways, queries, d)."""
        settings, device = self.estimator.settings, self.training.device
        draw = torch.rand(settings.meta_batch, len(self.training), device=device)
        rows = self.training[draw.topk(min(_WAYS, len(self.training))).indices]
        picks = torch.rand(*rows.shape, _EPISODE_QUERIES, device=device) * self.counts[rows, None]
        return rows, self.queries[rows[..., None], picks.long()]

    def loss(self, rows: Tensor, queries: Tensor) -> Tensor:
        readout, estimate = self.estimator(self.moments.select(rows))
        logits, settings = readout.all_logits(queries.flatten(1, 2)), self.estimator.settings
        labels = torch.arange(logits.shape[1], device=rows.device) // _EPISODE_QUERIES
        return outer_loss(logits, labels, estimate.penalty, settings)

    def validate(self) -> float:
        """Minus the cross-entropy at its best temperature, which accuracy does not depend on."""
        logits = self.estimator(self.moments)[0].logits(self.held_queries)
        temperatures = torch.logspace(-1, 2, 61).tolist()
        return -min(
            float(nn.functional.cross_entropy(logits * t, self.held_labels)) for t in temperatures
        )
