"""Learning that needs more than `Model.learn`: meta-training, or pooling several processes."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from hdfa_plugins._support import distributed
from hdfa_plugins._support.modules import seeded
from hdfa_plugins.core.estimators import Estimator, PretrainedEstimator
from hdfa_plugins.core.inner_loop import fit_readout
from hdfa_plugins.core.meta_training import meta_train, outer_loss
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.statistics import ClassStatistics, Moments, shuffled_places
from hdfa_plugins.core.summaries import Block

MIN_CLASSES = 6  # for meta-training, which holds two out
_EVERY = 5  # One sample in five is a query in meta-training, and joins the statistics after it.
_EVERY_WITH_SHOTS = 2  # With `meta_shots`, the support is drawn from those samples too.
# These bound the time and the memory of meta-training, whatever the data's size.
_MAX_QUERIES = 100  # a class
_MAX_META_CLASSES = 100
_WAYS = 20
_EPISODE_QUERIES = 30  # a class
_INVERSE_TEMPERATURES = tuple(10 ** (k / 20) for k in range(-20, 41))


def absorb(model: Model, classes: int, blocks: Iterable[Block], meta: bool = True) -> None:
    """Take in blocks of embedded features, of that many classes; meta-train if it is due.

    Nothing is kept until all have been read. Ranks pool the blocks that each was given.
    """
    meta = meta and model.awaits_meta_training
    if not meta and distributed.world_size() == 1:
        model.learn(blocks, classes)
        return
    fresh, queries = model.statistics.empty(), dict[int, Tensor]()
    limit = model.settings.estimate_from
    every = _EVERY_WITH_SHOTS if model.settings.meta_shots else _EVERY
    held_out: list[Block] = []

    def without_queries() -> Iterator[Block]:
        for block in blocks:
            wanted = meta and block.label not in queries and len(queries) < _MAX_META_CLASSES
            if wanted and len(block.rows) >= _EVERY:
                is_query = torch.zeros(len(block.rows), dtype=torch.bool, device="cpu")
                is_query[every - 1 : every * _MAX_QUERIES : every] = True
                held_out.append(block.select(is_query))
                queries[block.label], block = held_out[-1].rows, block.select(~is_query)
            yield block.select(slice(limit or None))

    fresh.add(without_queries(), classes)
    fresh, queries = _pool(model, fresh, queries)
    if meta:
        _meta_train(model, fresh, queries)
    if queries and not limit:
        weights = {block.label: block.weights for block in held_out}
        fresh.add(Block(label, x, weights.get(label)) for label, x in queries.items())
    model.statistics.merge(fresh)


def _pool(
    model: Model, fresh: ClassStatistics, queries: dict[int, Tensor]
) -> tuple[ClassStatistics, dict[int, Tensor]]:
    if distributed.world_size() == 1:
        return fresh, queries
    pooled, parts = model.statistics.empty(), dict[int, list[Tensor]]()
    for statistics, kept_out in distributed.gather(
        (fresh.cpu(), {k: x.cpu() for k, x in queries.items()})
    ):
        pooled.merge(statistics.to(pooled.mean))
        for label, x in kept_out.items():
            parts.setdefault(label, []).append(x.to(pooled.mean))
    return pooled, {label: torch.cat(parts[label]) for label in sorted(parts)}


def _meta_train(model: Model, statistics: ClassStatistics, queries: dict[int, Tensor]) -> None:
    if len(queries) < MIN_CLASSES:
        if not len(model.statistics):
            warnings.warn(
                f"HDFA meta-trains on at least {MIN_CLASSES} classes of {_EVERY} samples or "
                f"more, and the first data has {len(queries)}. It goes on "
                "with statistical estimates, and will meta-train when that many arrive together.",
                stacklevel=2,
            )
        return
    if model.settings.refit:
        model.restandardise(statistics)
    moments = model.moments(statistics)
    basis, ids = moments.basis, sorted(queries)
    assert basis is not None
    moments = moments.select(statistics.rows_of(statistics.classes.new_tensor(ids)))
    with seeded(model.settings.seed, moments.mean.device):
        kind = _SplitEpisodes if model.settings.meta_shots else _Episodes
        episodes = kind(
            model.estimator, moments, [model.standardise(queries[k]) @ basis for k in ids]
        )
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
        order, kept_out = torch.randperm(len(queries)).to(device), max(2, len(queries) // 5)
        self.training = order[kept_out:]
        self.held_out_queries = torch.cat([queries[k] for k in order[:kept_out]])
        self.held_out_labels = order[:kept_out].repeat_interleave(self.counts[order[:kept_out]])

    def draw(self) -> tuple[Tensor, ...]:
        """The episodes' classes (episodes, ways), and queries (episodes, ways, queries, d)."""
        settings, device = self.estimator.settings, self.training.device
        draw = torch.rand(settings.meta_batch, len(self.training), device=device)
        rows = self.training[draw.topk(min(_WAYS, len(self.training))).indices]
        picks = torch.rand(*rows.shape, _EPISODE_QUERIES, device=device) * self.counts[rows, None]
        return rows, self.queries[rows[..., None], picks.long()]

    def loss(self, rows: Tensor, queries: Tensor, *support: Tensor) -> Tensor:
        moments = self.moments.with_samples(*support) if support else self.moments.select(rows)
        distributions, settings = self.estimator(moments), self.estimator.settings
        logits = fit_readout(distributions, settings).all_logits(queries.flatten(1, 2))
        labels = torch.arange(logits.shape[1], device=rows.device) // queries.shape[2]
        return outer_loss(logits, labels, distributions.penalty, settings)

    def validate(self) -> float:
        """Minus the cross-entropy. Logits that come uncalibrated get their best temperature."""
        readout = fit_readout(self.estimator(self.moments), self.estimator.settings)
        logits = readout.logits(self.held_out_queries)
        entropy = partial(nn.functional.cross_entropy, target=self.held_out_labels)
        calibrated = isinstance(self.estimator, PretrainedEstimator)
        factors = (1.0,) if calibrated else _INVERSE_TEMPERATURES
        return -min(float(entropy(logits * factor)) for factor in factors)


class _SplitEpisodes(_Episodes):
    """The paper's second stage: each step splits every class into support and as many queries."""

    def __init__(self, estimator: Estimator, moments: Moments, queries: list[Tensor]) -> None:
        super().__init__(estimator, moments, queries)
        # Every class validates, or ODEs would pass that merely favour the held-out ones.
        self.held_out_queries = torch.cat(queries)
        self.held_out_labels = torch.repeat_interleave(self.counts)

    def draw(self) -> tuple[Tensor, ...]:
        """After the classes and the queries come the support and its mask."""
        settings = self.estimator.settings
        rows = self.training.expand(settings.meta_batch, -1)
        counts = self.counts[rows, None]
        order = shuffled_places(counts, self.queries.shape[1])
        shots = (counts // 2).clamp_max(settings.meta_shots)
        places = torch.arange(min(settings.meta_shots, order.shape[-1]), device=rows.device)
        # A small class repeats its queries, so that every class weighs the same.
        asked, given = order.gather(-1, shots + places % shots), order[..., : len(places)]
        queries, support = (self.queries[rows[..., None], at] for at in (asked, given))
        return rows, queries, support, places < shots
