"""Stage 2: what is remembered of the classes, and the moments that an estimator reads of it."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hdfa_plugins._support.devices import in_float64, like, sent
from hdfa_plugins._support.messages import require_covariance_memory
from hdfa_plugins._support.modules import StoredModule, rows_of
from hdfa_plugins.core.batched import column, padded_places, places_by_class
from hdfa_plugins.core.preprocessing import ColumnStatistics
from hdfa_plugins.core.subclusters import Subclusters
from hdfa_plugins.core.summaries import (
    SKETCH,
    Block,
    Counts,
    Place,
    ResidualPool,
    Summariser,
    Summary,
    gathered,
    rescaled_pool,
    variance_levels,
)

_MOST_FACTOR_NUMBERS = 2**16  # of one class, so that 1,000 classes take at most 262 MB
# Principal axes are found in float64 up to this width. Wider features are a network's, whose
# variances float32 resolves, in half of the time.
_MOST_IN_FLOAT64 = 1024
_SUBCLUSTERS = tuple(f"subcluster_{name}" for name in Subclusters._fields)
_OF_EACH_CLASS = ("classes", "count", "weight", "size", "mean", "factor", "residual", "sketch")


class Moments(NamedTuple):
    """The classes' means and covariances, on the principal axes of their shared covariance.

    A class's sample covariance is about factorᵀ factor + diag(residual). Leading dimensions are
    episodes, and may be absent.
    """

    count: Tensor  # type: ignore[assignment]  # (..., C, 1)
    mean: Tensor  # (..., C, d)
    factor: Tensor  # (..., C, r, d), leading directions first
    residual: Tensor  # (..., C, d)
    spectrum: Tensor  # (d,): the shared covariance's variance along each axis
    basis: Tensor | None = None  # (d, d): those axes as columns, where they change over time
    # Only the pretrained estimator reads the others.
    shared_from: Literal["classes", "base", "nothing"] = "base"  # whose covariance `spectrum` is
    origin: Tensor | None = None  # (..., 1, d): where a feature of zeros lies, if not at zero
    subclusters: Subclusters | None = None  # if any class has several
    predicted: Tensor | None = None  # (..., C, 1): 1 where a mean comes from attributes

    @classmethod
    def from_samples(
        cls, samples: Tensor, spectrum: Tensor, mask: Tensor | None = None
    ) -> "Moments":
        """From (..., C, shots, d) samples; `mask` (..., C, shots) marks those that are real."""
        count, mean, deviations = centred(samples, mask)
        factor = deviations * (count - 1).clamp_min(1).rsqrt()[..., None]
        if samples.shape[-2] == 1:
            factor = factor[..., :0, :]
        return cls(count, mean, factor, torch.zeros_like(mean), spectrum)

    def with_samples(self, samples: Tensor, mask: Tensor) -> "Moments":
        """The classes of these samples, on the same axes and with the same shared covariance."""
        return self._with_classes(*self.from_samples(samples, self.spectrum, mask)[:4])

    def select(self, index: Tensor) -> "Moments":
        """The classes at `index`, of any shape, from moments without leading dimensions."""
        return self._with_classes(*(field[index] for field in self[:4]))

    def _with_classes(self, *fields: Tensor) -> "Moments":
        return Moments._make((*fields, *self[4:]))._replace(subclusters=None)


class ClassStatistics(StoredModule):
    """A summary of each class, whose size does not grow with the number of its samples.

    A class's scatter is kept as its `rank` leading directions. What those leave out is kept only as
    a sum over all classes. Tensors are replaced, never changed in place, so `copy` is cheap.

    About `calibration_budget` samples in all wait here, shared evenly among the classes, until they
    have set the unknown score's threshold. After that, only their `scores` stay.
    """

    classes: Tensor  # (C,) ids
    count: Tensor  # (C,), like the next two. `summaries.Counts` explains each.
    weight: Tensor
    size: Tensor
    mean: Tensor  # (C, d)
    factor: Tensor  # (C, r, d): the scatter is about factorᵀ factor
    residual: Tensor  # (C,): the trace of the scatter that the factor leaves out
    pooled_residual: Tensor  # (d, d): the sum of those scatters
    sketch: Tensor  # (C, SKETCH): hashes of samples, by which a repeated one is known
    calibration: Tensor  # (P, 1 + d): a sample's weight in the scatter, and its deviation
    calibration_classes: Tensor  # (P,) ids
    scores: Tensor  # (S, 2): a calibration sample's unknown score, and what it counts for
    score_classes: Tensor  # (S,) ids

    def __init__(self, dim: int, rank: int, calibration_budget: int = 0) -> None:
        super().__init__()
        require_covariance_memory(dim)
        self.rank = max(1, min(rank, dim, _MOST_FACTOR_NUMBERS // dim))
        self.calibration_budget = calibration_budget
        for name in ("classes", "count", "calibration_classes", "score_classes"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.long))
        self.register_buffer("sketch", torch.zeros(0, SKETCH, dtype=torch.int32))
        shapes = {"weight": (), "size": (), "residual": (), "mean": (dim,), "factor": (0, dim)}
        shapes |= dict(zip(_SUBCLUSTERS, [(0,), (0, dim), (0, 0, dim), (0,)], strict=True))
        for name, shape in (shapes | {"calibration": (1 + dim,), "scores": (2,)}).items():
            self.register_buffer(name, torch.zeros(0, *shape))
        self.register_buffer("pooled_residual", torch.zeros(dim, dim))

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def subclusters(self) -> Subclusters:
        return Subclusters(*(getattr(self, name) for name in _SUBCLUSTERS))

    def set_subclusters(self, subclusters: Subclusters) -> None:
        for name, tensor in zip(_SUBCLUSTERS, subclusters, strict=True):
            setattr(self, name, tensor)

    def empty(self) -> Self:
        return type(self)(self.mean.shape[1], self.rank, self.calibration_budget).to(self.mean)

    def copy(self, into: Self | None = None) -> Self:
        copied = self.empty() if into is None else into
        for name, tensor in self.named_buffers(remove_duplicate=False):
            setattr(copied, name, tensor)
        return copied

    def rows_of(self, labels: Tensor) -> Tensor:
        return rows_of(self.classes, labels)

    def quota(self, classes: int = 1) -> int:
        """The calibration samples or scores that a class may keep, among at least so many."""
        return math.ceil(self.calibration_budget / max(classes, len(self)))

    def drop_calibration_samples(self) -> None:
        self.calibration = self.calibration[:0].clone()
        self.calibration_classes = self.calibration_classes[:0].clone()

    def pooled(self) -> Tensor:
        """The scatter (d, d) within all classes, added up from those that are there now."""
        flat = self.factor.flatten(0, 1)
        return self.pooled_residual.addmm(flat.mT, flat)

    def by_column(self) -> ColumnStatistics:
        centre, dof = self.mean.mean(0), (self.size - 1).sum()
        scatter = self.pooled_residual.diagonal() + self.factor.norm(dim=(0, 1)) ** 2
        within, between = (
            scatter.clamp_min(0) / dof.clamp_min(1),
            (self.mean - centre).square().mean(0),
        )
        return ColumnStatistics(centre, within, between, dof, len(self))

    @torch.no_grad()
    def add(self, blocks: Iterable[Block], classes: int = 1) -> None:
        """Take in blocks of about that many `classes`. Nothing is kept until all have been read."""
        summariser, found = self._summariser(classes), dict[int, Place]()
        self._take(summariser.summaries(blocks, known=found), summariser, found)

    @torch.no_grad()
    def merge(self, other: Self) -> None:
        """Take in statistics that were gathered apart."""
        if len(self):
            summariser = self._summariser(len(other))
            self._take(other._summary(summariser.pool), summariser, {})
        else:
            other.copy(self)

    @torch.no_grad()
    def remove(self, ids: Tensor) -> None:
        """Forget classes. That is exact for those whose factor holds all their scatter.

        The others take their share of the pooled residual with them, by trace.
        """
        stays = ~torch.isin(self.classes, ids)
        for name in (*_OF_EACH_CLASS, *_SUBCLUSTERS):
            setattr(self, name, getattr(self, name)[stays])
        used = int((self.subclusters.share > 0).any(0).sum())
        self.set_subclusters(Subclusters(*(t[:, :used].contiguous() for t in self.subclusters)))
        self.pooled_residual = rescaled_pool(self.pooled_residual, self.residual, self._levels())
        stays = ~torch.isin(self.calibration_classes, ids)
        self.calibration = self.calibration[stays]
        self.calibration_classes = self.calibration_classes[stays]
        stays = ~torch.isin(self.score_classes, ids)
        self.scores, self.score_classes = self.scores[stays], self.score_classes[stays]

    def mapped(self, matrix: Tensor) -> Self:
        """The statistics of the features x · matrix."""
        new, (weights, deviations) = self.copy(), self.calibration.tensor_split([1], 1)
        new.mean, new.factor = self.mean @ matrix, self.factor @ matrix
        new.calibration = torch.cat([weights, deviations @ matrix], 1)
        new.pooled_residual = symmetric(matrix.mT @ self.pooled_residual @ matrix)
        growth = new.pooled_residual.trace() / self.pooled_residual.trace().clamp_min(1e-30)
        new.residual = self.residual * growth
        new.set_subclusters(self.subclusters.mapped(matrix))
        return new

    def moments(
        self, centre: Tensor | float = 0.0, gain: Tensor | None = None, basis: Tensor | None = None
    ) -> Moments:
        """The moments of (x − centre) · gain, on the axes `basis` or else on the principal ones."""
        # Without a gain the features are in the ball, where a coarser floor does no harm.
        floor = 1e-4 if gain is None else 1e-10
        gain, dof = self.mean.new_ones(self.mean.shape[1]) if gain is None else gain, self.size - 1
        shared = self.pooled().mul_(gain).mul_(gain[:, None]).div_(dof.sum().clamp_min(1))
        if basis is None:
            spectrum, basis = principal_axes(shared, floor)
        else:
            spectrum = (shared @ basis).mul_(basis).sum(0).clamp_min(0) + floor / len(basis)
        rotation = gain[:, None] * basis
        mean, factor = (self.mean - centre) @ rotation, self.factor @ rotation
        # A class's residual is spread over the axes as the pooled residual is.
        pooled_residual = (spectrum * dof.sum() - factor.norm(dim=(0, 1)) ** 2).clamp_min(1e-12)
        share = self.residual / self.residual.sum().clamp_min(1e-30)
        dof = dof.clamp_min(1)[:, None]
        factor *= dof.rsqrt()[..., None]
        residual = share[:, None] * pooled_residual / dof
        moments = Moments(self.size[:, None], mean, factor, residual, spectrum, basis, "classes")
        if self.subclusters.share.shape[1] > 1:
            return moments._replace(subclusters=self.subclusters.mapped(rotation))
        return moments

    def _summariser(self, arriving: int) -> Summariser:
        return Summariser(self.rank, self.quota(arriving), ResidualPool(self.pooled_residual))

    def _levels(self) -> Tensor:
        return variance_levels(self.factor, self.residual, self.size)

    def _summary(self, pool: ResidualPool) -> Iterator[Summary]:
        """Yield the summary of all classes, if there are any, and put their residual in `pool`."""
        if not len(self):
            return
        pool.add(self.pooled_residual, float(self._levels().nanmedian()))
        used = self.factor.any(-1).sum(-1), (self.subclusters.share > 0).sum(-1)
        fields = self.classes, self.count, self.weight, self.size, self.sketch, *used
        label, count, weight, size, sketch, rank, subclusters = (t.cpu().numpy() for t in fields)
        owners = self.rows_of(self.calibration_classes).cpu().numpy()
        places, present = places_by_class(owners, len(self))
        calibration = self.calibration[places] * column(present, self.mean)
        weight, size = weight.astype(float), size.astype(float)
        counts = Counts(label, count, weight, size, sketch, rank, subclusters, present.sum(1))
        yield Summary(counts, self.mean, self.factor, self.residual, calibration, self.subclusters)

    def _take(
        self, summaries: Iterable[Summary], summariser: Summariser, found: dict[int, Place]
    ) -> None:
        """Join the summaries to this one's classes. `found` follows where each class stands."""
        for summary in chain(self._summary(summariser.pool), summaries):
            new = summary.places()
            pairs = [(found[label], place) for label, place in new.items() if label in found]
            found |= new
            for joined in summariser.joined(pairs):
                found |= joined.places()
        if not found:
            return
        counts, mean, factor, residual, calibration, subclusters = gathered(list(found.values()))
        if not (mean.norm() ** 2 + factor.norm() ** 2 + residual.sum()).isfinite():
            raise ValueError(
                "These features are too large beside the earlier ones to be squared. Give all of "
                "them in the same units."
            )
        of_host = {"classes": counts.label, "count": counts.count, "weight": counts.weight}
        for name, values in (
            of_host | {"size": counts.size.clip(1), "sketch": counts.sketch}
        ).items():
            setattr(self, name, like(torch.tensor(values, device="cpu"), getattr(self, name)))
        self.mean, self.factor, self.residual = mean, factor, residual
        levels = self._levels()
        pooled_residual = symmetric(summariser.pool.total(levels))
        self.pooled_residual = rescaled_pool(pooled_residual, residual, levels)
        self.set_subclusters(subclusters)
        kept = padded_places(counts.calibration.clip(max=self.quota()))[1]
        rows, places = sent(np.stack(kept.nonzero()), mean.device)
        self.calibration, self.calibration_classes = calibration[rows, places], self.classes[rows]


