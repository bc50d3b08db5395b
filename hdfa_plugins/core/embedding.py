"""From a backbone's features, of any scale, to tangent vectors of radius about 1."""

import math

import torch
from torch import Tensor

from hdfa_plugins._migrations.tensors import embedding_hook
from hdfa_plugins._support.devices import in_float64, like
from hdfa_plugins._support.modules import GrowingModule
from hdfa_plugins._support.torch_internals import is_traced
from hdfa_plugins.core.taming import WIDE, choose_bends, tame, typical_deviation

# The radius is bounded softly, so that features of different norms keep different radii.
_SOFTNESS2 = 0.1
_SIGNED_ROWS = 0.2  # Up to this share of rows may have a negative value, among a ReLU's.
_TINY = 1e-30
ROOT_SOFTNESS = 0.02  # times the mean feature, where gradients pass


def bound(x: Tensor, typical2: Tensor | float) -> Tensor:
    """Scale (..., d) vectors: squared norm `typical2` gets radius 1, and none gets 1.05."""
    return x * bound_gain(x.square().sum(-1, keepdim=True), typical2)


def bound_gain(norm2: Tensor, typical2: Tensor | float) -> Tensor:
    return ((norm2 + _SOFTNESS2 * typical2 + 1e-20) / (1 + _SOFTNESS2)).rsqrt()


def suits_root(features: Tensor) -> Tensor:
    """Whether (N, d) features look like a ReLU's, whose skew a square root takes away."""
    return (features >= 0).all() & (features.shape[-1] >= WIDE)


def root(x: Tensor, softness: Tensor | float) -> Tensor:
    """The signed square root. It is linear below `softness`, which keeps its slope finite."""
    size = x.abs() + softness
    return x / size.where(size > 0, 1).sqrt()


