"""Classes that keep arriving: their statistics, one round of meta-training, and a refit."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hdfa_plugins.core import distributed
from hdfa_plugins.core.classifier import HyperbolicClassifier
from hdfa_plugins.core.embedding import Embedding
from hdfa_plugins.core.estimator import Estimator
from hdfa_plugins.core.meta import History, meta_train
from hdfa_plugins.core.modules import seeded
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.statistics import ClassStatistics, Moments

MIN_CLASSES = 6
_EVERY = 5  # One sample in five is a query in meta-training, and joins the statistics after it.
_MAX_QUERIES = 100  # a class
_MAX_META_CLASSES = 100
_WAYS = 20
_EPISODE_QUERIES = 30  # a class
# Starting values, chosen on held-out training data of CIFAR-100.
_READOUT = {"evidence": 0.22, "log_det_weight": 0.1, "ridge": 0.12}


class IncrementalLearner(nn.Module):
    """Holds what is remembered of the classes, and fits a `HyperbolicClassifier` to it."""

    meta_trained: Tensor

    def __init__(self, dim: int, settings: Settings) -> None:
        super().__init__()
        self.settings, self.history = settings, History()
        self.statistics = ClassStatistics(dim, settings.rank)
        self.estimator = Estimator(dim, settings, **_READOUT)
        self.register_buffer("meta_trained", torch.tensor(False))

    def new_statistics(self) -> ClassStatistics:
        mean = self.statistics.mean
        return ClassStatistics(mean.shape[1], self.settings.rank).to(mean)

    def absorb(self, ids: Tensor, blocks: Iterable[tuple[int, Tensor]], meta: bool = True) -> None:
        """Take in (class id, embedded features) blocks of classes `ids`; meta-train if it is due.

        Nothing is kept until all have been read. Ranks pool the blocks that each was given.
        """
        meta = meta and not self.meta_trained and self.settings.meta_steps > 0
        fresh, queries = self.new_statistics(), dict[int, Tensor]()
        fresh.reserve(ids.to(fresh.classes))
        for label, x in blocks:
            if (
                meta
                and label not in queries
                and len(x) >= _EVERY
                and len(queries) < _MAX_META_CLASSES
            ):
                held = torch.zeros(len(x), dtype=torch.bool, device=x.device)
                held[_EVERY - 1 : _EVERY * _MAX_QUERIES : _EVERY] = True
                queries[label], x = x[held], x[~held]
            if self.settings.estimate_from:
                x = x[: self.settings.estimate_from]
            fresh.add(label, x)
        fresh, queries = self._pool(fresh, queries)
        if meta:
            self._meta_train(fresh, queries)
        if not self.settings.estimate_from:
            for label, x in queries.items():
                fresh.add(label, x)
        self.statistics.merge(fresh)

    def follow(self, embedding: Embedding, before: Tensor, after: Tensor, labels: Tensor) -> None:
        """Follow a network that has changed, by its features of the same samples."""
        parts = zip(*distributed.gather((before.cpu(), after.cpu(), labels.cpu())), strict=True)
        before, after, labels = (torch.cat(part).to(after.device) for part in parts)
        before = embedding(before)
        if self.settings.refit:
            # The centre and the scale follow too. Weights that are kept must keep their frame.
            embedding.observe(after, memory=0)
        after = embedding(after)
        known, limit = self.statistics.classes, self.settings.estimate_from
        if not limit or not torch.isin(known, labels).all():
            self.statistics.follow_drift(before, after, labels)
            return
        self.statistics = self.new_statistics()
        self.statistics.reserve(known)
        for label in known.tolist():
            self.statistics.add(label, after[labels == label][:limit])

    def _pool(
        self, fresh: ClassStatistics, queries: dict[int, Tensor]
    ) -> tuple[ClassStatistics, dict[int, Tensor]]:
        if distributed.world_size() == 1:
            return fresh, queries
        pooled, parts = self.new_statistics(), dict[int, list[Tensor]]()
        for statistics, held in distributed.gather(
            (fresh.cpu(), {k: x.cpu() for k, x in queries.items()})
        ):
            pooled.merge(statistics.to(pooled.mean))
            for label, x in held.items():
                parts.setdefault(label, []).append(x.to(pooled.mean))
        return pooled, {label: torch.cat(parts[label]) for label in sorted(parts)}

    def _meta_train(self, statistics: ClassStatistics, queries: dict[int, Tensor]) -> None:
        if len(queries) < MIN_CLASSES:
            if not len(self.statistics):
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
        with seeded(self.settings.seed, moments.mean.device):
            episodes = _Episodes(self.estimator, moments, [queries[k] @ basis for k in ids])
            self.history = meta_train(
                self.estimator,
                episodes.loss,
                episodes.validate,
                self.settings,
                next_inputs=episodes.draw,
            )
        self.meta_trained.fill_(True)

    @torch.no_grad()
    def refit(self, classifier: HyperbolicClassifier, weights: bool = True) -> None:
        """Estimate every class, and give the classifier its densities and perhaps its weights."""
        moments = self.statistics.moments()
        assert moments.basis is not None
        with seeded(self.settings.seed, moments.mean.device):
            estimate = self.estimator.estimate(moments)
            fitted = self.estimator.fit(moments, estimate) if weights else estimate.real.prototype
            result = self.estimator.readout(moments, estimate, fitted)
        if result.density is not None:
            log_det = result.density.log_det - self._few_sample_allowance(moments)
            result = result._replace(density=result.density._replace(log_det=log_det))
        if not all(
            t.isfinite().all() for t in (result.weights, result.kappa, *(result.density or ()))
        ):
            raise FloatingPointError(
                "A flow diverged: the estimated distributions are not finite. The classifier keeps "
                "its last state. Lower `meta_lr`, or pass flows=False."
            )
        classifier._install(self.statistics.classes, result, moments.basis, weights)

    def _few_sample_allowance(self, moments: Moments) -> Tensor:
        """What to take off each class's squared Mahalanobis distances, (C, 1).

        A mean of n samples is off by enough to add about dimensions / n to each, so without this
        a class of few samples loses to any class of many. The constants were chosen on held-out
        training data, where 1 / n was too much for one sample and too little for twenty.
        """
        ridge = self.estimator.knobs().ridge * moments.spectrum.mean()
        dimensions = (moments.spectrum / (moments.spectrum + ridge)).sum()
        return 2 * dimensions / (moments.count + 3)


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
        entropy = nn.functional.cross_entropy(logits.flatten(0, 1), labels.repeat(len(rows)))
        return entropy + settings.hierarchy_weight * estimate.penalty.mean()

    def validate(self) -> float:
        """Minus the cross-entropy at its best temperature, which accuracy does not depend on."""
        logits = self.estimator(self.moments)[0].logits(self.held_queries)
        temperatures = torch.logspace(-1, 2, 61).tolist()
        return -min(
            float(nn.functional.cross_entropy(logits * t, self.held_labels)) for t in temperatures
        )
