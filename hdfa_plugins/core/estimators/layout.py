"""How a task's classes lie, and the table of what the pretrained ODEs are told about that.

No input depends on the feature axes, so one set of weights serves every backbone. Numbers of a task
have the shape (..., 1, 1), and numbers of a class (..., C, 1).

A saved learner holds its ODEs but not these formulas, so none of them may change.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from hdfa_plugins.core.odes import Named, Neighbours, Scaling
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.geometry.numerics import dot, square_sum

# These only set where training starts, or how an input is measured. The ODEs learn the rest.
_BASE_DOF = 10_000.0  # A covariance of base classes counts as this many samples.
_DOF_PER_AXIS = 0.25  # With this many samples a dimension, half of the spectrum is believed.
_MOST_POWER = 1.25  # of the whitening, where 1 is exact
_NEIGHBOURS = 4
_ATTENTION = 8.0  # the logit of a neighbour's weight, for each unit of similarity
_SIMILARITY_FLOOR = 0.1  # Two means whose squared norms are both below this are similar.
_SPREAD_PRIOR = 2  # samples of the shared variance, which are added to a class's own
_MOST_COUNT = 1000  # The inputs' counts are capped here.
_ROWS = 1024  # classes that are compared with all others at once

_mean = partial(torch.mean, dim=-1, keepdim=True)


class Pooled(NamedTuple):
    """What all classes of a task have in common."""

    moments: Moments
    augmented: bool  # whether the weights will descend the augmentation loss
    centre: Tensor  # (..., 1, d): the mean of the class means
    origin: Tensor  # (..., 1, d): a feature of zeros
    between: Tensor  # (..., 1, d): the class means' variance along each axis
    dof: Tensor  # the degrees of freedom behind the shared covariance
    level: Tensor  # the mean variance within classes; without any, a share of that between them
    within: Tensor  # (..., 1, d): the shared variances, shrunk toward `level` where `dof` is low

    @classmethod
    def of(cls, moments: Moments, augmented: bool) -> Self:
        dim, centre = moments.mean.shape[-1], moments.mean.mean(-2, keepdim=True)
        origin = torch.zeros_like(centre) if moments.origin is None else moments.origin
        between = (moments.mean - centre).square().mean(-2, keepdim=True)
        dof = (moments.count - 1).sum(-2, keepdim=True)
        dof = dof + _BASE_DOF if moments.shared_from == "base" else dof
        known, apart = dof / (dof + 0.5), _mean(between)
        level = (known * _mean(moments.spectrum)).addcmul((1 - known).square(), apart, value=0.5)
        level = level.add(apart, alpha=1e-6) + 1e-9 / dim
        within = level.lerp(moments.spectrum, dof / (dof + _DOF_PER_AXIS * dim))
        return cls(moments, augmented, centre, origin, between, dof, level, within)

    @property
    def shape(self) -> Tensor:
        """The shared covariance's spectrum, scaled to a mean of 1."""
        relative = self.moments.spectrum / self.level + 1e-3
        return relative / _mean(relative)

    @property
    def apart(self) -> Tensor:
        """The mean variance between classes, kept above zero."""
        return _mean(self.between).add(self.level, alpha=1e-3)

    def constant(self, value: float) -> Tensor:
        return torch.full_like(self.level, value)


class Whitening(NamedTuple):
    """A scaling of the axes, after which a sample lies about 1 from its class's mean."""

    gain: Tensor  # (..., 1, d)
    variance: Tensor  # (..., 1, d): within classes, after the gain. It sums to 1.
    dimensions: Tensor  # the effective number, 1 / Σ variance²

    @classmethod
    def of(cls, spectrum: Tensor, within: Tensor, dof: Tensor, state: Named) -> Self:
        """The squared gains are (λ + ρ)^−p, for the `spectrum` λ, whose mean is about 1.

        The ridge ρ shrinks as in Ledoit and Wolf (2004). An ODE's `state` sets it, and the power p.
        """
        ridge = (spectrum.shape[-1] / (dof + 1)).sqrt() * (2 * state["ridge"]).exp() + 1e-5
        gain2 = (spectrum + ridge) ** (-_MOST_POWER * (state["power"] + 1).sigmoid())
        gain2 = gain2 / dot(gain2, within)
        variance = gain2 * within
        return cls(gain2.sqrt(), variance, 1 / square_sum(variance))


