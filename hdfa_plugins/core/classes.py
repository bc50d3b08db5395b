"""What is remembered of all classes. None of it grows with the number of samples."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor

from hdfa_plugins._support.messages import require_covariance_memory
from hdfa_plugins._support.modules import GrowingModule, rows_of
from hdfa_plugins.core.copies import SKETCH
from hdfa_plugins.core.cuts import Cuts, levels_of, trimmed
from hdfa_plugins.core.moments import Moments, principal_axes
from hdfa_plugins.core.parts import Parts
from hdfa_plugins.core.ragged import column, padded_places, places_by_class
from hdfa_plugins.core.summarising import Block, Summariser
from hdfa_plugins.core.summary import Summary, Tally, picked

# A class's factor holds at most this many numbers: 1,000 classes then take 262 MB.
_FACTOR_BUDGET = 2**16
_PARTS = tuple(f"part_{name}" for name in Parts._fields)
_PER_CLASS = ("classes", "count", "mass", "size", "mean", "factor", "remainder", "sketch", *_PARTS)


class ClassStatistics(GrowingModule):
    """The classes' summaries, padded with zeros, and what all their factors leave out.

    About `probes` samples in all, shared evenly among the classes, wait here to check the unknown
    score's threshold. Once they have, only their `scores` stay.

    Tensors are replaced, never changed in place, so `copy` is cheap.
    """

    classes: Tensor  # (C,) ids
    count: Tensor  # (C,), like the next two. `Tally` explains each.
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
        summariser = Summariser(self.rank, self.quota(classes), Cuts(self.cut))
        self._take(summariser.summaries(blocks), summariser)

    @torch.no_grad()
    def merge(self, other: Self) -> None:
        """Take in statistics that were gathered apart."""
        if len(self):
            summariser = Summariser(self.rank, self.quota(len(other)), Cuts(self.cut))
            self._take(other._summary(summariser.cuts), summariser)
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
        parts = self.parts.mapped(turn) if self._has_parts() else None
        return Moments(
            self.size[:, None], mean, factor, residual, spectrum, basis, "classes", parts=parts
        )

    def _has_parts(self) -> bool:
        return self.parts.share.shape[1] > 1 and bool(self.parts.share[:, 1:].any())

    def _levels(self) -> Tensor:
        return levels_of(self.factor, self.remainder, self.size)

    def _summary(self, cuts: Cuts) -> Iterator[Summary]:
        """That of all classes, if there are any. `cuts` takes what their factors leave out."""
        if not len(self):
            return
        cuts.add(self.cut, float(self._levels().nanmedian()))
        used = self.factor.any(-1).sum(-1), (self.parts.share > 0).sum(-1)
        fields = self.classes, self.count, self.mass, self.size, self.sketch, *used
        label, count, mass, size, *others = (t.cpu().numpy() for t in fields)
        owners = self.rows_of(self.probe_classes).cpu().numpy()
        places, present = places_by_class(owners, len(self))
        probes, held = self.probes[places] * column(present, self.mean), present.sum(1)
        tally = Tally(label, count, mass.astype(float), size.astype(float), *others, held)  # type: ignore[call-arg]
        yield Summary(tally, self.mean, self.factor, self.remainder, probes, self.parts)

    def _take(self, summaries: Iterable[Summary], summariser: Summariser) -> None:
        found: dict[int, tuple[Summary, int]] = {}
        for summary in chain(self._summary(summariser.cuts), summaries):
            new = summary.places()
            pairs = [(found[label], place) for label, place in new.items() if label in found]
            found |= new
            for both in summariser.joined(pairs):
                found |= both.places()
        if not found:
            return
        tally, mean, factor, remainder, probes, parts = picked(list(found.values()))
        if not (mean.norm() ** 2 + factor.norm() ** 2 + remainder.sum()).isfinite():
            raise ValueError(
                "These features are too large beside the earlier ones to be squared. Give all of "
                "them in the same units."
            )
        self.classes, self.count = map(self.count.new_tensor, (tally.label, tally.count))
        self.mass, self.size = mean.new_tensor(tally.mass), mean.new_tensor(tally.size.clip(1))
        self.mean, self.factor, self.remainder = mean, factor, remainder
        self.sketch, levels = self.sketch.new_tensor(tally.sketch), self._levels()
        self.cut = trimmed(symmetric(summariser.cuts.total(levels)), remainder, levels)
        self._hold(_PARTS, parts)
        rows, places = padded_places(tally.probes.clip(max=self.quota()))[1].nonzero()
        self.probes, self.probe_classes = probes[rows, places], self.classes[rows]

    def _hold(self, names: Iterable[str], tensors: Iterable[Any]) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            setattr(self, name, tensor)


def symmetric(matrix: Tensor) -> Tensor:
    return matrix.tril() + matrix.tril(-1).mT
