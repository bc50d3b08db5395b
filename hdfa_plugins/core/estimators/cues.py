"""What the flows are told about a task and its classes. No cue depends on the feature axes.

Numbers of a task have shape (..., 1, 1), and numbers of a class (..., C, 1). A flow brings its cues
near zero and unit size, by the table in `scales`.
"""

from functools import partial

import torch
from torch import Tensor

from hdfa_plugins.core.estimators.layout import Layout, Spread, unit
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.core.parts import Parts
from hdfa_plugins.geometry.numerics import dot, square_sum

_mean = partial(torch.mean, dim=-1, keepdim=True)


def task_cues(moments: Moments, spread: Spread, augmented: bool) -> dict[str, Tensor]:
    (classes, dim), level, freedom = moments.mean.shape[-2:], spread.level, spread.freedom
    constant, relative = partial(torch.full_like, level), moments.spectrum / level + 1e-3
    shape, apart = relative / _mean(relative), _mean(spread.between).add(level, alpha=1e-3)
    return {
        "dimensions": constant(dim),
        "classes": constant(classes),
        "freedom": freedom,
        "no_freedom": (freedom + 1).reciprocal(),
        "freedom_per_dimension": (freedom + 1) / dim,
        "mean_count": moments.count.clamp_max(1000).log().mean(-2, keepdim=True),
        "from_base": constant(moments.shared_from == "base"),
        "from_nothing": constant(moments.shared_from == "nothing"),
        "augmented": constant(augmented),
        "within_share": level / apart,
        "effective_dimensions": _mean(shape.square()),
        "flatness": _mean((shape + 0.01).log()),
        "alignment": _mean(shape * spread.between) / apart,
        "origin_distance": _mean((spread.origin - spread.centre).square()) / (level + apart),
    }


def class_cues(count: Tensor, layout: Layout) -> dict[str, Tensor]:
    log, inverse, energy = count.clamp_max(1000).log(), count.reciprocal(), layout.energy
    return {
        "log_count": log,
        "inverse_count": inverse,
        "relative_log_count": log - log.mean(-2, keepdim=True),
        "relative_inverse_count": inverse - inverse.mean(-2, keepdim=True),
        "white_dimensions": layout.dimensions,
        "separation": energy,
        "norm": (square_sum(layout.means) + 0.05) / (energy + 0.05),
        "nearest": layout.likeness[..., :1],
        "second_nearest": layout.likeness[..., :2][..., -1:],
        "gap": layout.gap,
        "in_span": dot(unit(layout.spanned), unit(layout.means)),
        "spread": layout.log_spread,
        "cut_off": layout.cut_off,
    }


def part_cues(moments: Moments, parts: Parts, layout: Layout) -> dict[str, Tensor]:
    """Parts that leave less spread than so many would of a Gaussian are a sign of several looks."""
    number = (parts.share > 0).sum(-1, keepdim=True).to(parts.share)
    variances = square_sum(moments.factor * layout.gain.detach())[..., 0]
    total = variances.sum(-1, keepdim=True) + dot(moments.residual, layout.gain.detach() ** 2)
    return {
        "parts": number,
        "part_size": moments.count / number,
        "part_spread": dot(parts.share, parts.spread),
        "own_dimensions": total**2 / (square_sum(variances) + 1e-12),
        "shaped": torch.full_like(number, parts.factor.shape[-2] > 0),
    }
