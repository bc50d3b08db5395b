"""Means and deviations of classes, and the form in which the estimator reads them."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.devices import in_float64, like
from hdfa_plugins.core.parts import Parts


def centred(samples: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The count (..., 1), mean (..., d) and deviations of each class's (..., n, d) samples.

    All class statistics start here. Deviations are zero where `mask` (..., n) is False.
    """
    if mask is None:
        mean = samples.mean(-2)
        return torch.full_like(mean[..., :1], samples.shape[-2]), mean, samples - mean.unsqueeze(-2)
    weight = mask[..., None].to(samples)
    count = weight.sum(-2)
    mean = (samples * weight).sum(-2) / count
    return count, mean, (samples - mean.unsqueeze(-2)) * weight


def shuffled_places(counts: Tensor, width: int) -> Tensor:
    """For (..., 1) counts, (..., width): the places below each in random order, then the others."""
    padding = torch.arange(width, device=counts.device) >= counts
    return (torch.rand(padding.shape, device=counts.device) + padding).argsort(-1)


def by_label(labels: Tensor) -> dict[int, Tensor]:
    """The rows of each class, in order of class id."""
    ids, sizes = labels.unique(return_counts=True)
    return dict(zip(ids.tolist(), labels.argsort(stable=True).split(sizes.tolist()), strict=True))


def within_classes(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The class means (C, d) of (N, d) features, and each one's deviation from its class's."""
    rows, counts = labels.to(x.device).unique(return_inverse=True, return_counts=True)[1:]
    means = x.new_zeros(len(counts), x.shape[1]).index_add(0, rows, x) / counts[:, None]
    return means, x - means[rows]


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
    # The shipped estimator also reads these.
    shared_from: Literal["classes", "base", "nothing"] = "base"  # whose covariance `spectrum` is
    origin: Tensor | None = None  # (..., 1, d): where a feature of zeros lies, if not at zero
    parts: Parts | None = None  # where a class has several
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

    def from_own(self, samples: Tensor, mask: Tensor) -> "Moments":
        """The classes of these samples, on the same axes and with the same shared covariance."""
        count, mean, factor, residual, *_ = self.from_samples(samples, self.spectrum, mask)
        return self._replace(count=count, mean=mean, factor=factor, residual=residual, parts=None)

    def select(self, index: Tensor) -> "Moments":
        """The classes at `index`, of any shape, from moments without batch dimensions."""
        count, mean, factor, residual = (part[index] for part in self[:4])
        return self._replace(count=count, mean=mean, factor=factor, residual=residual, parts=None)


def principal_axes(covariance: Tensor, floor: float = 1e-4) -> tuple[Tensor, Tensor]:
    """Variances, largest first, and axes as columns. `floor` is spread over the variances."""
    values, vectors = torch.linalg.eigh(in_float64(covariance))
    spectrum = values.flip(0).clamp_min(0) + floor / len(values)
    return like(spectrum, covariance), like(vectors.flip(1), covariance).contiguous()
