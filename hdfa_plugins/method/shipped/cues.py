"""What the flows are told about a task and its classes. No cue depends on the feature axes.

Numbers of a task have shape (..., 1, 1), and numbers of a class (..., C, 1). The bare constants
here only bring each cue near zero and unit size. The shipped weights were trained on them.
"""

import math
from functools import partial

import torch
from torch import Tensor

from hdfa_plugins.geometry._numerics import dot, square_sum
from hdfa_plugins.method.shipped.layout import Layout, Spread, unit
from hdfa_plugins.method.statistics.moments import Moments
from hdfa_plugins.method.statistics.parts import Parts

_mean = partial(torch.mean, dim=-1, keepdim=True)


def task_cues(moments: Moments, spread: Spread, augmented: bool) -> dict[str, Tensor]:
    (classes, dim), level, freedom = moments.mean.shape[-2:], spread.level, spread.freedom
    one, relative = torch.ones_like(level), moments.spectrum / level
    shape = (relative + 1e-3) / (_mean(relative) + 1e-3)
    apart = _mean(spread.between) + 1e-3 * level
    distance = _mean((spread.origin - spread.centre).square()) / (level + apart)
    return {
        "dimensions": one * (math.log(dim) - 4.5) / 1.5,
        "classes": one * (math.log(classes) - 3) / 1.5,
        "freedom": (freedom.clamp_max(50_000).log1p() - 5) / 3,
        "no_freedom": 1 / (1 + freedom),
        "freedom_per_dimension": ((freedom + 1) / dim).clamp_max(1000).log() / 3,
        "mean_count": (moments.count.clamp_max(1000).log().mean(-2, keepdim=True) - 2) / 2,
        "from_base": one * (moments.shared_from == "base"),
        "from_nothing": one * (moments.shared_from == "nothing"),
        "augmented": one * augmented,
        "within_share": (level / apart).clamp(1e-3, 30).log() / 1.5,
        "effective_dimensions": _mean(shape.square()).log() / 1.5 - 1,
        "flatness": _mean((shape + 0.01).log()) / 1.5 + 0.7,
        "alignment": (_mean(shape * spread.between) / apart + 0.01).log() / 1.5 - 1,
        "origin_distance": (distance + 0.05).clamp_max(300).log() / 2,
    }


def class_cues(count: Tensor, layout: Layout) -> dict[str, Tensor]:
    log, inverse, energy = count.clamp_max(1000).log(), 1 / count, layout.energy
    return {
        "log_count": (log - 2) / 2,
        "inverse_count": 2 * inverse - 0.5,
        "relative_log_count": (log - log.mean(-2, keepdim=True)) / 2,
        "relative_inverse_count": 3 * (inverse - inverse.mean(-2, keepdim=True)),
        "white_dimensions": (layout.dimensions.log() - 3.5) / 1.5,
        "separation": (energy + 0.02).clamp_max(300).log() / 1.5,
        "norm": ((square_sum(layout.means) + 0.05) / (energy + 0.05)).log(),
        "nearest": 3 * layout.likeness[..., :1] - 1,
        "second_nearest": 3 * layout.likeness[..., :2].amin(-1, keepdim=True) - 1,
        "gap": (layout.gap + 0.02).clamp_max(300).log() / 1.5,
        "in_span": 3 * dot(unit(layout.spanned), unit(layout.means)) - 2,
        "spread": 2 * layout.log_spread,
        "cut_off": 3 * layout.cut_off,
    }


def part_cues(moments: Moments, parts: Parts, layout: Layout) -> dict[str, Tensor]:
    """Parts that leave less spread than so many would of a Gaussian are a sign of several looks."""
    number = (parts.share > 0).sum(-1, keepdim=True).to(parts.share)
    variances = square_sum(moments.factor * layout.gain.detach())[..., 0]
    total = variances.sum(-1, keepdim=True) + dot(moments.residual, layout.gain.detach() ** 2)
    return {
        "parts": number.log() - 1.5,
        "part_size": (moments.count / number).clamp_max(200).log() - 2,
        "part_spread": 1.5 * (dot(parts.share, parts.spread) + 0.02).log() + 1,
        "own_dimensions": (total**2 / (square_sum(variances) + 1e-12) + 1).log() - 2,
        "shaped": torch.full_like(number, parts.factor.shape[-2] > 0),
    }
