"""Summaries of classes, made from their samples or by joining two earlier summaries.

Classes that take the same steps are padded and done together, so that a class's summary does not
depend on the others that came with it.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins._support.devices import at_once, sent
from hdfa_plugins.core.batched import (
    OVERSAMPLING,
    HostArray,
    column,
    groups_by,
    leading_directions,
    packed,
    padded_places,
    padded_to,
)
from hdfa_plugins.core.subclusters import (
    LEAST_SAMPLES,
    MOST_SUBCLUSTERS,
    Subclusters,
    cluster,
    clustering_plan,
    numbers_per_sample,
)

SKETCH = 32  # A class remembers this many of its rows' hashes, the smallest.
_NO_HASH = 2**30  # pads a sketch
# Leaving out a calibration sample of more than this times the average weight would change too much.
_HEAVIEST_CALIBRATION_SAMPLE = 1.5
# An addition below this share of its class leaves the factor unrounded: rounding would swallow it.
_LEAST_ROUNDED_SHARE = 0.05
# A class's residual is pooled unless its variance is over about 4³ times the median class's.
_LEVEL_RATIO = 4.0
_HIGHEST_LEVEL = 3


class Block(NamedTuple):
    """Some samples of one class."""

    label: int
    rows: Tensor  # (N, d)
    weights: Tensor | None = None  # (N,)

    def select(self, index: Tensor | slice) -> "Block":
        weights = None if self.weights is None else self.weights[index]
        return Block(self.label, self.rows[index], weights)


class Counts(NamedTuple):
    """The numbers of each class that the host holds.

    Copies of a sample add to its weight, and weights move the moments, but neither is evidence. So
    the effective `size` is (Σ √w)² / Σ w over the different samples, which is their number where
    they weigh alike.
    """

    label: HostArray
    count: HostArray  # type: ignore[assignment]  # the samples that were given
    weight: HostArray  # the sum of their weights
    size: HostArray
    sketch: HostArray  # (C, SKETCH)
    # How many of a summary's rows are not padding:
    rank: HostArray
    subclusters: HostArray
    calibration: HostArray


class Summary(NamedTuple):
    """Of C classes, padded with zeros. A scatter is `size` times the weighted covariance."""

    counts: Counts
    mean: Tensor  # (C, d)
    factor: Tensor  # (C, r, d): the scatter's leading directions
    residual: Tensor  # (C,): the trace of the rest of the scatter
    calibration: Tensor  # (C, P, 1 + d): some samples' weights in the scatter, and their deviations
    subclusters: Subclusters

    def places(self) -> dict[int, "Place"]:
        """Where each label stands."""
        return {label: (self, row) for row, label in enumerate(self.counts.label.tolist())}


Place = tuple[Summary, int]  # a row of a summary


def gathered(places: Sequence[Place]) -> Summary:
    """One summary of these rows of other summaries, with no more padding than they need."""
    groups: dict[int, tuple[Summary, list[int], list[int]]] = {}
    for target, (summary, row) in enumerate(places):
        _, rows, targets = groups.setdefault(id(summary), (summary, [], []))
        rows.append(row)
        targets.append(target)
    summaries, all_rows, all_targets = zip(*groups.values(), strict=True)
    order, device = np.concatenate(all_targets).argsort(), summaries[0].mean.device
    indices = [sent([rows, targets], device) for _, rows, targets in groups.values()]

    def joined_on_host(arrays: Sequence[HostArray]) -> HostArray:
        return np.concatenate([a[rows] for a, rows in zip(arrays, all_rows, strict=True)])[order]

    def joined(tensors: Sequence[Tensor], used: HostArray | None) -> Tensor:
        tensors = [t if used is None else t[:, : used.max()] for t in tensors]
        shape = map(max, zip(*(t.shape[1:] for t in tensors), strict=True))
        whole = tensors[0].new_zeros(len(places), *shape)
        for tensor, rows, (sources, targets) in zip(tensors, all_rows, indices, strict=True):
            chosen = tensor if rows == list(range(len(tensor))) else tensor[sources]
            whole[targets, *map(slice, tensor.shape[1:])] = chosen
        return whole

    counts = Counts(*map(joined_on_host, zip(*(s.counts for s in summaries), strict=True)))
    fields = zip(*((*s[1:-1], *s.subclusters) for s in summaries), strict=True)
    used = None, counts.rank, None, counts.calibration, *[counts.subclusters] * 4
    mean, factor, residual, calibration, *subclusters = map(joined, fields, used)
    return Summary(counts, mean, factor, residual, calibration, Subclusters(*subclusters))


class ResidualPool:
    """Sums the scatter that the classes' factors leave out, with a guard against wrong units.

    Nothing can be taken back out of the sum. So a class that is far wider than the median one stays
    out of it, and does no harm once it has been replaced. Until the median is known, the sums are
    kept apart by their classes' `variance_levels`.
    """

    def __init__(self, like: Tensor) -> None:
        self._zero = like.new_zeros(()).expand_as(like)
        self._sums = defaultdict[float, Tensor](lambda: like.new_zeros(like.shape))

    def add(self, scatter: Tensor, level: float) -> None:
        if math.isfinite(level):
            self._sums[level] += scatter

    def add_rows(self, rows: Tensor, levels: Tensor) -> None:
        """Add the scatters of (C, n, d) rows, each class's at its level."""
        for level in (levels := levels.cpu())[levels.isfinite()].unique():
            flat = rows[sent((levels == level).nonzero()[:, 0], rows.device)].flatten(0, 1)
            self._sums[float(level)].addmm_(flat.mT, flat)

    def total(self, levels: Tensor) -> Tensor:
        highest = levels.nanmedian() + _HIGHEST_LEVEL
        return sum((s.where(level <= highest, 0) for level, s in self._sums.items()), self._zero)


