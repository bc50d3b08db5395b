"""Our default estimator: three neural ODEs that were meta-trained once, on many kinds of task.

The task ODE sets a whitening. The class ODE then sets each class's distribution, which is the role
of the paper's F2 and F3, and the weights of the terms of its logit and of the unknown score. The
subcluster ODE does the same for the subclusters. `layout` has their inputs.

Every state only corrects a statistical estimate, which stands where the state is zero. A divisor
beside a state sets how far one unit of it moves its number.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import torch
from safetensors.torch import load
from torch import Tensor, nn

from hdfa_plugins._support.devices import identity_like
from hdfa_plugins.core.batched import woodbury
from hdfa_plugins.core.distributions import ClassDistributions
from hdfa_plugins.core.estimators.base import Pairs
from hdfa_plugins.core.estimators.layout import (
    CLASS_INPUTS,
    SUBCLUSTER_INPUTS,
    TASK_INPUTS,
    ZERO_SHOT_INPUTS,
    Input,
    Layout,
    Pooled,
    Whitening,
    axis_variances,
    evaluate,
)
from hdfa_plugins.core.estimators.paper import Gaussians, PaperEstimator
from hdfa_plugins.core.estimators.student_t import (
    GUARD_SLOPE,
    OOD_FEATURES,
    Mixture,
    StudentDensity,
    StudentT,
    invert,
)
from hdfa_plugins.core.odes import Named, SetODE
from hdfa_plugins.core.preprocessing import bound_gain
from hdfa_plugins.core.settings import Settings, TaskConstants
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.geometry.numerics import cholesky, dot, exact_inner, square_sum

WEIGHTS = files(__package__) / "weights.safetensors"

_WHITENING = ("ridge", "power")
_TAILS = ("tail", "sharpness")
_STUDENT_T = (
    *("own_odds", "size_by_count", "size_by_spread", "size"),  # the covariance
    *("log_det_weight", "size_weight", "bias"),  # its normaliser
)
TASK_STATE = (*_WHITENING, *_TAILS, "attention")
CLASS_STATE = (
    *("mean_scale", "mean_to_neighbours", *_STUDENT_T, "strength", "distance_weight"),
    *(*OOD_FEATURES, "location", "width"),
)
_OF_ALL_SUBCLUSTERS = (*_WHITENING, *_TAILS, "trust", "keep")  # averaged over the classes
SUBCLUSTER_STATE = (*_OF_ALL_SUBCLUSTERS, "shrink", *_STUDENT_T, "share_weight")

# These only set where training starts. The ODEs learn the rest.
_CLASS_PRIOR = 20  # samples, at which a class's own covariance has half of its final odds
_SUBCLUSTER_PRIOR = 3  # the same for a subcluster, whose variance is shrunk by as many
_TAIL = 10  # η · D of docs/method.md. The larger it is, the nearer a density is to a Gaussian.
_MOST_SLOPE = 20  # It caps β. A Gaussian's β is D / 2, which is overconfident on real features.
_FEW_DIMENSIONS = 16  # In fewer, the angle that the ball measures cannot part classes on a line.
_OOD_POWER = 0.3  # The OOD features' weights grow as this power of the dimensions.
_ABSENT = -1e4  # the log-density of padding


class PretrainedODEs(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        of_classes = TASK_INPUTS | CLASS_INPUTS
        self.task = set_ode(TASK_INPUTS, TASK_STATE, 48)
        self.classes = set_ode(of_classes | ZERO_SHOT_INPUTS, CLASS_STATE, 64)
        self.subclusters = set_ode(of_classes | SUBCLUSTER_INPUTS, SUBCLUSTER_STATE, 48)


def set_ode(inputs: Mapping[str, Input], state: Sequence[str], width: int) -> SetODE:
    return SetODE({name: entry.scaling for name, entry in inputs.items()}, state, width)


@cache
def pretrained_weights() -> dict[str, Tensor]:
    return load(WEIGHTS.read_bytes())


def pretrained_odes() -> PretrainedODEs:
    with torch.device("meta"):  # which draws no random numbers
        odes = PretrainedODEs()
    odes.load_state_dict({name: t.clone() for name, t in pretrained_weights().items()}, assign=True)
    return odes.to(torch.get_default_dtype())


class PretrainedEstimator(PaperEstimator, name="shipped"):
    """The default estimator. It reads standardised, unbounded features, and needs no training.

    Given `meta_steps` all the same, it tunes its ODEs, and trains the paper's six on top of them.
    """

    in_ball = False

    def __init__(self, dim: int, settings: Settings, constants: TaskConstants) -> None:
        super().__init__(dim, settings, constants)
        self.odes = pretrained_odes().requires_grad_(settings.flows)

    def has_feature_odes(self) -> bool:
        return self.settings.flows and self.settings.meta_steps > 0

    def starting_values(self) -> dict[str, float]:
        used = "curvature", "strength", "scale", "step_size", "damping", "start_gain"
        values = super().starting_values()
        return {name: values[name] for name in (*used, "readout_scale")}

    def forward(self, moments: Moments, pairs: Pairs | None = None) -> ClassDistributions:
        switches = self.settings.flows, self.settings.augment
        inputs = evaluate(TASK_INPUTS, pooled := Pooled.of(moments, self.settings.augment))
        task = self.odes.task(inputs, None, *switches)
        layout = Layout.of(pooled, task)
        inputs |= evaluate(CLASS_INPUTS | ZERO_SHOT_INPUTS, layout)
        state = task | self.odes.classes(inputs, layout.neighbours, *switches)

        mean = moved_means(layout, state)
        arguments = moments.factor, layout.count, layout.log_spread, _CLASS_PRIOR
        classes = student_t(layout.whitening, mean, *arguments, state)
        mixture = None
        if moments.subclusters is not None:
            inputs |= evaluate(SUBCLUSTER_INPUTS, layout)
            of_subclusters = self.odes.subclusters(inputs, layout.neighbours, *switches)
            mixture = subcluster_mixture(pooled, mean / layout.whitening.gain, of_subclusters)

        strength = (state["strength"] / 2).exp()
        gaussians = _gaussians(layout, mean, classes, strength)
        distributions = self.refine(gaussians, self.hyperparameters(), pairs)
        density = _density(layout, mean, classes, mixture, state)
        return distributions._replace(density=density, strength=strength)


def moved_means(layout: Layout, state: Named) -> Tensor:
    """Each whitened mean is scaled, and drawn toward its neighbours, as far as it may be noise.

    That is shrinkage as in James and Stein (1961), with a learned target and amount.
    """
    means = layout.means
    toward_neighbours = layout.neighbours.mean(means) - means
    move = (state["mean_scale"] * means).addcmul(state["mean_to_neighbours"], toward_neighbours)
    return means.addcmul(move, (1 + layout.count * layout.separation).rsqrt(), value=0.5)


class Components(NamedTuple):
    """Student-t densities, with what else is known of them once they are made."""

    densities: StudentT
    size: Tensor  # (..., K, 1): the factor on each covariance
    kept: Tensor  # (..., K, 1): the expected q of a sample that has the shared covariance


def student_t(
    whitening: Whitening,
    mean: Tensor,
    factor: Tensor,
    count: Tensor,
    log_spread: Tensor,
    prior: float,
    state: Named,
    shares: Tensor | None = None,
) -> Components:
    """The densities of K classes or subclusters, of `count` samples each.

    A covariance is size · (I + odds · GᵀG), for the whitened `factor` G: the shared covariance plus
    the class's own, as in Friedman's regularised discriminant analysis. A mean of few samples is
    itself uncertain, which adds to the size. `shares` weigh the K, if they are not alike.
    """
    dimensions = whitening.dimensions
    odds = state["own_odds"].exp() * (count - 1) / (count + prior) * dimensions
    log_size = (0.5 + state["size_by_count"] / 2) * (1 / count).log1p() + state["size"] / 10
    log_size = log_size + (0.25 + state["size_by_spread"] / 2) * log_spread
    inverted, log_det = invert(whitening.gain, odds, mean, factor)
    kept = (1 - dot(axis_variances(inverted["downdate"]), whitening.variance)).clamp_min(1e-3)
    mean_kept = kept.mean(-2, keepdim=True) if shares is None else shares.mT @ kept

    # These are η and β. As η grows, and with β = dimensions / 2, the density becomes a Gaussian.
    tail = (2 * state["tail"]).exp() * _TAIL / dimensions
    slope = state["sharpness"].exp() * dimensions / (2 + dimensions / _MOST_SLOPE)
    normaliser = (0.5 + state["log_det_weight"] / 2) * log_det / dimensions
    normaliser = normaliser + (0.5 + state["size_weight"] / 2) * log_size
    bias = state["bias"] * (1 + slope).sqrt() / 2 - slope * normaliser
    size = log_size.exp()
    reach = tail * size * mean_kept
    densities = StudentT(whitening.gain, odds, slope * (1 + tail), reach.mT, bias.mT, **inverted)
    return Components(densities, size, kept)


def subcluster_mixture(pooled: Pooled, class_means: Tensor, state: Named) -> Mixture:
    """From the classes' centred means (C, d), and the subcluster ODE's state."""
    moments, count, subclusters = pooled.moments, pooled.moments.count, pooled.moments.subclusters
    assert subclusters is not None
    shared = {name: state[name].mean(0, keepdim=True) for name in _OF_ALL_SUBCLUSTERS}
    present, counts = subclusters.share > 0, (subclusters.share * count).clamp_min(1)

    # The variance within subclusters is that within classes, less that between their subclusters.
    between = (counts * present).flatten() @ subclusters.offset.flatten(0, 1).square()
    dof = (count.sum() - present.sum()).clamp_min(1)
    within = (moments.spectrum * (count - 1).sum() - between).maximum(1e-3 * between) / dof
    within = within + 1e-4 * pooled.level
    whitening = Whitening.of(within / within.mean(), within, dof, shared)

    offset_share = counts / (counts + state["shrink"].exp() / 1.5)
    means = Mixture.means(class_means, offset_share, subclusters) * whitening.gain
    class_variance = dot(axis_variances(moments.factor) + moments.residual, whitening.gain**2)
    scatter = class_variance * (1 - 1 / count) * subclusters.spread * counts
    log_spread = ((scatter + _SUBCLUSTER_PRIOR) / (counts - 1 + _SUBCLUSTER_PRIOR)).log()

    def flat(values: Tensor) -> Tensor:
        return values.expand_as(counts).reshape(-1, 1)

    each = shared | {name: flat(state[name]) for name in _STUDENT_T}
    arguments = subclusters.factor.flatten(0, 1), flat(counts), flat(log_spread), _SUBCLUSTER_PRIOR
    shares = flat(subclusters.share) / len(count)
    densities = student_t(whitening, means, *arguments, each, shares).densities
    log_shares = (1 + state["share_weight"] / 2) * subclusters.share.clamp_min(1e-6).log()
    bias = (densities.bias + flat(log_shares).mT).masked_fill(~flat(present).mT, _ABSENT)
    mixture_weight = shared["trust"].sigmoid()
    whole_weight = (1 - mixture_weight) * (shared["keep"] / 2).exp()
    return Mixture(replace(densities, bias=bias), offset_share, mixture_weight, whole_weight)


def _gaussians(layout: Layout, mean: Tensor, classes: Components, strength: Tensor) -> Gaussians:
    """The Student-t classes' means and covariances, as the augmentation loss takes them.

    The densities leave the covariances' common scale open, so the samples' variance sets it.
    Each class is augmented at a `strength` of its own, which lets the weights favour a scarce class
    (Li et al., "MetaSAug", CVPR 2021).
    """
    pooled, moments, odds = layout.pooled, layout.pooled.moments, classes.densities.odds
    shared, variance = layout.whitening.gain**-2, pooled.within.sum(-1, keepdim=True)
    traces = shared.sum(-1, keepdim=True) + odds * square_sum(moments.factor.flatten(-2))
    scale = strength * classes.size * variance / traces.mean(-2, keepdim=True)
    mean = pooled.centre + mean / layout.whitening.gain
    # Bounding scales a class's samples about as it does one of their typical norm.
    gain = bound_gain(square_sum(mean) + variance)
    in_ball = moments._replace(mean=mean * gain, residual=0 * variance, spectrum=pooled.within)
    return Gaussians(in_ball, scale * shared, scale * odds, gain=gain)


def _density(
    layout: Layout, mean: Tensor, classes: Components, mixture: Mixture | None, state: Named
) -> StudentDensity:
    pooled, (gain, _, dimensions), dim = layout.pooled, layout.whitening, mean.shape[-1]
    ood_weights = torch.cat([state[name] for name in OOD_FEATURES], -1)
    return StudentDensity(
        centre=pooled.centre,
        mean=mean,
        classes=classes.densities,
        kept=classes.kept.mT,
        typical=(classes.size * classes.kept.mean(-2, keepdim=True)).mT,
        distance_weight=state["distance_weight"].exp().mT * (dim / (dim + _FEW_DIMENSIONS)),
        feature_variance=pooled.within + pooled.between,
        distance_unit=torch.ones_like(dimensions),
        mixture=mixture,
        ood_weights=ood_weights * (1 + dimensions.detach()) ** _OOD_POWER,
        origin=(pooled.origin - pooled.centre) * gain,
        background=_background(layout),
        short_slope=GUARD_SLOPE * (dimensions / _FEW_DIMENSIONS - 1).clamp(0, 1),
        location=state["location"].mean(-2, keepdim=True),
        width=state["width"].mean(-2, keepdim=True).exp(),
    )


@torch.no_grad()
def _background(layout: Layout) -> Tensor:
    """The downdate of one Gaussian of all classes, whose covariance adds that of their means."""
    factor, (classes, dim) = layout.means.unsqueeze(-3), layout.means.shape[-2:]
    if classes > dim:  # A square factor gives the same covariance from fewer rows.
        scatter = exact_inner(factor.mT, factor.mT)
        jitter = 1e-6 * classes * layout.separation.unsqueeze(-1) + 1e-12
        factor = cholesky(scatter + jitter * identity_like(dim, scatter)).mT
    return woodbury(factor, (layout.whitening.dimensions / classes).sqrt())[0]
