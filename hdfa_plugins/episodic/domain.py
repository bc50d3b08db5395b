"""Noticing that a support set is from another domain than the one that a learner was fitted on."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.core.statistics import centred
from hdfa_plugins.episodic.base_classes import BaseMetric
from hdfa_plugins.geometry.numerics import dot

# All were chosen on validation classes, and on other data sets' training samples.
# A support's alignment, as a share of the usual one, that gets no trust and that gets full trust.
_NO_TRUST = 0.3
_FULL_TRUST = 0.6
_LEAST_ALIGNMENT = 0.06  # If the usual one is below this, it is too noisy to judge by.
# In five ways, an offset may exceed the usual one by this much, or by so many of its standard
# deviations if that is more. Trust is gone at twice that.
_OFFSET = 0.06
_DEVIATIONS = 2.5


class Domain(NamedTuple):
    trust: Tensor  # (..., 1, 1): from 0 to 1, in what the base classes have taught
    centre: Tensor  # (..., 1, d): to take off whitened features


class DomainShift(StoredModule):
    """Compares two measures of a support set with their means over the validation episodes.

    The *alignment* is how much more than by chance its classes differ along the directions in which
    the base classes do. The *offset* is the cosine between samples of different classes, which is
    about 0 around the right centre. Where either is unusual, the base classes' means may mislead.
    So may their covariance: wording that varies within an intent tells types of question apart.
    """

    usual: Tensor  # (3,): the alignment, the offset and its deviation. It is empty before `fit`.

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("usual", torch.zeros(0))

    def fit(self, metric: BaseMetric, supports: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        """From batches of validation supports, each with its mask."""
        found = []
        for support, mask in supports:
            alignment, offset, _ = _measures(metric, support, mask)
            scaled = offset / _uncertainty(support.shape[-3])
            found.append(torch.cat([alignment, offset, scaled], -1).view(-1, 3))
        every = torch.cat(found)
        self.usual = torch.cat([every[:, :2].mean(0), every[:, 2:].std(0, correction=0)])

    def forward(self, metric: BaseMetric, support: Tensor, mask: Tensor | None) -> Domain | None:
        """Of (..., ways, shots, d) features. None where there is nothing to judge by."""
        if not len(self.usual) or (ways := support.shape[-3]) < 2:
            return None
        alignment, offset, centre = _measures(metric, support, mask)
        usual_alignment, usual_offset, deviation = self.usual
        aligned = (alignment / usual_alignment - _NO_TRUST) / (_FULL_TRUST - _NO_TRUST)
        aligned = aligned.where(usual_alignment > _LEAST_ALIGNMENT, 1)
        tolerance = (_DEVIATIONS * deviation).clamp_min(_OFFSET) * _uncertainty(ways)
        off_centre = ((offset - usual_offset) / tolerance - 1).clamp(0, 1)
        return Domain(aligned.clamp(0, 1).minimum(1 - off_centre), off_centre * centre)


def _measures(metric: BaseMetric, support: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
    """The alignment and the offset (..., 1, 1), and the centre (..., 1, d) that the classes share.

    The first two are means over pairs of samples from different classes, whatever their shots.
    """
    count, means, deviations = centred(metric.rotate(support) * metric.gain, mask)
    ways, middle = means.shape[-2], means.mean(-2, keepdim=True)
    between = (means - middle) / (ways - 1) ** 0.5
    within = (deviations * (ways * count[..., None]).rsqrt()).flatten(-3, -2)
    differences, emphasis = torch.cat([between, within], -2), metric.emphasis()
    spread, along = _total(differences.square()) + 1e-12, differences @ metric.axes
    alignment = _total(along @ emphasis * along) / spread - emphasis.trace() / means.shape[-1]
    # This much of the middle's squared length is not the chance of so few classes.
    shared = dot(middle, middle) - _total(between.square()) / ways
    centre = middle * shared.relu() / (dot(middle, middle) + 1e-12)
    return alignment, shared / (shared.relu() + spread), centre


def _uncertainty(ways: int) -> float:
    """Of an offset, against that of five ways. It is a mean over the pairs of classes."""
    return max(1, 20 / (ways * (ways - 1))) ** 0.5


def _total(values: Tensor) -> Tensor:
    return values.sum((-2, -1), keepdim=True)
