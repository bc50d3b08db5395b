"""Stage 1: from a backbone's features, of any scale, to tangent vectors of radius about 1."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins._support.devices import in_float64, like, sent
from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins._support.torch_internals import is_traced, on_host

# From this many dimensions on, features are treated as a network's, and below it as a table's.
WIDE = 48
# Wide features get the Tukey transform unless more than this share of rows has a negative value.
# It is above zero so that a few odd rows in the first data do not decide.
_SIGNED_ROWS = 0.2
# Where gradients pass, the Tukey transform is linear below this multiple of the mean feature.
TUKEY_SOFTNESS = 0.02
# The asinh transform is linear up to this multiple of a column's lower quartile, and logarithmic
# beyond. On held-out rows of ten tables, half and twice as much were no better.
_ASINH_SCALE = 2.0
_ASINH_GAIN = 0.2  # in nats a value, for a column that gets the transform only on evidence
_SCREENED_COLUMNS = 24  # of wide features, whose mean gain decides for all
_TINY = 1e-30  # Features below this would underflow in float32, so they are first magnified.
_FARTHEST = 1e6  # times a typical feature
# The radius is bounded softly, so that features of different norms keep different radii. The
# longest have 1 + half of this.
_RADIUS_SOFTNESS = 0.1
# Columns keep their scales while the variance of their log-variances is below the first number, as
# a network's do. From the second on, as in most tables, every column gets the same variance.
_ALIKE_COLUMNS = 0.8
_UNLIKE_COLUMNS = 2.0
# Even among alike columns, none keeps over 30 times the usual variance.
_LONE_COLUMN = math.log(30)
# A quiet column is raised to the others' scale once its variance between classes is twice this
# multiple of that within them. A lone flag that decides the class would otherwise drown in noise.
_DECISIVE = 4.0
# With so many samples a class, an earlier layer's columns have half the variance of the last
# layer's. Few samples cannot show which of the added columns are noise.
_LAYER_SAMPLES = 20


class ColumnStatistics(NamedTuple):
    """Every class counts alike in `centre` and `between`, however large it is."""

    centre: Tensor  # (d,): the mean of the class means
    within: Tensor  # (d,): the variances within classes
    between: Tensor  # (d,): the variances of the class means
    dof: Tensor  # the degrees of freedom behind `within`
    classes: int


class FeatureTransform(StoredModule):
    """Calling it takes (..., d) features through three steps.

    1. `prepare` is fixed by the first data, because class statistics are gathered after it. It
       makes the features more nearly Gaussian, by the Tukey or the asinh transform, and moves them
       near zero and unit size, which only protects float32's precision.
    2. `standardise` centres and scales the columns, and follows the classes as they arrive.
    3. `bound` limits the radius, since a backbone's norms would round to the ball's boundary.
    """

    doublings: Tensor  # how often tiny features are doubled; empty for all other features
    tukey: Tensor  # whether the Tukey transform is taken
    tukey_softness: Tensor
    asinh: Tensor  # (2, d): each column's centre and scale, or empty. A scale of 0 skips a column.
    labelled: Tensor  # whether `fit` had labels, as it has in `HDFA` but not in the plugin
    shift: Tensor  # (d,)
    unit: Tensor
    centre: Tensor  # (d,)
    gain: Tensor  # (d,)
    typical_norm2: Tensor  # the mean squared norm after `centre` and `gain`
    observed: Tensor  # how many features `observe` has had

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("typical_norm2", torch.ones(()))
        self.register_buffer("observed", torch.zeros((), dtype=torch.long))
        self.register_buffer("doublings", torch.zeros(0, dtype=torch.long))
        self.register_buffer("tukey", torch.tensor(False))
        self.register_buffer("tukey_softness", torch.zeros(()))
        self.register_buffer("asinh", torch.zeros(0, dim))
        self.register_buffer("labelled", torch.tensor(False))
        self.register_buffer("shift", torch.zeros(dim))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("gain", torch.ones(dim))

    def forward(self, features: Tensor) -> Tensor:
        return bound(self.standardise(self.prepare(features)))

    def prepare(self, features: Tensor) -> Tensor:
        if features.shape[-1] != len(self.centre):
            raise ValueError(
                f"Features have {features.shape[-1]} dimensions, but this classifier was made for "
                f"{len(self.centre)}. Use the backbone that it was fitted with."
            )
        x = self._doubled(features.to(torch.promote_types(features.dtype, self.centre.dtype)))
        if is_traced():  # A trace cannot read the flag.
            x = torch.where(self.tukey, tukey(x, self.tukey_softness), x)
        elif on_host(self.tukey):
            x = tukey(x, self.tukey_softness)
        return ((_asinh(x, self.asinh) - self.shift) / self.unit).to(self.centre.dtype)

    def standardise(self, prepared: Tensor) -> Tensor:
        """Centre prepared features, and scale them to a typical norm of 1."""
        # Until two features differ there is no scale, and so no finite gradient.
        if prepared.requires_grad:
            prepared = prepared.where(self.typical_norm2 > 0, prepared.detach())
        return (prepared - self.centre) * self.scaling()

    def standardise_query(self, prepared: Tensor) -> Tensor:
        """`standardise` for features that will not be bounded, whose squares must stay finite."""
        return self.standardise(prepared).clamp(-_FARTHEST, _FARTHEST)

    def scaling(self) -> Tensor:
        """The factors (d,) by which `standardise` multiplies the columns."""
        return self.gain * self.typical_norm2.where(self.typical_norm2 > 0, 1).rsqrt()

    def zero(self) -> Tensor:
        """A feature of zeros, prepared."""
        return self.prepare(torch.zeros_like(self.shift))

    def inverse(self, standardised: Tensor) -> Tensor:
        """Undo `standardise` and `prepare`. After the Tukey transform, no value is negative."""
        x = (standardised / self.scaling() + self.centre) * self.unit + self.shift
        if len(self.asinh):
            centre, scale = self.asinh
            x = ((x / scale.where(scale > 0, 1)).sinh() * scale + centre).where(scale > 0, x)
        half_square = x.relu().square() / 2
        squared = half_square + (half_square * (half_square + 2 * self.tukey_softness)).sqrt()
        return self._doubled(torch.where(self.tukey, squared, x), -1)

    def spread(self) -> Tensor:
        """About how far a raw feature must move for its tangent vector to move by 1."""
        inverse_slope = 2 * (self.centre * self.unit + self.shift).mean().abs()
        standard = self.typical_norm2.sqrt() * self.unit / self.gain.mean()
        return standard * inverse_slope.where(self.tukey, 1)

    @torch.no_grad()
    def fit(self, features: Tensor, labels: Tensor | None, nonlinear: bool, soft: bool) -> None:
        """Choose `prepare` from some of the first (N, d) features.

        The Tukey and asinh transforms need `nonlinear`, and the latter also needs labels. Pass
        `soft` where gradients will flow through the result.
        """
        x = in_float64(features)
        measured = x.abs().amax(1).median(), (x < 0).any(1).to(x).mean()
        largest, signed_rows = torch.stack(measured).tolist()
        if 0 < largest < _TINY:
            self.doublings = self.doublings.new_tensor([-math.frexp(largest)[1]])
            x = self._doubled(x)
        use_tukey = signed_rows <= _SIGNED_ROWS and x.shape[1] >= WIDE and nonlinear
        softness = use_tukey * soft * TUKEY_SOFTNESS * x.abs().mean()
        self.tukey, self.tukey_softness = (
            torch.full_like(self.tukey, use_tukey),
            like(softness, self.unit),
        )
        x = tukey(x, softness) if use_tukey else x
        if nonlinear and labels is not None:
            self.asinh = like(choose_asinh(x, labels), self.asinh)
            self.labelled = torch.ones_like(self.labelled)
            x = _asinh(x, in_float64(self.asinh))
        # The middle of the quartiles makes a constant column exactly zero, and stores no sample.
        # A column that spreads as far as zero needs none, and half of it may be in a wrong unit.
        ordered, quarter = x.sort(0).values, (len(x) - 1) // 4
        low, high = ordered[quarter], ordered[-1 - quarter]
        far_from_zero = high - low <= low.abs().minimum(high.abs())
        shift = (low.lerp(high, 0.5) * far_from_zero).to(self.shift.dtype)
        unit = typical_deviation((x - shift).abs().amax(1, keepdim=True))[0]
        unit = unit.where((unit > 0) & (len(x) > 1), shift.abs().max())
        # A power of two, so that rounding does not depend on which data came first.
        unit = unit.where(unit > 0, 1).log2().floor().exp2()
        self.shift, self.unit = shift.to(self.shift), like(unit, self.unit)

    @torch.no_grad()
    def fit_to_classes(self, columns: ColumnStatistics, layers: Sequence[int] = ()) -> None:
        """Choose `standardise` from the statistics of prepared features.

        Multi-layer features end in earlier `layers` of these widths. Each is scaled by itself, as
        layers of different scales would otherwise pass for a table's unlike columns.
        """
        centre, within, between, dof, classes = columns
        total = within + between
        # Where classes have few samples, the variance between them stands in for that within.
        variance = within + between * (0.01 + 2 / (dof + 2))
        # A ReLU that seldom fires is on the scale of what it gives when it does.
        rarity = 1 + total / (centre - self.zero()).square().clamp_min(1e-35)
        variance = variance * rarity.where(self.tukey, 1)
        varies = total > (1e-6 * centre).square() + 1e-35
        separation = between / variance.clamp_min(1e-35)
        decisive = (separation / _DECISIVE - 1).clamp(0, 1) * self.labelled
        evidence = dof.clamp_min(max(1, min(4, classes - 1)))
        widths = [len(centre) - sum(layers), *layers]
        parts = zip(*(own.split(widths) for own in (variance, varies, decisive)), strict=True)
        gain = torch.cat([column_gains(v, live, evidence, d) for v, live, d in parts])
        if layers:
            gain = gain * _layer_gains(variance * gain**2, varies, widths, dof / classes + 1)
        self.centre, self.gain = centre, gain
        self.typical_norm2 = (total * self.gain**2).sum()

    @torch.no_grad()
    def observe(self, features: Tensor, memory: int | None = None) -> None:
        """Let `standardise` follow (N, d) features, remembering at most `memory` earlier ones."""
        x = self.prepare(features.to(self.centre.device))
        earlier = self.observed.clamp(0, memory)
        share = (len(x) / (earlier + len(x))).to(x)
        mean = x.mean(0)
        step = mean - self.centre
        norm2 = ((x - mean) * self.gain).square().sum(-1).mean()
        norm2 = norm2 + (1 - share) * (step * self.gain).square().sum()
        # New tensors, not updates in place: an earlier forward pass may still need the old ones.
        finite = ~norm2.isnan()
        self.typical_norm2 = self.typical_norm2.lerp(norm2, share).where(finite, self.typical_norm2)
        self.centre = (self.centre + share * step).where(finite, self.centre)
        self.observed = self.observed + len(x)

    def _doubled(self, x: Tensor, sign: int = 1) -> Tensor:
        if not len(self.doublings):
            return x
        return (x.double() * (sign * self.doublings.double()).exp2()).to(x.dtype)


def bound(x: Tensor) -> Tensor:
    """Scale (..., d) vectors so that a norm of 1 stays 1, and no norm reaches 1.05."""
    return x * bound_gain(x.square().sum(-1, keepdim=True))


def bound_gain(norm2: Tensor) -> Tensor:
    """The factor by which `bound` multiplies a vector of this squared norm."""
    return ((norm2 + _RADIUS_SOFTNESS) / (1 + _RADIUS_SOFTNESS)).rsqrt()


def tukey(x: Tensor, softness: Tensor | float) -> Tensor:
    """The signed square root, which removes the skew of a ReLU's output.

    Tukey's ladder of powers, as in Yang et al., "Free Lunch for Few-shot Learning: Distribution
    Calibration", ICLR 2021. It is linear below `softness`, which keeps its slope finite.
    """
    size = x.abs() + softness
    return x / size.where(size > 0, 1).sqrt()


def suits_tukey(features: Tensor) -> Tensor:
    """Whether (..., d) features look like the output of a ReLU."""
    return (features >= 0).all() & (features.shape[-1] >= WIDE)


def _asinh(x: Tensor, parameters: Tensor) -> Tensor:
    """scale · asinh((x − centre) / scale), which shortens heavy tails (Johnson, 1949)."""
    if not len(parameters):
        return x
    centre, scale = parameters
    return (((x - centre) / scale.where(scale > 0, 1)).asinh() * scale).where(scale > 0, x)


def choose_asinh(x: Tensor, labels: Tensor) -> Tensor:
    """The centres and scales (2, d) for (N, d) samples, or an empty tensor if no column needs any.

    A table's column of amounts, which are never negative, always gets the transform about zero. It
    is nearly linear where the amounts are alike, so no evidence is needed, and the choice hardly
    depends on which classes came first. Any other column gets it, about its median, only if that
    makes it clearly more Gaussian within classes. Wide features must be so on average.
    """
    if x.shape[1] >= WIDE:
        screened = x[:, :: x.shape[1] // _SCREENED_COLUMNS]
        if _asinh_gain(screened, labels, _asinh_candidates(screened)).relu().mean() < _ASINH_GAIN:
            return x[:0]
    candidates = _asinh_candidates(x)
    chosen = (x >= 0).all(0) | (_asinh_gain(x, labels, candidates) > _ASINH_GAIN)
    return candidates * chosen if (candidates[1] * chosen).any() else x[:0]


def _asinh_candidates(x: Tensor) -> Tensor:
    centre = x.median(0).values * (x < 0).any(0)
    deviations = (x - centre).abs().masked_fill(x == centre, torch.nan)
    scale = _ASINH_SCALE * deviations.nanquantile(0.25, 0).nan_to_num(0)
    return torch.stack([centre, scale])


def _asinh_gain(x: Tensor, labels: Tensor, parameters: Tensor) -> Tensor:
    """How much the transform raises each column's log-likelihood under one Gaussian a class.

    This is the criterion of Box and Cox (1964), in nats a value, less what chance would give.
    Zeros are left out, since a ReLU's are no tail. So is the farthest hundredth, so that a few
    outliers transform nothing.
    """
    centre, scale = parameters
    distance = (x - centre).abs()
    counted = ((x != 0) & (distance <= distance.quantile(0.99, 0, interpolation="lower"))).to(x)
    classes, groups = labels.unique(return_inverse=True)
    groups, zeros = sent(groups, x.device), x.new_zeros(len(classes), x.shape[1])
    counts = zeros.index_add(0, groups, counted)

    def scatter(values: Tensor) -> Tensor:
        means = zeros.index_add(0, groups, values * counted) / counts.clamp_min(1)
        return zeros.index_add(0, groups, (values - means[groups]).square() * counted)

    log_slopes = zeros.index_add(0, groups, (distance / scale).square().log1p() * counted) / -2
    gains = counts / 2 * (scatter(x) / scatter(_asinh(x, parameters))).log() + log_slopes
    total = gains.where((counts > 2) & gains.isfinite(), 0).sum(0)
    return (total - math.log(2 * x.shape[1])) / counts.sum(0).clamp_min(1)


def typical_deviation(deviations: Tensor) -> Tensor:
    """Each column's median size among the (N, d) deviations that are not zero; NaN if all are."""
    return deviations.abs().masked_fill(deviations == 0, torch.nan).nanmedian(0).values


