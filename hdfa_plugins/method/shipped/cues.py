"""What the flows are told about a task and its classes. No cue depends on the feature axes.

Numbers of a task have shape (..., 1, 1), and numbers of a class (..., C, 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins.method.statistics.moments import Moments

_BASE_FREEDOM = 10_000.0  # A covariance of base classes counts as this many samples.
_NEIGHBOURS = 4
_ROWS = 1024  # classes that are compared with all others at once


class Task(NamedTuple):
    centre: Tensor  # (..., 1, d): the mean of the class means
    between: Tensor  # (..., 1, d): their variance along each axis
    freedom: Tensor  # the degrees of freedom behind the shared covariance
    level: Tensor  # the mean within-class variance; without any, a share of that between classes
    within: Tensor  # (..., 1, d): the shared variances, shrunk toward `level` as far as is prudent

    @classmethod
    def of(cls, moments: Moments) -> "Task":
        dim, centre = moments.mean.shape[-1], moments.mean.mean(-2, keepdim=True)
        between = (moments.mean - centre).square().mean(-2, keepdim=True)
        freedom = (moments.count - 1).sum(-2, keepdim=True)
        freedom = freedom + _BASE_FREEDOM * (moments.shared_from == "base")
        trust, spectrum = freedom / (freedom + 0.5), moments.spectrum
        level = trust * _mean(spectrum) + (1 - trust).square() * _mean(between) / 2
        level = level + 1e-6 * _mean(between) + 1e-9 / dim
        doubt = 1 / (1 + 4 * freedom / dim)
        return cls(centre, between, freedom, level, (1 - doubt) * spectrum + doubt * level)

    def cues(self, moments: Moments, zero: Tensor, augmented: bool) -> dict[str, Tensor]:
        (classes, dim), one = moments.mean.shape[-2:], torch.ones_like(self.level)
        relative, apart = moments.spectrum / self.level, _mean(self.between) + 1e-3 * self.level
        shape = (relative + 1e-3) / (_mean(relative) + 1e-3)
        distance = _mean((zero - self.centre).square()) / (self.level + apart)
        return {
            "dimensions": one * (math.log(dim) - 4.5) / 1.5,
            "classes": one * (math.log(classes) - 3) / 1.5,
            "freedom": (self.freedom.clamp_max(50_000).log1p() - 5) / 3,
            "no_freedom": 1 / (1 + self.freedom),
            "freedom_per_dimension": ((self.freedom + 1) / dim).clamp_max(1000).log() / 3,
            "mean_count": (moments.count.clamp_max(1000).log().mean(-2, keepdim=True) - 2) / 2,
            "from_base": one * (moments.shared_from == "base"),
            "from_nothing": one * (moments.shared_from == "nothing"),
            "augmented": one * augmented,
            "within_share": (self.level / apart).clamp(1e-3, 30).log() / 1.5,
            "effective_dimensions": _mean(shape.square()).log() / 1.5 - 1,
            "flatness": _mean((shape + 0.01).log()) / 1.5 + 0.7,
            "alignment": (_mean(shape * self.between) / apart + 0.01).log() / 1.5 - 1,
            "origin_distance": (distance + 0.05).clamp_max(300).log() / 2,
        }


def nearest_classes(means: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The most alike other classes (..., C, k), their likeness, and their squared distances.

    Likeness is 1 − ‖a − b‖² / (‖a‖² + ‖b‖² + 0.1): a cosine that also tells lengths apart. A class
    that is alone is its own neighbour.
    """
    count, norm2 = means.shape[-2], means.square().sum(-1, keepdim=True)
    found, columns = [], torch.arange(count, device=means.device)
    for start in range(0, count, _ROWS):
        at = slice(start, start + _ROWS)
        both = norm2[..., at, :] + norm2.mT + 0.1
        likeness = (2 * means[..., at, :] @ means.mT + 0.1) / both
        likeness = likeness.masked_fill(columns[at, None] == columns, -1.0)
        best, rows = likeness.topk(max(1, min(_NEIGHBOURS, count - 1)))
        found.append((rows, best, (1 - best).clamp_min(0) * both.gather(-1, rows)))
    rows, likeness, gaps = (torch.cat(parts, -2) for parts in zip(*found, strict=True))
    return rows, likeness, gaps


def count_cues(count: Tensor) -> dict[str, Tensor]:
    log, inverse = count.clamp_max(1000).log(), 1 / count
    return {
        "log_count": (log - 2) / 2,
        "inverse_count": 2 * inverse - 0.5,
        "relative_log_count": (log - log.mean(-2, keepdim=True)) / 2,
        "relative_inverse_count": 3 * (inverse - inverse.mean(-2, keepdim=True)),
    }


def _mean(values: Tensor) -> Tensor:
    return values.mean(-1, keepdim=True)
