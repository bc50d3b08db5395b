"""Finding samples that no class could have given, such as rows that hold a fill value."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from hdfa_plugins.core.classes import ClassStatistics
from hdfa_plugins.core.embedding import Embedding
from hdfa_plugins.core.taming import WIDE, typical_deviation

_REACH = 50.0  # typical deviations, or 34 standard deviations of a Gaussian
_FEW = 8  # With fewer values than this, a column's scale is so unsure that the reach grows.
_MINORITY = 0.2  # A greater share of a class that lies apart is another look of it.
_PEAK = 5.0  # typical deviations: a row's largest, among some hundreds of Gaussian columns
_ONE_UNIT = 10.0  # times the median column's scale. A wider column may be in another unit.
_WILDEST = 200  # reaches. Heavy tails stay within this even before their asinh transform.
REFERENCE = 1024  # samples, which fix the embedding and say what is an outlier
IMPOSSIBLE = 1e5  # reaches. Nothing that far from the rest can share float32 sums with it.


class Fence(NamedTuple):
    """How far a prepared feature may lie from its class, in each column."""

    centre: Tensor
    reach: Tensor

    @classmethod
    def of(cls, x: Tensor, embedding: Embedding, known: ClassStatistics | None = None) -> Self:
        """From a call's (N, d) prepared samples, and the classes `known` in that space."""
        centre = x.median(0).values
        values, typical = (x != centre).sum(0), typical_deviation(x - centre)
        typical = typical.masked_fill(values < 3, torch.nan)
        scale = typical * (1 + (_FEW / values) ** 3)
        if known is not None and len(known):
            centre, within, between = known.by_column()
            spread = (within + between).sqrt() * (1 + (_FEW / known.size.sum()) ** 3)
            scale = spread.fmax(typical).where(spread > 0, scale)
        if x.shape[1] >= WIDE:
            # Most of a network's units may be nearly silent, and any may fire as others do.
            usual, peak = scale.nanmedian(), (x - centre).abs().amax(1).median()
            scale = scale.maximum((peak / _PEAK).clamp(usual, _ONE_UNIT * usual))
        # A column that has hardly varied may be a rare flag, or as large as any other.
        widest = scale.nan_to_num(0).max()
        unknown = widest.maximum(2 / _REACH / embedding.unit).where(widest > 0, torch.inf)
        # A square root has already brought wild values nearer.
        return cls(centre, scale.where(~scale.isnan(), unknown) * _REACH / (1 + embedding.rooted))

    def beyond(self, x: Tensor, centre: Tensor | None = None) -> Tensor:
        """How many reaches each row lies from `centre`, or from the middle of all data."""
        return ((x - (self.centre if centre is None else centre)) / self.reach).abs().amax(1)

    def wild(self, x: Tensor, mean: Tensor | None) -> Tensor:
        """Which of one class's (N, d) samples lie far from all data and from the class's others.

        `mean` is the class's, if it is known.
        """
        outside = self.beyond(x)
        if len(x) > 2:
            mean = x.median(0).values
        apart = outside.minimum(self.beyond(x, x[outside.argmin()] if mean is None else mean))
        return apart > (1 if (apart > 1).sum() <= max(1, _MINORITY * len(x)) else IMPOSSIBLE)


def robust_embedding(x: Tensor, labels: Tensor, may_bend: bool) -> tuple[Embedding, Tensor]:
    """An embedding that is fixed on (N, d) samples without their outliers, and those samples."""
    embedding = Embedding(x.shape[1]).to(x.device)
    # Heavy tails look like outliers until they are transformed, so at first only the worst rows go.
    for reaches in (_WILDEST, 1):
        prepared = embedding.prepare(x)
        kept = (Fence.of(prepared, embedding).beyond(prepared) <= reaches).cpu().nonzero()[:, 0]
        if reaches == 1 and len(kept) == len(x):
            break
        x, labels = (x[kept], labels[kept]) if len(kept) else (x, labels)
        embedding = Embedding(x.shape[1]).to(x.device)
        embedding.fix(x, labels, may_bend, soft=False)
    return embedding, x
