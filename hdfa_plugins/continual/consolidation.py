"""After training on some data: follow the drift, gather statistics, pick exemplars."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

from hdfa_plugins._support import distributed
from hdfa_plugins._support.messages import some
from hdfa_plugins.continual.drift import compensate_drift, compensate_small_drift, error_of_means
from hdfa_plugins.continual.ensemble import Drift
from hdfa_plugins.continual.samples import (
    Feed,
    OwnExemplars,
    Samples,
    herd,
    read_all,
    same_leaves,
    spread_over,
)
from hdfa_plugins.core.learning import absorb
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.outliers import REFERENCE_SAMPLES, OutlierThreshold, robust_transform
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.core.summaries import Block

_LONG = 5.0  # times the median length of a feature


def inliers(features: Tensor, labels: Tensor, whole_classes: bool) -> Tensor:
    """(N,) booleans on the CPU: False for the outliers among (N, d) features, by `HDFA`'s rule.

    A class of one or two rows cannot show what is usual for it. Its rows stay if they are the
    `whole_classes`, and are otherwise judged by all the data alone.
    """
    # A unit that is nearly always silent or saturated makes ordinary rows look extreme in its
    # column. So an outlier must also be long.
    lengths = features.norm(dim=1)
    short = (lengths <= _LONG * lengths.median()).cpu()
    if short.all():
        return short
    reference = slice(None, None, 1 + len(features) // REFERENCE_SAMPLES)
    transform, _ = robust_transform(features[reference], labels[reference], nonlinear=True)
    prepared = transform.prepare(features)
    threshold = OutlierThreshold.of(prepared[reference], transform)
    usual, labels = short | (threshold.distances(prepared) <= 1).cpu(), labels.cpu()
    for rows in by_label(labels).values():
        if not usual[rows].all() and (whole_classes or len(rows) > 2):
            usual[rows] = short[rows] | ~threshold.outliers(prepared[rows], None).cpu()
    if not usual.all():
        warnings.warn(
            f"HDFA leaves out extreme outliers of class {some(labels[~usual].unique().tolist())}. "
            "Look for a fill value, such as -999, or another unit there.",
            stacklevel=1,
        )
    return usual


def read_inliers(
    feed: Feed, networks: Sequence[nn.Module], samples: Samples, rows: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """`read_all` for some of the data's rows, without the outliers among them."""
    features, labels = read_all(feed, networks, samples, rows)
    usual = inliers(features, labels, whole_classes=False)
    return (
        (features, labels) if usual.all() or not usual.any() else (features[usual], labels[usual])
    )


_SAMPLE = 2048  # Enough to place the centre.
_BLOCK = 2048  # The most features of one class that are held at a time.
_TOGETHER = 8192  # Features of several classes are read together, so that outliers stand out.
_DRIFT_SAMPLE = 4096  # of the new data, which shows how the features have moved
_DRIFT_PER_CLASS = 50  # the same for the exemplars


def drift_samples(
    feed: Feed, old: nn.Module, new: nn.Module, exemplars: Samples, data: Samples, classes: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Features by the old and by the new network, and labels, of exemplars and of some new data."""
    limit = max(_SAMPLE, _DRIFT_PER_CLASS * classes)
    read = [
        read_inliers(feed, [old, new], source, spread_over(len(source), most))
        for source, most in ((exemplars, limit), (data, _DRIFT_SAMPLE))
        if source
    ]
    of_ranks = distributed.gather([(x.cpu(), labels.cpu()) for x, labels in read])
    columns = zip(*(pair for pairs in of_ranks for pair in pairs), strict=True)
    features, labels = (torch.cat(column).to(feed.device) for column in columns)
    before, after = features.chunk(2, 1)
    return before, after, labels


def first_features(feed: Feed, network: nn.Module, data: Samples) -> Tensor:
    """Enough features to fit the transform to, as evaluation will see them, from all ranks."""
    features, _ = read_inliers(feed, [network], data, spread_over(len(data), _SAMPLE))
    return torch.cat(distributed.gather(features.cpu()))


def follow_drift(
    model: Model, before: Tensor, after: Tensor, labels: Tensor, recentre: bool = True
) -> Drift:
    """Move the model's statistics, by the same samples' features `before` and `after`."""
    before, old, in_ball = model.embed(before), model.statistics, model.estimator.in_ball
    if recentre and in_ball:  # Statistics of the features themselves do not depend on the centre.
        model.classifier.transform.observe(after, memory=0)
    after = model.embed(after)
    unseen = float(torch.isin(old.classes, labels, invert=True).float().mean())
    if model.settings.estimate_from and not unseen:
        model.statistics = old.empty()
        model.learn((Block(k, after[labels == k]) for k in old.classes.tolist()), 1)
    else:
        compensate = compensate_small_drift if in_ball else compensate_drift
        model.statistics = compensate(old, before, after, labels)
    error = error_of_means(model.statistics, before, after, labels) if unseen else 0.0
    return Drift(len(labels.unique()), unseen, error)


def gather(
    model: Model,
    feed: Feed,
    network: nn.Module,
    data: Samples,
    exemplars: OwnExemplars | None = None,
    meta: bool = False,
) -> None:
    """One pass over the data, class by class, into the statistics and the plugin's exemplars."""
    assert data.labels is not None
    groups, split = by_label(data.labels), _ranks_hold_the_same(data)
    classes = len(groups)
    if split:
        groups = dict(list(groups.items())[distributed.rank() :: distributed.world_size()])
    blocks = [(label, rows) for label, group in groups.items() for rows in group.split(_BLOCK)]
    chosen: dict[int, Sequence[int]] = {}

    def embedded_blocks() -> Iterator[Block]:
        for label, rows, features in _without_outliers(feed, network, data, blocks):
            x = model.embed(features)
            if exemplars is not None and label not in chosen:
                chosen[label] = rows[
                    herd(x, exemplars.room_for(label, len(groups[label])))
                ].tolist()
            yield Block(label, x)

    absorb(model, classes, embedded_blocks(), meta)
    if exemplars is not None:
        parts = distributed.gather(chosen) if split else [chosen]
        exemplars.keep(feed, data, dict(sorted(item for part in parts for item in part.items())))


def _without_outliers(
    feed: Feed, network: nn.Module, data: Samples, blocks: list[tuple[int, Tensor]]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each block of a class's rows: the class, the rows that are kept, and their features."""
    starts = accumulate((len(rows) for _, rows in blocks), initial=0)
    for _, neighbours in groupby(zip(blocks, starts, strict=False), lambda b: b[1] // _TOGETHER):
        ids, rows = zip(*(block for block, _ in neighbours), strict=True)
        features, labels = read_all(feed, [network], data, torch.cat(rows).tolist())
        sizes, usual = list(map(len, rows)), inliers(features, labels, whole_classes=True)
        parts = zip(ids, rows, features.split(sizes), usual.split(sizes), strict=True)
        for label, own, x, kept in parts:
            yield (label, own, x) if kept.all() else (label, own[kept], x[kept])


def _ranks_hold_the_same(data: Samples) -> bool:
    """Avalanche gives every rank the whole data set, but a user may have shared it out."""
    if distributed.world_size() == 1:
        return False
    first, *others = distributed.gather((data.labels, data.batch([0, len(data) - 1])))
    return all(same_leaves(first, other) for other in others)