class Layout(NamedTuple):
    """The classes after the whitening, measured from their centre."""

    pooled: Pooled
    whitening: Whitening
    count: Tensor  # type: ignore[assignment]
    means: Tensor  # (..., C, d)
    separation: Tensor  # their mean squared norm
    neighbours: Neighbours
    similarity: Tensor  # (..., C, k): to the neighbours
    gap: Tensor  # the squared distance to the first of those
    log_spread: Tensor  # a class's variance against the shared one
    residual_share: Tensor  # of its variance, which its factor lacks

    @classmethod
    def of(cls, pooled: Pooled, state: Named) -> Self:
        """`state` is the task ODE's."""
        moments, count = pooled.moments, pooled.moments.count
        whitening = Whitening.of(moments.spectrum / pooled.level, pooled.within, pooled.dof, state)
        means, gain2 = (moments.mean - pooled.centre) * whitening.gain, whitening.gain.square()
        separation = square_sum(means).mean(-2, keepdim=True)

        # A neighbour counts the more, the more similar it is and the more samples it has.
        rows, similarity, gaps = _most_similar(means)
        log_counts = count.log().squeeze(-1).gather(-1, rows.flatten(-2)).view(rows.shape)
        logits = _ATTENTION * state["attention"].exp() * similarity + log_counts / 2
        neighbours = Neighbours(rows, logits.softmax(-1))

        in_factor = dot(axis_variances(moments.factor), gain2)
        residual = dot(moments.residual, gain2)
        spread = (in_factor + residual) / (dot(gain2, moments.spectrum) + 1e-6)
        log_spread = ((spread * (count - 1) + _SPREAD_PRIOR) / (count - 1 + _SPREAD_PRIOR)).log()
        residual_share = residual / (in_factor + residual + 1e-6)
        of_means = means, separation, neighbours, similarity, gaps[..., :1]
        return cls(pooled, whitening, count, *of_means, log_spread, residual_share)

    @property
    def log_count(self) -> Tensor:
        return self.count.clamp_max(_MOST_COUNT).log()

    @property
    def predicted(self) -> Tensor:
        """1 for a class whose mean comes from attributes, and otherwise 0."""
        predicted = self.pooled.moments.predicted
        return torch.zeros_like(self.count) if predicted is None else predicted


class Input(NamedTuple):
    formula: Callable[[Any], Tensor]
    scaling: Scaling = Scaling()


def evaluate(inputs: Mapping[str, Input], source: Pooled | Layout) -> Named:
    return {name: entry.formula(source) for name, entry in inputs.items()}


_log = partial(Scaling, log=True)

