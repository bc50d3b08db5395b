"""What is remembered of all classes. None of it grows with the number of samples."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from hdfa_plugins._support.limits import require_covariance_memory
from hdfa_plugins._support.modules import GrowingModule, rows_of
from hdfa_plugins.method.statistics.copies import SKETCH
from hdfa_plugins.method.statistics.cuts import Cuts, levels_of, trimmed
from hdfa_plugins.method.statistics.moments import Moments, by_label, principal_axes
from hdfa_plugins.method.statistics.parts import Parts
from hdfa_plugins.method.statistics.summary import Summary, join, stacked, summarise

# A class's factor holds at most this many numbers: 1,000 classes then take 262 MB.
_FACTOR_BUDGET = 2**16
_PARTS = tuple(f"part_{name}" for name in Parts._fields)
_PER_CLASS = ("classes", "count", "mass", "size", "mean", "factor", "remainder", "sketch", *_PARTS)


class Block(NamedTuple):
    label: int
    rows: Tensor  # (N, d) features of that class
    weights: Tensor | None = None  # (N,)

    def select(self, index: Tensor | slice) -> "Block":
        weights = None if self.weights is None else self.weights[index]
        return Block(self.label, self.rows[index], weights)


class ClassStatistics(GrowingModule):
    """The classes' summaries, padded with zeros, and what all their factors leave out.

    About `probes` samples in all, shared evenly among the classes, wait here to check the unknown
    score's threshold. Once they have, only their `scores` stay.

    Tensors are replaced, never changed in place, so `copy` is cheap.
    """

    classes: Tensor  # (C,) ids
    count: Tensor  # (C,), like the next two. `Summary` explains each.
    mass: Tensor
    size: Tensor
    mean: Tensor  # (C, d)
    factor: Tensor  # (C, r, d)
    remainder: Tensor  # (C,)
    sketch: Tensor
    cut: Tensor  # (d, d): the sum of the scatters that the remainders are the traces of
    probes: Tensor  # (P, 1 + d)
    probe_classes: Tensor  # (P,) ids
    scores: Tensor  # (S, 2): a held-out sample's unknown score, and what it counts for
    score_classes: Tensor

    def __init__(self, dim: int, rank: int, probes: int = 0) -> None:
        super().__init__()
        require_covariance_memory(dim)
        self.rank, self.probe_budget = max(1, min(rank, dim, _FACTOR_BUDGET // dim)), probes
        for name in ("classes", "count", "probe_classes", "score_classes"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.long))
        self.register_buffer("sketch", torch.zeros(0, SKETCH, dtype=torch.int32))
        shapes = {"mass": (), "size": (), "remainder": (), "mean": (dim,), "factor": (0, dim)}
        shapes |= dict(zip(_PARTS, [(0,), (0, dim), (0, 0, dim), (0,)], strict=True))
        for name, shape in (shapes | {"probes": (1 + dim,), "scores": (2,)}).items():
            self.register_buffer(name, torch.zeros(0, *shape))
        self.register_buffer("cut", torch.zeros(dim, dim))

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def parts(self) -> Parts:
        return Parts(*(getattr(self, name) for name in _PARTS))

    def empty(self) -> Self:
        return type(self)(self.mean.shape[1], self.rank, self.probe_budget).to(self.mean)

    def copy(self, into: Self | None = None) -> Self:
        copied = self.empty() if into is None else into
        for name, tensor in self.named_buffers(remove_duplicate=False):
            setattr(copied, name, tensor)
        return copied

    def rows_of(self, labels: Tensor) -> Tensor:
        return rows_of(self.classes, labels)

    def quota(self, classes: int = 1) -> int:
        """Of probes or scores a class, among at least that many classes."""
        return math.ceil(self.probe_budget / max(classes, len(self)))

    def drop_probes(self) -> None:
        self.probes, self.probe_classes = self.probes[:0].clone(), self.probe_classes[:0].clone()

    def freedom(self) -> float:
        return float((self.size - 1).sum())

    def pooled(self) -> Tensor:
        """The scatter within all classes, built by addition from those that are there."""
        flat = self.factor.flatten(0, 1)
        return self.cut.addmm(flat.mT, flat)

    def by_column(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean of the class means, and the variances within and between classes."""
        centre, scatter = self.mean.mean(0), self.cut.diagonal() + self.factor.norm(dim=(0, 1)) ** 2
        within = scatter.clamp_min(0) / max(1, self.freedom())
        return centre, within, (self.mean - centre).square().mean(0)

    @torch.no_grad()
    def add(self, blocks: Iterable[Block], classes: int = 1) -> None:
        """Take in blocks of about that many `classes`.

        Nothing is kept until all have been read. Few large blocks lose least to truncation.
        """
        cuts, quota = Cuts(self.cut), self.quota(classes)

        def summaries() -> Iterator[tuple[int, Summary]]:
            for label, rows, weights in blocks:
                yield label, _noted(cuts, *summarise(rows, weights, self.rank, quota))

        self._take(summaries(), cuts, quota)

    @torch.no_grad()
    def merge(self, other: Self) -> None:
        """Take in statistics that were gathered apart."""
        if len(self):
            (cuts := Cuts(self.cut)).add(other.cut, other._levels().nanmedian())
            self._take(other._split().items(), cuts, self.quota(len(other)))
        else:
            other.copy(self)

    @torch.no_grad()
    def remove(self, ids: Tensor) -> None:
        """Forget classes. That is exact for those whose factor holds all their scatter.

        What no factor holds is known only as a sum, so a removed class takes its share, by trace.
        """
        stays = ~torch.isin(self.classes, ids)
        for name in _PER_CLASS:
            setattr(self, name, getattr(self, name)[stays])
        self.cut = trimmed(self.cut, self.remainder, self._levels())
        stays = ~torch.isin(self.probe_classes, ids)
        self.probes, self.probe_classes = self.probes[stays], self.probe_classes[stays]
        stays = ~torch.isin(self.score_classes, ids)
        self.scores, self.score_classes = self.scores[stays], self.score_classes[stays]

    def mapped(self, matrix: Tensor, into: Self) -> Self:
        """Fill empty statistics with those of the features x · matrix."""
        self.copy(into)
        into.mean, into.factor = self.mean @ matrix, self.factor @ matrix
        into.probes = torch.cat([self.probes[:, :1], self.probes[:, 1:] @ matrix], 1)
        into.cut = symmetric(matrix.mT @ self.cut @ matrix)
        into.remainder = self.remainder * into.cut.trace() / self.cut.trace().clamp_min(1e-30)
        into._hold(_PARTS, self.parts.mapped(matrix))
        return into

    def moments(
        self, centre: Tensor | float = 0.0, gain: Tensor | None = None, basis: Tensor | None = None
    ) -> Moments:
        """The moments of (x − centre) · gain, which should have norms near 1."""
        # Without a gain the features are in the ball, where a coarser floor does no harm.
        floor, gain = (1e-4, torch.ones_like(self.cut[0])) if gain is None else (1e-10, gain)
        freedom = self.size - 1
        shared = self.pooled() * gain * gain[:, None] / freedom.sum().clamp_min(1)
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
        mean, residual = (self.mean - centre) @ turn, share[:, None] * cut / freedom
        parts = self.parts.mapped(turn) if self.parts.share[:, 1:].any() else None
        return Moments(
            self.size[:, None], mean, factor, residual, spectrum, basis, "classes", parts=parts
        )

    def _levels(self) -> Tensor:
        return levels_of(self.factor, self.remainder, self.size)

    def _split(self) -> dict[int, Summary]:
        probes, found, parts = by_label(self.probe_classes), {}, self.parts
        numbers = (t.tolist() for t in (self.classes, self.count, self.mass, self.size))
        used = self.factor.any(-1).sum(-1).tolist(), (parts.share > 0).sum(-1).tolist()
        for k, (label, count, mass, size, rank, shares) in enumerate(
            zip(*numbers, *used, strict=True)
        ):
            tensors = self.mean[k], self.factor[k, :rank], self.remainder[k], self.sketch[k]
            own = Parts(*(t[k, :shares] for t in parts)), self.probes[probes.get(label, slice(0))]
            found[label] = Summary(count, mass, size, *tensors, *own)
        return found

    def _take(self, summaries: Iterable[tuple[int, Summary]], cuts: Cuts, quota: int) -> None:
        found = self._split()
        cuts.add(self.cut, self._levels().nanmedian())
        for label, own in summaries:
            if label in found:
                own = _noted(cuts, *join(found[label], own, self.rank, quota))
            found[label] = own
        if not found:
            return
        count, mass, size, *tensors, sketches, parts, probes = zip(*found.values(), strict=True)
        mean, factor, remainder = map(stacked, tensors)
        if not (mean.norm() ** 2 + factor.norm() ** 2 + remainder.sum()).isfinite():
            raise ValueError(
                "These features are too large beside the earlier ones to be squared. Give all of "
                "them in the same units."
            )
        self.classes, self.count = map(self.count.new_tensor, (list(found), count))
        self.mass, self.size = mean.new_tensor(mass), mean.new_tensor(size).clamp_min(1)
        self.mean, self.factor, self.remainder = mean, factor, remainder
        self.sketch = torch.stack([sketch.cpu() for sketch in sketches]).to(mean.device)
        levels = self._levels()
        self.cut = trimmed(symmetric(cuts.total(levels)), remainder, levels)
        self._hold(_PARTS, map(stacked, zip(*parts, strict=True)))
        kept = [own[: self.quota()] for own in probes]
        self.probes = torch.cat(kept)
        self.probe_classes = self.classes.repeat_interleave(
            self.count.new_tensor(list(map(len, kept)))
        )

    def _hold(self, names: Iterable[str], tensors: Iterable[Any]) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            setattr(self, name, tensor)


def _noted(cuts: Cuts, own: Summary, rest: Tensor) -> Summary:
    if len(rest):
        cuts.add(rest.mT @ rest, levels_of(own.factor, own.remainder, own.size))
    return own


def symmetric(matrix: Tensor) -> Tensor:
    return matrix.tril() + matrix.tril(-1).mT
