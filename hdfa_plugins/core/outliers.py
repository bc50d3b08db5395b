"""A guard that finds samples which no class could have given, such as rows of a fill value."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from hdfa_plugins._support.devices import queues_copies, sent
from hdfa_plugins.core.preprocessing import WIDE, FeatureTransform, typical_deviation
from hdfa_plugins.core.statistics import ClassStatistics

REFERENCE_SAMPLES = 1024  # of a call, which fit the transform and the threshold
# The threshold, in a column's typical deviations. That is 34 standard deviations of a Gaussian.
_DEVIATIONS = 50.0
_TRANSFORMED = 25.0  # the least after the Tukey or asinh transform, which bring outliers nearer
_FEW_VALUES = 8  # With fewer than this, a column's scale is so unsure that its threshold grows.
_MINORITY = 0.2  # If a greater share of a class lies apart, it is a subcluster and no outlier.
_PEAK = 5.0  # typical deviations: a row's largest, among some hundreds of Gaussian columns
_SAME_UNIT = 10.0  # times the median column's scale. A wider column may be in another unit.
_HEAVIEST_TAIL = 200  # thresholds. Heavy tails stay within this even before their transform.
IMPOSSIBLE = 1e5  # thresholds. Nothing that far from the rest can share float32 sums with it.


class OutlierThreshold(NamedTuple):
    """How far a prepared feature may lie from all the data, or from its class, in each column."""

    centre: Tensor  # (d,)
    radius: Tensor  # (d,)

    @classmethod
    def of(
        cls, x: Tensor, transform: FeatureTransform, known: ClassStatistics | None = None
    ) -> Self:
        """From a call's (N, d) prepared samples, and the classes that are `known` already."""
        centre = x.median(0).values
        values = (x != centre).sum(0)
        typical = typical_deviation(x - centre).masked_fill(values < 3, torch.nan)
        scale = typical * (1 + (_FEW_VALUES / values) ** 3)
        if known is not None and len(known):
            centre, within, between, *_ = known.by_column()
            spread = (within + between).sqrt() * (1 + (_FEW_VALUES / known.size.sum()) ** 3)
            scale = spread.fmax(typical).where(spread > 0, scale)
        if x.shape[1] >= WIDE:
            # Most of a network's units may be nearly silent, and any may fire as others do.
            usual, peak = scale.nanmedian(), (x - centre).abs().amax(1).median()
            scale = scale.maximum((peak / _PEAK).clamp(usual, _SAME_UNIT * usual))
        # A column that has hardly varied may be a rare flag, or as large as any other.
        widest = scale.nan_to_num(0).max()
        unknown = widest.maximum(2 / _DEVIATIONS / transform.unit).where(widest > 0, torch.inf)
        scale = scale.where(~scale.isnan(), unknown)
        radius = scale * torch.where(transform.tukey, _TRANSFORMED, _DEVIATIONS)
        if len(transform.asinh):
            linear_range = transform.asinh[1] / transform.unit
            shortened = (radius / linear_range).log1p() * linear_range
            radius = shortened.maximum(scale * _TRANSFORMED).where(linear_range > 0, radius)
        return cls(centre, radius)

    def distances(self, x: Tensor, centre: Tensor | None = None) -> Tensor:
        """How many thresholds each row lies from `centre`, or from the middle of all the data."""
        return ((x - (self.centre if centre is None else centre)) / self.radius).abs().amax(1)

    def outliers(self, x: Tensor, mean: Tensor | None) -> Tensor:
        """Which of one class's (N, d) samples lie far from all data and from the class's others.

        `mean` is the class's, if the class is known already.
        """
        from_all = self.distances(x)
        if len(x) > 2:
            mean = x.median(0).values
        from_class = self.distances(x, x[from_all.argmin()] if mean is None else mean)
        distances = from_all.minimum(from_class)
        are_few = (distances > 1).sum() <= max(1, _MINORITY * len(x))
        return distances > (1 if are_few else IMPOSSIBLE)


def robust_transform(x: Tensor, labels: Tensor, nonlinear: bool) -> tuple[FeatureTransform, Tensor]:
    """A transform that is fitted to (N, d) samples without their outliers, and those samples."""
    transform = FeatureTransform(x.shape[1]).to(x.device, non_blocking=queues_copies(x.device))
    prepared = x.to(transform.centre.dtype)
    # Heavy tails look like outliers until they are transformed, so at first only the worst rows go.
    for limit in (_HEAVIEST_TAIL, 1):
        distances = OutlierThreshold.of(prepared, transform).distances(prepared)
        kept = (distances <= limit).cpu().nonzero()[:, 0]
        if limit == 1 and len(kept) == len(x):
            break
        x, labels = (x[sent(kept, x.device)], labels[kept]) if len(kept) else (x, labels)
        transform = FeatureTransform(x.shape[1]).to(x.device, non_blocking=queues_copies(x.device))
        transform.fit(x, labels, nonlinear, soft=False)
        prepared = transform.prepare(x)
    return transform, x