def variance_levels(factor: Tensor, residual: Tensor, size: Tensor) -> Tensor:
    """The order of magnitude of each class's variance; NaN where its factor leaves nothing out."""
    variance = (factor.norm(dim=(-2, -1)) ** 2 + residual) / size
    return (variance.log2() / math.log2(_LEVEL_RATIO)).floor().where(residual > 0, torch.nan)


def rescaled_pool(pool: Tensor, residual: Tensor, levels: Tensor) -> Tensor:
    """The pooled residuals (d, d), scaled to the trace of those classes that are not too wide."""
    trace = (residual * (levels <= levels.nanmedian() + _HIGHEST_LEVEL)).sum()
    return pool * (trace / pool.trace().clamp_min(1e-30)).clamp_max(2)


class Summariser(NamedTuple):
    rank: int
    quota: int  # of calibration samples a class
    pool: ResidualPool

    def summaries(self, blocks: Iterable[Block], known: Collection[int]) -> Iterator[Summary]:
        """Summarise the blocks in their order, with no label twice in one summary.

        The summary of a `known` class is only good for being `joined` to that class's earlier one.
        """
        waiting, room = dict[int, Block](), 0
        for block in blocks:
            if waiting and (block.label in waiting or room < len(block.rows)):
                yield self._of_blocks(list(waiting.values()), known)
                waiting = {}
            if not waiting:
                room = at_once(block.rows.device, numbers_per_sample(block.rows.shape[1]))
            waiting[block.label], room = block, room - len(block.rows)
        if waiting:
            yield self._of_blocks(list(waiting.values()), known)

    def joined(self, pairs: Sequence[tuple[Place, Place]]) -> Iterator[Summary]:
        """Join each pair, which is an earlier and a later summary of one class."""
        if not pairs:
            return
        dim, device = pairs[0][0][0].mean.shape[1], pairs[0][0][0].mean.device
        most = at_once(device, 2 * self.rank * numbers_per_sample(dim))
        for start in range(0, len(pairs), most):
            first, second = map(gathered, zip(*pairs[start : start + most], strict=True))
            rows = first.counts.rank + second.counts.rank + 1
            size = _joint_size(first.counts, second.counts)[0]
            plan = clustering_plan(dim, size, rows.clip(max=min(self.rank, dim)))
            for group in groups_by(*self._plan(rows, rows, dim), rows > dim, *plan):
                old, new = (gathered([(side, row) for row in group]) for side in (first, second))
                yield self._join(old, new, *(key[group[0]] for key in plan))

    def _plan(self, rows: HostArray, spanned: HostArray, dim: int) -> tuple[HostArray, ...]:
        """What decides the steps of `leading_directions`, and a size that bounds the padding."""
        exact, long = spanned.clip(max=dim) <= self.rank, rows > 2 * (self.rank + OVERSAMPLING)
        return exact, long, spanned < dim, np.log2(rows).astype(int)

    def _of_blocks(self, blocks: list[Block], known: Collection[int]) -> Summary:
        labels, samples, given = zip(*blocks, strict=True)
        x, count = torch.cat(samples), np.array(list(map(len, samples)))
        owners, dim = np.arange(len(blocks)).repeat(count), x.shape[1]
        places, which, sketch = distinct(x, owners)
        each = (np.ones(n) if w is None else w.cpu() for n, w in zip(count, given, strict=True))
        weights, owners = np.bincount(which, np.concatenate(list(each))), owners[places]
        total, different = np.bincount(owners, weights), np.bincount(owners)
        size = np.bincount(owners, weights**0.5) ** 2 / total
        rank = (different - 1).clip(max=min(self.rank, dim))
        counts = Counts(np.array(labels), count, total, size, sketch, rank, different, 0 * rank)
        # Few samples would make poor subclusters by themselves, so they await their class's others.
        waits = np.array([label in known for label in labels])
        waits &= different <= LEAST_SAMPLES * MOST_SUBCLUSTERS
        plan, found = clustering_plan(dim, size, rank), dict[int, Place]()
        for group in groups_by(*self._plan(different, different - 1, dim), waits, *plan):
            rows, present = padded_places(different[group])
            rows = np.flatnonzero(np.isin(owners, group))[rows]
            shares = weights[rows] * present / total[group, None]
            padded = x[sent(places[rows], x.device)]
            summary = self._of_samples(Counts(*(c[group] for c in counts)), padded, shares)
            if not waits[group[0]]:
                summary = _clustered(summary, *(key[group[0]] for key in plan))
            found |= summary.places()
        return gathered([found[label] for label in labels])

    def _of_samples(self, counts: Counts, rows: Tensor, shares: HostArray) -> Summary:
        """From (C, N, d) samples and their shares (C, N) of a class, which are zero at padding."""
        relative = shares * counts.size[:, None]
        share, weight = column(shares, rows), column(relative, rows)
        mean = rows[:, :1] + share.mT @ (rows - rows[:, :1])  # exact where a column is constant
        deviations, spanned = rows - mean, rows.shape[1] - 1
        factor, residual = self._truncated(deviations * weight.sqrt(), spanned, counts, 0, True)
        light = (shares > 0) & (relative <= _HEAVIEST_CALIBRATION_SAMPLE)
        light &= light.cumsum(1) <= self.quota
        calibration = torch.cat([packed(weight, light), packed(deviations, light)], -1)
        samples = Subclusters.of_samples(share[..., 0], deviations)
        counts = counts._replace(calibration=light.sum(1))
        return Summary(counts, mean[:, 0], factor, residual, calibration, samples)

    def _join(self, old: Summary, new: Summary, halvings: int, projected: bool) -> Summary:
        """Add two scatters and that between their means (Chan, Golub and LeVeque, 1979)."""
        a, b, step = old.counts, new.counts, new.mean - old.mean
        (size, copies, sketch), weight = _joint_size(a, b), a.weight + b.weight
        mean = old.mean + step * column(b.weight / weight, step)
        # The two scatters' factors in the sum. Both are 1, but for weights and copies.
        old_gain, new_gain = (column(size / weight * c.weight / c.size, step) for c in (a, b))
        between = step * column((size * a.weight * b.weight) ** 0.5 / weight, step)
        rows = [old.factor * old_gain.sqrt()[..., None], new.factor * new_gain.sqrt()[..., None]]
        present = [*(padded_places(c.rank)[1] for c in (a, b)), np.ones((len(size), 1), bool)]
        stack = packed(torch.cat([*rows, between[:, None]], 1), np.concatenate(present, 1))
        rank = (a.rank + b.rank + 1).clip(max=min(self.rank, step.shape[1]))
        counts = a._replace(count=a.count + b.count, weight=weight, size=size, rank=rank)
        earlier = old.residual * old_gain[:, 0] + new.residual * new_gain[:, 0]
        rounded = b.weight > _LEAST_ROUNDED_SHARE * weight
        factor, residual = self._truncated(stack, stack.shape[1], counts, earlier, rounded)
        scatter = (factor.square().sum((1, 2)) + residual).clamp_min(1e-30)

        # A job that was retried brings calibration samples whose twins are among the older ones.
        retried = copies > b.size / 2
        old_gain = old_gain + new_gain * column(retried * copies / a.size, step)
        pieces, samples, kept = [], [], []
        pieces_rank = max(side.subclusters.factor.shape[2] for side in (old, new))
        for side, gain, kept_if_retried in (old, old_gain, a.calibration), (new, new_gain, 0):
            shift, fraction = (side.mean - mean)[:, None], side.counts.weight / weight
            share, offset, piece_factor, spread = side.subclusters
            variance = (side.factor.square().sum((1, 2)) + side.residual) / scatter
            spread = spread * variance[:, None] * column(size / side.counts.size, step)
            piece_factor = padded_to(piece_factor, (share.shape[1], pieces_rank))
            pieces.append((share * column(fraction, step), offset + shift, piece_factor, spread))
            weights, deviations = side.calibration.tensor_split([1], -1)
            samples.append(torch.cat([weights * gain[..., None], deviations + shift], -1))
            # Each side gives calibration samples in proportion to its weight, if it has so many.
            due = np.where(retried, kept_if_retried, np.ceil(self.quota * fraction))
            due = np.minimum(due, side.counts.calibration)
            kept.append(np.arange(weights.shape[1]) < due[:, None])
        chosen = np.concatenate(kept, 1)
        counts = counts._replace(sketch=sketch, calibration=chosen.sum(1))
        calibration = packed(torch.cat(samples, 1), chosen)
        both = Subclusters(*(torch.cat(pair, 1) for pair in zip(*pieces, strict=True)))
        summary = Summary(counts, mean, factor, residual, calibration, both)
        return _clustered(summary, halvings, projected)

    def _truncated(
        self,
        rows: Tensor,
        spanned: int,
        counts: Counts,
        earlier: Tensor | int,
        rounded: HostArray | bool,
    ) -> tuple[Tensor, Tensor]:
        """The factor of rows that span so many directions, and their residual plus an `earlier`.

        A factor that leaves something out anyway is `rounded` to bfloat16, which halves a file.
        """
        factor, rest = leading_directions(rows, min(self.rank, spanned))
        if min(spanned, rows.shape[-1]) <= self.rank:
            factor = factor * column(padded_places(counts.rank)[1], rows)
            return factor, earlier + rows.new_zeros(len(rows))
        coarse = column(np.reshape(rounded, (-1, 1)), rows) > 0
        factor = factor.bfloat16().to(rows).where(coarse, factor)
        residual = earlier + rest.square().sum((1, 2))
        self.pool.add_rows(rest, variance_levels(factor, residual, column(counts.size, rows)[:, 0]))
        return factor, residual


