"""Leaving out the samples whose features are extreme, as those of a row of fill values are."""

import warnings
from collections.abc import Sequence

from torch import Tensor, nn

from hdfa_plugins._support.wording import some
from hdfa_plugins.method.statistics.moments import by_label
from hdfa_plugins.method.statistics.wild import REFERENCE, Fence, robust_embedding
from hdfa_plugins.tasks.incremental.samples import Feed, Samples, read_all

_LONG = 5.0  # times the median length of a feature


def usual_rows(features: Tensor, labels: Tensor, whole_classes: bool) -> Tensor:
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
    reference = slice(None, None, 1 + len(features) // REFERENCE)
    embedding, _ = robust_embedding(features[reference], labels[reference], may_bend=True)
    prepared = embedding.prepare(features)
    fence = Fence.of(prepared[reference], embedding)
    usual, labels = short | (fence.beyond(prepared) <= 1).cpu(), labels.cpu()
    for rows in by_label(labels).values():
        if not usual[rows].all() and (whole_classes or len(rows) > 2):
            usual[rows] = short[rows] | ~fence.wild(prepared[rows], None).cpu()
    if not usual.all():
        warnings.warn(
            f"HDFA leaves out extreme outliers of class {some(labels[~usual].unique().tolist())}. "
            "Look for a fill value, such as -999, or another unit there.",
            stacklevel=1,
        )
    return usual


def read_usual(
    feed: Feed, networks: Sequence[nn.Module], samples: Samples, rows: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """`read_all` for some of the data's rows, without the outliers among them."""
    features, labels = read_all(feed, networks, samples, rows)
    usual = usual_rows(features, labels, whole_classes=False)
    return (
        (features, labels) if usual.all() or not usual.any() else (features[usual], labels[usual])
    )
