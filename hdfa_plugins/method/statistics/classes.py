"""What is remembered of each class. None of it grows with the number of samples."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hdfa_plugins._support.limits import require_covariance_memory
from hdfa_plugins._support.modules import GrowingModule, rows_of
from hdfa_plugins.method.statistics.moments import Moments, by_label, centred, principal_axes
from hdfa_plugins.method.statistics.scatter import leading_directions, without_rows

# A class's factor holds at most this many numbers: 1,000 classes then take 262 MB.
_FACTOR_BUDGET = 2**16
_LEAST_LEFT = 0.02  # of a column's scatter, which is about what the probes' rounding can take
_PER_CLASS = ("classes", "count", "mean", "factor", "remainder")


class _Class(NamedTuple):
    size: int
    mean: Tensor
    factor: Tensor
    remainder: Tensor
    probes: Tensor


class ClassStatistics(GrowingModule):
    """Per class: a count, a mean, and the scatter's leading directions and remaining trace.

    The scatter pooled over classes is kept in full. So are about `probes` samples in all, shared
    evenly among the classes, on which the unknown score's threshold is checked.

    Tensors are replaced, never changed in place, so `copy` is cheap.
    """

    classes: Tensor  # (C,) ids
    count: Tensor  # (C,)
    mean: Tensor  # (C, d)
    factor: Tensor  # (C, r, d), padded with zeros
    remainder: Tensor  # (C,)
    pooled: Tensor  # (d, d)
    probes: Tensor  # (P, d): samples less their class's mean
    probe_classes: Tensor  # (P,) ids

    def __init__(self, dim: int, rank: int, probes: int = 0) -> None:
        super().__init__()
        require_covariance_memory(dim)
        self.rank, self.probe_budget = max(1, min(rank, dim, _FACTOR_BUDGET // dim)), probes
        for name in ("classes", "count", "probe_classes"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.long))
        self.register_buffer("mean", torch.zeros(0, dim))
        self.register_buffer("factor", torch.zeros(0, 0, dim))
        self.register_buffer("remainder", torch.zeros(0))
        self.register_buffer("pooled", torch.zeros(dim, dim))
        self.register_buffer("probes", torch.zeros(0, dim))

    def __len__(self) -> int:
        return len(self.classes)

    def empty(self) -> Self:
        return type(self)(self.mean.shape[1], self.rank, self.probe_budget).to(self.mean)

    def copy(self) -> Self:
        copied = self.empty()
        for name, tensor in self.named_buffers():
            setattr(copied, name, tensor)
        return copied

    def rows_of(self, labels: Tensor) -> Tensor:
        return rows_of(self.classes, labels)

    @torch.no_grad()
    def add(self, blocks: Iterable[tuple[int, Tensor]], classes: int = 1) -> None:
        """Take in (class id, (N, d) features) blocks, of about that many `classes`.

        Nothing is kept until all have been read. Few large blocks lose least to truncation.
        """
        pooled, quota = self.pooled.clone(), self._quota(max(classes, len(self)))

        def summaries() -> Iterator[tuple[int, _Class]]:
            for label, block in blocks:
                _, mean, rows = centred(block)
                pooled.addmm_(rows.mT, rows)
                factor = leading_directions(rows, min(self.rank, len(rows) - 1))
                cut = _cut(rows, factor) if len(factor) == self.rank else mean.new_zeros(())
                yield label, _Class(len(rows), mean, factor, cut, _spread(rows, quota))

        self._take(summaries(), pooled)

    @torch.no_grad()
    def merge(self, other: "ClassStatistics") -> None:
        """Take in statistics that were gathered apart, from other samples."""
        if not len(self):
            for name, tensor in other.named_buffers():
                setattr(self, name, tensor)
        else:
            self._take(other._split().items(), self.pooled + other.pooled)

    @torch.no_grad()
    def remove(self, ids: Tensor) -> None:
        """Forget classes. That is exact for those whose factor holds all their scatter.

        The part of the pooled scatter that no factor holds is known only as a sum, so a removed
        class takes its share of that, by trace.
        """
        gone = torch.isin(self.classes, ids)
        kept, dropped = (self.factor[rows].flatten(0, 1) for rows in (~gone, gone))
        held = kept.mT @ kept
        share = self.remainder[~gone].sum() / self.remainder.sum().clamp_min(1e-30)
        self.pooled = symmetric(held + share * (self.pooled - held - dropped.mT @ dropped))
        for name in _PER_CLASS:
            setattr(self, name, getattr(self, name)[~gone])
        stays = ~torch.isin(self.probe_classes, ids)
        self.probes, self.probe_classes = self.probes[stays], self.probe_classes[stays]

    @torch.no_grad()
    def without_probes(self, chosen: Tensor) -> Self:
        """A copy that never saw the probes `chosen`, as nearly as the factors allow."""
        rest, gone = self.copy(), self.probes[chosen]
        rows = self.rows_of(self.probe_classes[chosen])
        rest.count = self.count.index_add(0, rows, -torch.ones_like(rows))
        total = torch.zeros_like(self.mean).index_add_(0, rows, gone)
        step = -total / rest.count[:, None]
        rest.mean, rest.pooled = self.mean + step, self.pooled - gone.mT @ gone + total.mT @ step
        # A column that varied in those probes alone would keep a rounding error as its variance.
        rest.pooled.diagonal().clamp_(min=_LEAST_LEFT * self.pooled.diagonal())
        rest.remainder = self.remainder * (rest.count - 1) / (self.count - 1).clamp_min(1)
        rest.factor = self.factor.clone()
        for row, own in by_label(rows).items():
            shift = step[row, None] * rest.count[row].to(step).sqrt()
            rest.factor[row] = without_rows(self.factor[row], torch.cat([gone[own], shift]))
        return rest

    def _quota(self, classes: int) -> int:
        return math.ceil(self.probe_budget / classes)

    def _split(self) -> dict[int, _Class]:
        owners = groupby(enumerate(self.probe_classes.tolist()), itemgetter(1))
        rows = {label: [row for row, _ in own] for label, own in owners}
        found, sizes = {}, self.count.tolist()
        for k, label in enumerate(self.classes.tolist()):
            own, factor = rows.get(label), self.factor[k, : sizes[k] - 1]
            probes = self.probes[own[0] : own[-1] + 1] if own else self.probes[:0]
            found[label] = _Class(sizes[k], self.mean[k], factor, self.remainder[k], probes)
        return found

    def _take(self, summaries: Iterable[tuple[int, _Class]], pooled: Tensor) -> None:
        found = self._split()
        for label, own in summaries:
            found[label] = self._join(found[label], own, pooled) if label in found else own
        if not found:
            return
        if not pooled.isfinite().all():
            raise ValueError(
                "These features are too large beside the earlier ones to be squared. Give all of "
                "them in the same units."
            )
        sizes, means, factors, remainders, probes = zip(*found.values(), strict=True)
        factor = pooled.new_zeros(len(found), max(map(len, factors)), len(pooled))
        for row, own in zip(factor, factors, strict=True):
            row[: len(own)] = own
        kept = [_spread(own, self._quota(len(found))) for own in probes]
        self.classes = self.classes.new_tensor(list(found))
        self.count, self.mean = self.count.new_tensor(sizes), torch.stack(means)
        self.factor, self.remainder = factor, torch.stack(remainders)
        self.pooled = symmetric(pooled)
        # Rounded as a file holds them, so that a loaded copy answers alike.
        self.probes = torch.cat(kept).bfloat16().to(pooled.dtype)
        self.probe_classes = self.classes.new_tensor(
            [label for label, own in zip(found, kept, strict=True) for _ in range(len(own))]
        )

    def _join(self, a: _Class, b: _Class, pooled: Tensor) -> _Class:
        """Chan's update on scatter factors, truncated back to the leading directions."""
        size, step = a.size + b.size, b.mean - a.mean
        between, mean = step * (a.size * b.size / size) ** 0.5, a.mean + step * (b.size / size)
        pooled.addr_(between, between)
        rows = torch.cat([a.factor, b.factor, between[None]])
        factor = leading_directions(rows, self.rank)
        cut = a.remainder + b.remainder + (_cut(rows, factor) if len(rows) > self.rank else 0)
        # Each part gives probes in proportion to its samples, as far as it has them.
        most = min(max(len(a.probes), len(b.probes)) * 2, self.probe_budget)
        probes = [
            _spread(part.probes, math.ceil(most * part.size / size)) + (part.mean - mean)
            for part in (a, b)
        ]
        return _Class(size, mean, factor, cut, torch.cat(probes))

    def last_columns(self, into: "ClassStatistics") -> "ClassStatistics":
        """Fill empty, narrower statistics with those of the last features."""
        at = slice(-into.mean.shape[1], None)
        into.classes, into.count = self.classes, self.count
        into.mean, into.factor = self.mean[:, at], self.factor[:, : into.rank, at].contiguous()
        into.pooled = self.pooled[at, at]
        into.remainder = self.remainder * into.pooled.trace() / self.pooled.trace().clamp_min(1e-30)
        return into

    def moments(
        self, centre: Tensor | float = 0.0, gain: Tensor | None = None, basis: Tensor | None = None
    ) -> Moments:
        """The moments of (x − centre) · gain, which should have norms near 1."""
        # Without a gain the features are in the ball, where a coarser floor does no harm.
        floor, gain = (1e-4, torch.ones_like(self.pooled[0])) if gain is None else (1e-10, gain)
        freedom, pooled = (self.count - 1).to(self.mean), self.pooled * gain * gain[:, None]
        shared = pooled / freedom.sum().clamp_min(1)
        if basis is None:
            spectrum, basis = principal_axes(shared, floor)
        else:
            spectrum = (shared @ basis * basis).sum(0).clamp_min(0) + floor / len(basis)
        turn = gain[:, None] * basis
        factor = self.factor @ turn
        # What truncation cut off is spread over the axes as it is for all classes together.
        cut = (spectrum * freedom.sum() - factor.norm(dim=(0, 1)) ** 2).clamp_min(1e-12)
        share = self.remainder / self.remainder.sum().clamp_min(1e-30)
        freedom = freedom.clamp_min(1)[:, None]
        factor *= freedom.rsqrt()[..., None]
        count, mean = self.count[:, None].to(factor), (self.mean - centre) @ turn
        residual = share[:, None] * cut / freedom
        return Moments(count, mean, factor, residual, spectrum, basis, "classes")


def _cut(rows: Tensor, factor: Tensor) -> Tensor:
    """The trace that `factor` leaves out of the rows' scatter."""
    if len(factor) == rows.shape[1]:
        return rows.new_zeros(())
    return (rows.square().sum() - factor.square().sum()).clamp_min(0)


def _spread(rows: Tensor, count: int) -> Tensor:
    """At most `count` rows, evenly spaced."""
    count = min(count, len(rows))
    return rows[(2 * torch.arange(count, device=rows.device) + 1) * len(rows) // max(1, 2 * count)]


def symmetric(matrix: Tensor) -> Tensor:
    return matrix.tril() + matrix.tril(-1).mT