# Each is a function of `Pooled`.
TASK_INPUTS = {
    "dimensions": Input(lambda p: p.constant(p.centre.shape[-1]), _log(1 / 1.5, -3)),
    "classes": Input(lambda p: p.constant(p.moments.mean.shape[-2]), _log(1 / 1.5, -2)),
    "dof": Input(lambda p: p.dof, _log(1 / 3, -5 / 3, plus=1, most=50_001)),
    "inverse_dof": Input(lambda p: (p.dof + 1).reciprocal()),
    "dof_per_dimension": Input(lambda p: (p.dof + 1) / p.centre.shape[-1], _log(1 / 3, most=1000)),
    "mean_log_count": Input(
        lambda p: p.moments.count.clamp_max(_MOST_COUNT).log().mean(-2, True), Scaling(1 / 2, -1)
    ),
    # Whether the shared covariance is of base classes, or is only taken to be round.
    "from_base": Input(lambda p: p.constant(p.moments.shared_from == "base")),
    "from_nothing": Input(lambda p: p.constant(p.moments.shared_from == "nothing")),
    "augmented": Input(lambda p: p.constant(p.augmented)),
    "within_by_between": Input(lambda p: p.level / p.apart, _log(1 / 1.5, least=1e-3, most=30)),
    # How uneven the shared spectrum is, at its upper and at its lower end.
    "peakedness": Input(lambda p: _mean(p.shape.square()), _log(1 / 1.5, -1)),
    "flatness": Input(lambda p: _mean((p.shape + 0.01).log()), Scaling(1 / 1.5, 0.7)),
    # Whether the classes differ along the axes in which they also vary.
    "alignment": Input(
        lambda p: _mean(p.shape * p.between) / p.apart, _log(1 / 1.5, -1, plus=0.01)
    ),
    "origin_distance": Input(
        lambda p: _mean((p.origin - p.centre).square()) / (p.level + p.apart),
        _log(1 / 2, plus=0.05, most=300),
    ),
}
# Each is a function of `Layout`.
CLASS_INPUTS = {
    "log_count": Input(lambda c: c.log_count, Scaling(1 / 2, -1)),
    "inverse_count": Input(lambda c: c.count.reciprocal(), Scaling(2, -0.5)),
    "relative_log_count": Input(lambda c: _less_mean(c.log_count), Scaling(1 / 2)),
    "relative_inverse_count": Input(lambda c: _less_mean(c.count.reciprocal()), Scaling(3)),
    "whitened_dimensions": Input(lambda c: c.whitening.dimensions, _log(1 / 1.5, -3.5 / 1.5)),
    "separation": Input(lambda c: c.separation, _log(1 / 1.5, plus=0.02, most=300)),
    "norm": Input(lambda c: (square_sum(c.means) + 0.05) / (c.separation + 0.05), _log()),
    "nearest": Input(lambda c: c.similarity[..., :1], Scaling(3, -1)),
    "second_nearest": Input(lambda c: c.similarity[..., :2][..., -1:], Scaling(3, -1)),
    "gap": Input(lambda c: c.gap, _log(1 / 1.5, plus=0.02, most=300)),
    "log_spread": Input(lambda c: c.log_spread, Scaling(2)),
    "residual_share": Input(lambda c: c.residual_share, Scaling(3)),
}
ZERO_SHOT_INPUTS = {
    "predicted": Input(lambda c: c.predicted),
    "any_predicted": Input(lambda c: c.predicted.amax(-2, keepdim=True)),
}
# A class is not Gaussian if its subclusters explain more variance than a Gaussian's would.
SUBCLUSTER_INPUTS = {
    "subclusters": Input(lambda c: _subcluster_count(c), _log(1, -1.5)),
    "subcluster_size": Input(lambda c: c.count / _subcluster_count(c), _log(1, -2, most=200)),
    "subcluster_spread": Input(lambda c: _subcluster_spread(c), _log(1.5, 1, plus=0.02)),
    "class_dimensions": Input(lambda c: _class_dimensions(c), _log(1, -2, plus=1)),
    "have_covariances": Input(
        lambda c: c.pooled.constant(c.pooled.moments.subclusters.factor.shape[-2] > 0)
    ),
}


def axis_variances(factor: Tensor) -> Tensor:
    """The diagonal (..., C, d) of factorᵀ factor."""
    return square_sum(factor, -2).squeeze(-2)


def _less_mean(values: Tensor) -> Tensor:
    return values - values.mean(-2, keepdim=True)


def _subcluster_count(layout: Any) -> Tensor:
    share = layout.pooled.moments.subclusters.share
    return (share > 0).sum(-1, keepdim=True).to(share)


def _subcluster_spread(layout: Any) -> Tensor:
    subclusters = layout.pooled.moments.subclusters
    return dot(subclusters.share, subclusters.spread)


def _class_dimensions(layout: Layout) -> Tensor:
    """The effective number of dimensions of each whitened class."""
    moments, gain = layout.pooled.moments, layout.whitening.gain.detach()
    variances = square_sum(moments.factor * gain)[..., 0]
    total = variances.sum(-1, keepdim=True) + dot(moments.residual, gain**2)
    return total**2 / (square_sum(variances) + 1e-12)


def _most_similar(means: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each class's most similar others (..., C, k), their similarity, and their squared distances.

    Similarity is 1 − ‖a − b‖² / (‖a‖² + ‖b‖² + floor): a cosine that also tells lengths apart. A
    class that is alone is its own neighbour.
    """
    count, norm2 = means.shape[-2], square_sum(means)
    found, columns = [], torch.arange(count, device=means.device)
    for start in range(0, count, _ROWS):
        at = slice(start, start + _ROWS)
        norms = norm2[..., at, :] + norm2.mT + _SIMILARITY_FLOOR
        similarity = (2 * means[..., at, :] @ means.mT + _SIMILARITY_FLOOR) / norms
        similarity = similarity.masked_fill(columns[at, None] == columns, -1.0)
        best, rows = similarity.topk(max(1, min(_NEIGHBOURS, count - 1)))
        found.append((rows, best, (1 - best).clamp_min(0) * norms.gather(-1, rows)))
    rows, similarity, gaps = (torch.cat(pieces, -2) for pieces in zip(*found, strict=True))
    return rows, similarity, gaps