def centred(samples: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The count (..., 1), mean (..., d) and deviations of each class's (..., n, d) samples.

    Deviations are zero where `mask` (..., n) is False.
    """
    if mask is None:
        mean = samples.mean(-2)
        return torch.full_like(mean[..., :1], samples.shape[-2]), mean, samples - mean.unsqueeze(-2)
    weight = mask[..., None].to(samples)
    count = weight.sum(-2)
    mean = (samples * weight).sum(-2) / count
    return count, mean, (samples - mean.unsqueeze(-2)) * weight


def within_classes(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The class means (C, d) of (N, d) features, and each feature's deviation from its class's."""
    rows, counts = labels.to(x.device).unique(return_inverse=True, return_counts=True)[1:]
    means = x.new_zeros(len(counts), x.shape[1]).index_add(0, rows, x) / counts[:, None]
    return means, x - means[rows]


def by_label(labels: Tensor) -> dict[int, Tensor]:
    """The rows of each class, in order of class id."""
    ids, sizes = labels.unique(return_counts=True)
    return dict(zip(ids.tolist(), labels.argsort(stable=True).split(sizes.tolist()), strict=True))


def shuffled_places(counts: Tensor, width: int) -> Tensor:
    """For (..., 1) counts, (..., width): the places below each in random order, then the others."""
    padding = torch.arange(width, device=counts.device) >= counts
    return (torch.rand(padding.shape, device=counts.device) + padding).argsort(-1)


def principal_axes(covariance: Tensor, floor: float = 1e-4) -> tuple[Tensor, Tensor]:
    """Variances, largest first, and axes as columns. `floor` is spread over the variances."""
    is_wide = len(covariance) > _MOST_IN_FLOAT64
    values, vectors = torch.linalg.eigh(covariance if is_wide else in_float64(covariance))
    spectrum = values.flip(0).clamp_min(0) + floor / len(values)
    return like(spectrum, covariance), like(vectors.flip(1), covariance).contiguous()


def symmetric(matrix: Tensor) -> Tensor:
    """The matrix with its lower triangle mirrored, which is the part that a file holds."""
    rows = torch.arange(len(matrix), device=matrix.device)
    return matrix.where(rows[:, None] >= rows, matrix.mT)
