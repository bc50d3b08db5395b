"""How each cue is brought near zero and unit size. The shipped weights were trained on this."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    """gain · x + shift."""

    gain: float = 1.0
    shift: float = 0.0


class Log(NamedTuple):
    """gain · log(x + plus) + shift, with x + plus held between `least` and `most`."""

    gain: float = 1.0
    shift: float = 0.0
    plus: float = 0.0
    most: float = math.inf
    least: float = 0.0


SCALES: dict[str, Linear | Log] = {
    "dimensions": Log(1 / 1.5, -3),
    "classes": Log(1 / 1.5, -2),
    "freedom": Log(1 / 3, -5 / 3, plus=1, most=50_001),
    "freedom_per_dimension": Log(1 / 3, most=1000),
    "mean_count": Linear(1 / 2, -1),
    "within_share": Log(1 / 1.5, least=1e-3, most=30),
    "effective_dimensions": Log(1 / 1.5, -1),
    "flatness": Linear(1 / 1.5, 0.7),
    "alignment": Log(1 / 1.5, -1, plus=0.01),
    "origin_distance": Log(1 / 2, plus=0.05, most=300),
    "log_count": Linear(1 / 2, -1),
    "inverse_count": Linear(2, -0.5),
    "relative_log_count": Linear(1 / 2),
    "relative_inverse_count": Linear(3),
    "white_dimensions": Log(1 / 1.5, -3.5 / 1.5),
    "separation": Log(1 / 1.5, plus=0.02, most=300),
    "norm": Log(),
    "nearest": Linear(3, -1),
    "second_nearest": Linear(3, -1),
    "gap": Log(1 / 1.5, plus=0.02, most=300),
    "in_span": Linear(3, -2),
    "spread": Linear(2),
    "cut_off": Linear(3),
    "weight_norm": Log(plus=0.02),
    "parts": Log(1, -1.5),
    "part_size": Log(1, -2, most=200),
    "part_spread": Log(1.5, 1, plus=0.02),
    "own_dimensions": Log(1, -2, plus=1),
}


def scale_table(names: Sequence[str]) -> Tensor:
    """(6, cues), for `scaled`. A cue that has no scale stays as it is."""
    scales = (SCALES.get(name, Linear()) for name in names)
    # A linear cue's logarithm is held at log 1, and the cue itself is added to that.
    rows = [(*s, 0) if isinstance(s, Log) else (*s, 0, 1, 1, 1) for s in scales]
    return torch.tensor(rows, dtype=torch.get_default_dtype(), device="cpu").T.contiguous()


def scaled(cues: Tensor, table: Tensor) -> Tensor:
    """All (..., cues) in five operations."""
    gain, shift, plus, most, least, linear = table
    return shift.addcmul(gain, (cues + plus).clamp(least, most).log().addcmul(linear, cues))