class Embedding(GrowingModule):
    """Three steps: `prepare`, `place` and `bound`.

    `prepare` is fixed by the first data. It takes the square root of features that suit one, tames
    heavy tails, and then moves them near zero and unit size, which only protects float32's
    precision. `place` centres and scales the columns, and may change as classes arrive.
    """

    doublings: Tensor  # that bring features too small for float32 near 1. Empty for all others.
    rooted: Tensor
    softness: Tensor
    bends: Tensor
    by_class: Tensor  # whether `fix` had labels. If so, `place` raises columns that decide a class.
    shift: Tensor
    unit: Tensor
    gain: Tensor
    centre: Tensor
    typical2: Tensor
    observed: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("typical2", torch.ones(()))
        self.register_buffer("observed", torch.zeros((), dtype=torch.long))
        self.register_buffer("doublings", torch.zeros(0, dtype=torch.long))
        self.register_buffer("rooted", torch.tensor(False))
        self.register_buffer("softness", torch.zeros(()))
        self.register_buffer("bends", torch.zeros(0, dim))
        self.register_buffer("by_class", torch.tensor(False))
        self.register_buffer("shift", torch.zeros(dim))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("gain", torch.ones(dim))
        self.register_load_state_dict_pre_hook(embedding_hook)

    @torch.no_grad()
    def fix(self, features: Tensor, labels: Tensor | None, may_bend: bool, soft: bool) -> None:
        """Choose `prepare` from some of the first (N, d) features. `soft` is for training."""
        features = in_float64(features)
        if 0 < (largest := float(features.abs().amax(1).median())) < _TINY:
            self.doublings = self.doublings.new_tensor([-math.frexp(largest)[1]])
            features = self.magnified(features)
        signed = (features < 0).any(1).to(features).mean()
        rooted = (signed <= _SIGNED_ROWS) & (features.shape[1] >= WIDE) & may_bend
        softness = soft * ROOT_SOFTNESS * features.abs().mean()
        features = root(features, softness) if rooted else features
        if may_bend and labels is not None:
            self.bends = like(choose_bends(features, labels.to(features.device)), self.bends)
            self.by_class = torch.ones_like(self.by_class)
            features = tame(features, in_float64(self.bends))
        # Between the quartiles: constant columns become exact zeros, and no sample is stored.
        # A column that spreads as far as zero needs none, and half of it may be in a wrong unit.
        ordered, quarter = features.sort(0).values, (len(features) - 1) // 4
        low, high = ordered[quarter], ordered[-1 - quarter]
        narrow = high - low <= low.abs().minimum(high.abs())
        shift = (low.lerp(high, 0.5) * narrow).to(self.shift.dtype)
        unit = typical_deviation((features - shift).abs().amax(1, keepdim=True))[0]
        unit = unit if len(features) > 1 and unit > 0 else shift.abs().max()
        # A power of two, so that rounding does not depend on which data came first.
        unit = unit.where(unit > 0, 1).log2().floor().exp2()
        self.rooted, self.shift = rooted.to(self.rooted), shift.to(self.shift)
        self.softness, self.unit = like(softness * rooted, self.unit), like(unit, self.unit)

    @torch.no_grad()
    def observe(self, features: Tensor, memory: int | None = None) -> None:
        """Take in (N, d) features, remembering at most `memory` earlier ones."""
        features = self.prepare(features.to(self.centre.device))
        earlier = self.observed.clamp(0, memory)
        share = (len(features) / (earlier + len(features))).to(features)
        mean = features.mean(0)
        step = mean - self.centre
        spread = ((features - mean) * self.gain).square().sum(-1).mean()
        spread = spread + (1 - share) * (step * self.gain).square().sum()
        # New tensors, not updates in place: an earlier forward pass may still need the old ones.
        sound = ~spread.isnan()
        self.typical2 = self.typical2.lerp(spread, share).where(sound, self.typical2)
        self.centre = (self.centre + share * step).where(sound, self.centre)
        self.observed = self.observed + len(features)

    def prepare(self, features: Tensor) -> Tensor:
        if features.shape[-1] != len(self.centre):
            raise ValueError(
                f"Features have {features.shape[-1]} dimensions, but this classifier was made for "
                f"{len(self.centre)}. Use the backbone that it was fitted with."
            )
        x = self.magnified(features.to(torch.promote_types(features.dtype, self.centre.dtype)))
        if is_traced() or not x.is_cpu:  # Neither can read the flag.
            x = torch.where(self.rooted, root(x, self.softness), x)
        elif self.rooted:
            x = root(x, self.softness)
        return ((tame(x, self.bends) - self.shift) / self.unit).to(self.centre.dtype)

    def magnified(self, x: Tensor, sign: int = 1) -> Tensor:
        if not len(self.doublings):
            return x
        return (x.double() * (sign * self.doublings.double()).exp2()).to(x.dtype)

    def place(self, prepared: Tensor) -> Tensor:
        """Centred features, whose typical norm is 1."""
        # Until two features differ there is no scale, and so no finite gradient.
        if prepared.requires_grad:
            prepared = prepared.where(self.typical2 > 0, prepared.detach())
        return (prepared - self.centre) * self.scaling()

    def scaling(self) -> Tensor:
        return self.gain * self.typical2.where(self.typical2 > 0, 1).rsqrt()

    def zero(self) -> Tensor:
        """A feature of zeros, prepared."""
        return self.prepare(torch.zeros_like(self.shift))

    def restore(self, placed: Tensor) -> Tensor:
        """The features that `prepare` and `place` would take there. Rooted ones stay above zero."""
        x = tame((placed / self.scaling() + self.centre) * self.unit + self.shift, self.bends, True)
        half = x.relu().square() / 2
        x = torch.where(self.rooted, half + (half * (half + 2 * self.softness)).sqrt(), x)
        return self.magnified(x, -1)

    def spread(self) -> Tensor:
        """About how far a raw feature must move for its tangent vector to move by 1."""
        slope = 2 * (self.centre * self.unit + self.shift).mean().abs()  # 1 / that of the root
        return self.typical2.sqrt() * self.unit / self.gain.mean() * slope.where(self.rooted, 1)

    def forward(self, features: Tensor) -> Tensor:
        return bound(self.place(self.prepare(features)), 1.0)
