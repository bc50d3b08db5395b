"""Class statistics, gathered in a stream and carried through feature drift."""

from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.limits import require_covariance_memory
from hdfa_plugins._support.modules import GrowingModule, rows_of

# A class's factor holds at most this many numbers: 1,000 classes then take 262 MB.
_FACTOR_BUDGET = 2**16
_ROWS_PER_MERGE = 512
_DRIFT_RIDGE = 0.3


def centred(samples: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The count (..., 1), mean (..., d) and deviations of each class's (..., n, d) samples.

    All class statistics start here. Deviations are zero where `mask` (..., n) is False.
    """
    weight = torch.ones_like(samples[..., :1]) if mask is None else mask[..., None].to(samples)
    count = weight.sum(-2)
    mean = (samples * weight).sum(-2) / count
    return count, mean, (samples - mean.unsqueeze(-2)) * weight


def by_label(labels: Tensor) -> dict[int, Tensor]:
    """The rows of each class, in order of class id."""
    ids, sizes = labels.unique(return_counts=True)
    return dict(zip(ids.tolist(), labels.argsort(stable=True).split(sizes.tolist()), strict=True))


def within_classes(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The class means (C, d) of (N, d) features, and their deviations (N, d) class by class."""
    _, means, deviations = zip(*(centred(x[r]) for r in by_label(labels).values()), strict=True)
    return torch.stack(means), torch.cat(deviations)


class Moments(NamedTuple):
    """What the estimator reads, on the principal axes of the shared covariance.

    A class's own sample covariance is about factorᵀ factor + diag(residual).
    """

    count: Tensor  # type: ignore[assignment]  # (..., C, 1)
    mean: Tensor  # (..., C, d)
    factor: Tensor  # (..., C, r, d), leading directions first
    residual: Tensor  # (..., C, d)
    spectrum: Tensor  # (d,): the shared covariance's variance along each axis
    basis: Tensor | None = None  # (d, d): those axes as columns, where they change over time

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

    def select(self, index: Tensor) -> "Moments":
        """The classes at `index`, of any shape, from moments without batch dimensions."""
        count, mean, factor, residual = (part[index] for part in self[:4])
        return Moments(count, mean, factor, residual, self.spectrum, self.basis)


class ClassStatistics(GrowingModule):
    """Per class: a count, a mean, and the scatter's leading directions and remaining trace.

    The scatter pooled over classes is kept in full. No part grows with the number of samples.
    """

    classes: Tensor
    count: Tensor
    mean: Tensor
    factor: Tensor
    remainder: Tensor
    pooled: Tensor

    def __init__(self, dim: int, rank: int) -> None:
        super().__init__()
        require_covariance_memory(dim)
        rank = max(1, min(rank, dim, _FACTOR_BUDGET // dim))
        self.register_buffer("classes", torch.zeros(0, dtype=torch.long))
        self.register_buffer("count", torch.zeros(0, dtype=torch.long))
        self.register_buffer("mean", torch.zeros(0, dim))
        self.register_buffer("factor", torch.zeros(0, rank, dim))
        self.register_buffer("remainder", torch.zeros(0))
        self.register_buffer("pooled", torch.zeros(dim, dim))

    def __len__(self) -> int:
        return len(self.classes)

    def reserve(self, labels: Tensor) -> None:
        """Make rows for the classes among `labels` that have none."""
        ids = labels.unique()
        new = ids[~torch.isin(ids, self.classes)]
        if len(new):
            self.classes = torch.cat([self.classes, new])
            for name in ("count", "mean", "factor", "remainder"):
                old = getattr(self, name)
                setattr(self, name, torch.cat([old, old.new_zeros(len(new), *old.shape[1:])]))

    def rows_of(self, labels: Tensor) -> Tensor:
        return rows_of(self.classes, labels)

    @torch.no_grad()
    def add(self, label: int, features: Tensor) -> None:
        """Take in (N, d) features of one class. Few large calls lose least to truncation."""
        ids = self.classes.new_tensor([label])
        self.reserve(ids)
        for block in features.split(_ROWS_PER_MERGE):
            _, mean, deviations = centred(block)
            self.pooled.addmm_(deviations.mT, deviations)
            self._merge(int(self.rows_of(ids)), len(block), mean, deviations)

    @torch.no_grad()
    def merge(self, other: "ClassStatistics") -> None:
        """Take in statistics that were gathered apart, from other samples."""
        self.reserve(other.classes)
        self.pooled += other.pooled
        for source, row in enumerate(self.rows_of(other.classes).tolist()):
            if not other.count[source]:
                continue
            self._merge(row, int(other.count[source]), other.mean[source], other.factor[source])
            self.remainder[row] += other.remainder[source]

    def _merge(self, row: int, count: int, mean: Tensor, scatter: Tensor) -> None:
        """Chan's update on scatter factors, truncated back to the leading directions."""
        before = int(self.count[row])
        step = mean - self.mean[row]
        if before:
            between = step * (before * count / (before + count)) ** 0.5
            self.pooled.addr_(between, between)
            scatter = torch.cat([self.factor[row], scatter, between[None]])
        rank = min(self.factor.shape[1], len(scatter))
        leading = torch.linalg.eigh((scatter @ scatter.mT).double()).eigenvectors[:, -rank:]
        kept = leading.flip(1).mT.to(scatter) @ scatter
        self.factor[row, :rank] = kept
        self.remainder[row] += (scatter.square().sum() - kept.square().sum()).clamp_min(0)
        self.mean[row] += step * (count / (before + count))
        self.count[row] += count

    @torch.no_grad()
    def follow_drift(self, before: Tensor, after: Tensor, labels: Tensor) -> None:
        """Move the statistics as the same samples' features moved, from `before` to `after`.

        A linear map, fitted within classes and shrunk toward the identity, carries the scatters.
        A class's mean follows its own samples, or the map where it has none.
        """
        ids = labels.unique()
        (old, source), (new, target) = (within_classes(x, labels) for x in (before, after))
        gram, identity = source.mT @ source, torch.eye(before.shape[1]).to(before)
        # Fewer samples than dimensions cannot pin the map down, so the ridge grows as they thin.
        ridge = _DRIFT_RIDGE * gram.trace() / min(before.shape) + 1e-6
        carry = identity + torch.linalg.solve(
            gram + ridge * identity, source.mT @ (target - source)
        )

        anchors = [x.mean(0).repeat(len(self), 1) for x in (before, after)]
        known = torch.isin(ids, self.classes)
        for anchor, means in zip(anchors, (old, new), strict=True):
            anchor[self.rows_of(ids[known])] = means[known]
        pooled = carry.mT @ self.pooled @ carry
        self.remainder *= pooled.trace() / self.pooled.trace().clamp_min(1e-12)
        self.mean = anchors[1] + (self.mean - anchors[0]) @ carry
        self.factor, self.pooled = self.factor @ carry, pooled

    def moments(self) -> Moments:
        freedom = (self.count - 1).clamp_min(0).to(self.mean)
        spectrum, basis = principal_axes(self.pooled / freedom.sum().clamp_min(1))
        factor = self.factor @ basis
        # What truncation cut off is spread over the axes as it is for all classes together.
        cut = (spectrum * freedom.sum() - factor.norm(dim=(0, 1)) ** 2).clamp_min(1e-12)
        freedom = freedom.clamp_min(1)[:, None]
        residual = self.remainder[:, None] / freedom * (cut / cut.sum())
        factor *= freedom.rsqrt()[..., None]
        return Moments(
            self.count[:, None].to(factor), self.mean @ basis, factor, residual, spectrum, basis
        )


def principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Variances, largest first, and axes as columns. No variance falls below a small floor."""
    values, vectors = torch.linalg.eigh(covariance.double())
    spectrum = values.flip(0).clamp_min(0) + 1e-4 / len(values)
    return spectrum.to(covariance), vectors.flip(1).to(covariance)
