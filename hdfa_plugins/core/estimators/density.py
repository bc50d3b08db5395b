"""From class moments and their weights to Student-t classes, by the states that the flows reach.

Each state only corrects a statistical estimate: at zero, that estimate stands. A state's divisor
sets how far a unit of it moves its number.
"""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from hdfa_plugins._support.devices import at_once
from hdfa_plugins.core.estimators.flows import SIGNS, Neighbours, SharedFlows
from hdfa_plugins.core.estimators.layout import axis_variances, unit
from hdfa_plugins.core.estimators.mixture import fit_mixture
from hdfa_plugins.core.estimators.student import MANY_CLASSES, StudentT
from hdfa_plugins.core.estimators.survey import Survey
from hdfa_plugins.core.estimators.tails import log_volume, tail_and_slope
from hdfa_plugins.core.estimators.woodbury import invert
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.geometry.numerics import dot, square_sum

_SHAPE_PRIOR = 20  # samples, at which a class's own shape has about half of its say
_ANGLE_FROM = 16  # In fewer dimensions an angle says little: it cannot part the classes on a line.
_SIGN_POWER = 0.3  # The unknown score's signs are surer in more dimensions.


def student(
    flows: SharedFlows,
    moments: Moments,
    found: Survey,
    weights: Tensor,
    offsets: Mapping[str, float] = MappingProxyType({}),
    *,
    on: bool,
    augmented: bool,
) -> StudentT:
    """`weights` (..., C, d) are the classes' in the ball. `offsets` shift the flow's states."""
    spread, common, layout, _ = found
    count, dimensions, dim = moments.count, layout.dimensions, moments.mean.shape[-1]
    cues, typical_swing = _with_weights(found, weights)
    state = flows.classes(cues, layout.neighbours, on, augmented)
    state["task_sharpness"] = common["sharpness"]
    state |= {name: state[name] + offset for name, offset in offsets.items()}

    # The paper's F2 and F3.
    shapes = _lenders(layout.neighbours, (state["borrowed_shape"] - count.log() / 2).sigmoid())
    stored = {
        "whiten": layout.gain,
        "zero": (spread.origin - spread.centre) * layout.gain,
        "mean": layout.moved(state, count),
        "odds": state["own_shape"].exp() * (count - 1) / (count + _SHAPE_PRIOR) * dimensions,
        "lenders": shapes.rows,
        "loans": shapes.weights,
    }
    derived, log_det = derive(stored, moments.factor)
    removed = dot(axis_variances(derived["downdate"]), layout.variance)
    kept = (1 - shapes.mean(removed)).clamp_min(1e-3)
    log_size = (0.5 + state["doubt"] / 2) * (1 / count).log1p() + state["size"] / 10
    log_size = log_size + state["spread"] / 2 * layout.log_spread
    typical = log_size.exp() * kept.mean(-2, keepdim=True)

    tail, slope = tail_and_slope(common["tail"], state["task_sharpness"], dimensions)
    sharpness = slope * (state["sharpness"] / 4).exp() * (1 + tail)
    volume = log_volume(state, shapes.mean(log_det), log_size, dimensions)
    bias = sharpness * (1 / tail).log1p() - slope * volume + state["bias"] * (1 + slope).sqrt() / 2
    wide, distance_unit = dim / (dim + _ANGLE_FROM), (4 * typical_swing).rsqrt()
    angular = dimensions.sqrt() * wide
    direction = unit(layout.means.lerp(layout.spanned, state["span_cosine"] / 2))

    mixture = moments.parts and fit_mixture(
        flows, moments, found, stored["mean"] / layout.gain, on, augmented
    )
    return StudentT(
        **stored | derived,
        centre=spread.centre,
        kept=kept.mT,
        typical=typical.mT,
        reach=(tail * typical).mT,
        sharpness=sharpness.mT,
        direction=direction * angular * (state["cosine"] - 1).exp(),
        origin_weight=(angular * state["origin"] / 2).mT,
        distance_weight=(distance_unit * (state["distance"] - 0.5).exp() * wide).mT,
        distance_unit=distance_unit,
        bias=bias.mT,
        background=layout.background,
        mixture=mixture,
    )


def with_unknown(
    flows: SharedFlows,
    density: StudentT,
    found: Survey,
    weights: Tensor,
    *,
    on: bool,
    augmented: bool,
) -> StudentT:
    """The same with its unknown score, which reads the classifier and has no say in it."""
    cues = {name: cue.detach() for name, cue in _with_weights(found, weights)[0].items()}
    (rows, attention), dimensions = found.layout.neighbours, found.layout.dimensions.detach()
    signs = flows.unknown(cues, neighbours := Neighbours(rows, attention.detach()), on, augmented)
    known = flows.threshold(cues, neighbours, on, augmented)
    return density._replace(
        signs=torch.cat([signs[name] for name in SIGNS], -1) * (1 + dimensions) ** _SIGN_POWER,
        location=known["location"].mean(-2, keepdim=True),
        width=known["width"].mean(-2, keepdim=True).exp(),
        hollow=flows.hollow * (dimensions / _ANGLE_FROM - 1).clamp(0, 1),
    )


def _with_weights(found: Survey, weights: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The cues with that of the weights, and the variance of a typical weight's logit."""
    weights = weights - weights.mean(-2, keepdim=True)
    swing = dot(weights.square(), found.spread.within + found.spread.between) + 1e-10
    typical = swing.mean(-2, keepdim=True)
    return found.cues | {"weight_norm": swing / typical}, typical


def derive(stored: dict[str, Tensor], factor: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The fields of `StudentT` that follow from the others, and each downdate's log-determinant."""
    mean, gain = stored["mean"], stored["whiten"] * (stored["odds"] + 1e-12).sqrt()
    downdate, log_det = invert(factor, gain)
    pull = mean - _downdated(downdate, Neighbours(stored["lenders"], stored["loans"]), mean)
    vectors = {"downdate": downdate, "pull": pull, "from_zero": unit(mean - stored["zero"])}
    return vectors | {"mean_norm2": square_sum(mean).mT, "offset": dot(mean, pull).mT}, log_det


def _lenders(neighbours: Neighbours, borrowed: Tensor) -> Neighbours:
    """Each class itself, and then its neighbours, who make the share `borrowed` of its shape."""
    rows, weights = neighbours
    itself = torch.arange(rows.shape[-2], device=rows.device)[:, None].expand_as(rows[..., :1])
    return Neighbours(
        torch.cat([itself, rows], -1), torch.cat([1 - borrowed, borrowed * weights], -1)
    )


def _downdated(downdate: Tensor, shapes: Neighbours, mean: Tensor) -> Tensor:
    """Σ_j W_cj D_jᵀ D_j m_c, (..., C, d)."""
    classes, rank = downdate.shape[-3:-1]
    if classes <= MANY_CLASSES // 2 or mean.ndim > 2:
        mix = mean.new_zeros(*mean.shape[:-1], classes).scatter_add(-1, *shapes)
        flat = downdate.flatten(-3, -2)
        images = (mean @ flat.mT).unflatten(-1, (classes, rank)) * mix.unsqueeze(-1)
        return images.flatten(-2) @ flat
    parts, most = [], at_once(mean.device, shapes.rows.shape[-1] * downdate[0].numel())
    for rows, loans, own in zip(*(t.split(most) for t in (*shapes, mean)), strict=True):
        lent = downdate[rows].flatten(1, 2)
        images = (lent @ own.unsqueeze(-1)).mT * loans.repeat_interleave(rank, -1).unsqueeze(1)
        parts.append((images @ lent).squeeze(1))
    return torch.cat(parts)