def _clustered(summary: Summary, halvings: int, projected: bool) -> Summary:
    pieces, size = summary.subclusters, summary.counts.size
    subclusters, used = cluster(pieces, size, summary.factor, halvings, projected)
    counts = summary.counts._replace(subclusters=used)
    return summary._replace(counts=counts, subclusters=subclusters)


def distinct(rows: Tensor, owners: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Find the copies among each owner's (N, d) rows, so that they do not count as evidence.

    This gives one place of each different row, which of those each given row is, and the owners'
    sketches. They come owner after owner, in an order that does not depend on the given one.
    """
    bits = (rows + 0.0).contiguous().view(torch.int32).long()  # The sum turns −0 into 0.
    hashes = ((bits ^ (bits >> 16)) * sent(_multipliers(bits.shape[1]), bits.device)).sum(1)
    keys = np.stack([hashes.cpu().numpy(), owners])
    order, which = np.lexsort(keys), np.empty(len(owners), int)
    first = np.append(True, (keys[:, order[1:]] != keys[:, order[:-1]]).any(0))
    places, which[order] = order[first], first.cumsum() - 1
    smallest, present = (t[:, :SKETCH] for t in padded_places(np.bincount(owners[places])))
    sketches = np.full((len(present), SKETCH), _NO_HASH, np.int32)
    # Only 30 bits are kept, which cannot be turned back into a row.
    sketches[:, : present.shape[1]] = np.where(present, keys[0, places[smallest]] >> 34, _NO_HASH)
    return places, which, sketches


def _joint_size(a: Counts, b: Counts) -> tuple[HostArray, HostArray, HostArray]:
    """The effective size of two sets of samples together, how many both have, and their sketch.

    The share of the smallest hashes that both sets have estimates their Jaccard index (Broder, "On
    the Resemblance and Containment of Documents", 1997).
    """
    both = np.sort(np.concatenate([a.sketch, b.sketch], 1))
    new = np.diff(both, prepend=-_NO_HASH) > 0
    counted = (both != _NO_HASH) & (new.cumsum(1) <= SKETCH)
    jaccard = (counted & ~new).sum(1) / (counted & new).sum(1).clip(1)
    copies = np.minimum(np.minimum(a.size, b.size), jaccard / (1 + jaccard) * (a.size + b.size))
    each_a, each_b = a.weight / a.size, b.weight / b.size
    roots = (a.size - copies) * each_a**0.5 + (b.size - copies) * each_b**0.5
    size = (roots + copies * (each_a + each_b) ** 0.5) ** 2 / (a.weight + b.weight)
    return size, copies, np.sort(np.where(new, both, _NO_HASH))[:, :SKETCH]


@lru_cache(4)
def _multipliers(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return 2 * torch.randint(-(2**62), 2**62, (count,), generator=generator, device="cpu") + 1