def _layer_gains(variance: Tensor, varies: Tensor, widths: list[int], samples: Tensor) -> Tensor:
    """Factors (d,) that give each earlier layer's columns a share of the last layer's variance."""
    last, *earlier = (own.nanmean() for own in variance.where(varies, torch.nan).split(widths))
    share = samples / (samples + _LAYER_SAMPLES)
    gains = [torch.ones_like(last), *((share * last / own).sqrt() for own in earlier)]
    # A layer that is constant has no variance to go by.
    return torch.cat([g.nan_to_num(1.0).expand(n) for g, n in zip(gains, widths, strict=True)])


def column_gains(
    variance: Tensor, varies: Tensor, dof: Tensor | float, decisive: Tensor | float = 0.0
) -> Tensor:
    """Factors (..., d) that even out the columns' variances, as far as those really differ.

    `varies` is False for constant columns, and `dof` is the variances' degrees of freedom. A quiet
    column is raised to the median variance at least as far as it is `decisive`, from 0 to 1.
    """
    level = variance.log().masked_fill(~varies, torch.nan)
    level = (level - level.nanmedian(-1, True).values).nan_to_num(0.0)
    # Few samples make equal columns look unequal: this is about the variance of log χ².
    by_chance = 2 / dof + 3 / dof**2
    limit = _LONE_COLUMN + 5 * by_chance**0.5
    clipped = level.clamp(-limit, limit)  # type: ignore[arg-type]
    measured = clipped.square().sum(-1, True) / varies.sum(-1, True).clamp_min(1)
    unevenness = (measured - 2 * by_chance).clamp_min(0)
    share = ((unevenness - _ALIKE_COLUMNS) / (_UNLIKE_COLUMNS - _ALIKE_COLUMNS)).clamp(0, 1)
    share = share * unevenness / measured.clamp_min(1e-6)
    share = share.maximum(decisive * (level < 0))
    return ((share * clipped + level - clipped) / -2).exp()
