"""From class moments to Student-t classes, by the states that the flows reach.

Each state only corrects a statistical estimate: at zero, that estimate stands.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hdfa_plugins.geometry._numerics import square_sum
from hdfa_plugins.method.shipped.cues import Task, count_cues, nearest_classes
from hdfa_plugins.method.shipped.flows import SIGNS, Neighbours, SharedFlows
from hdfa_plugins.method.shipped.student import MANY_CLASSES, StudentT
from hdfa_plugins.method.statistics.moments import Moments

State = dict[str, Tensor]


class _White(NamedTuple):
    """A space in which a sample lies at a squared distance of about 1 from its class's mean."""

    gain: Tensor  # (..., 1, d)
    variance: Tensor  # (..., 1, d): within classes; it sums to 1
    dimensions: Tensor  # how many equal axes would vary as much


def estimate_classes(
    flows: SharedFlows, moments: Moments, weights: Tensor, *, on: bool, augmented: bool
) -> StudentT:
    """`weights` (..., C, d) are the classes' in the ball. Without `on`, no flow moves."""
    task, count, (classes, dim) = Task.of(moments), moments.count, moments.mean.shape[-2:]
    origin = torch.zeros_like(task.centre) if moments.origin is None else moments.origin
    cues = task.cues(moments, origin, augmented)
    common = flows.task(cues, None, on, augmented)

    white = _whiten(task, moments.spectrum, common)
    means, zero = (moments.mean - task.centre) * white.gain, (origin - task.centre) * white.gain
    norm2 = _sum(means.square())
    energy = norm2.mean(-2, keepdim=True)
    noise = common["noise"].exp() * (classes / white.dimensions).sqrt() * (0.5 + 1 / count)
    spanned, background = _regress_on_others(means, noise + 1e-4 * classes * energy)
    rows, likeness, gaps = nearest_classes(means)
    counts = count.log().squeeze(-1).gather(-1, rows.flatten(-2)).view(rows.shape)
    neighbours = Neighbours(
        rows, (8 * common["attention"].exp() * likeness + counts / 2).softmax(-1)
    )

    held, cut = _own_variance(moments, white.gain)
    pooled = _sum(moments.spectrum * white.gain**2) + 1e-6
    spread = (((held + cut) / pooled * (count - 1) + 2) / (count + 1)).log()
    weights = weights - weights.mean(-2, keepdim=True)
    swing = _sum(weights.square() * (task.within + task.between)) + 1e-10
    typical_swing = swing.mean(-2, keepdim=True)
    cues |= count_cues(count) | {
        "white_dimensions": (white.dimensions.log() - 3.5) / 1.5,
        "separation": (energy + 0.02).clamp_max(300).log() / 1.5,
        "norm": ((norm2 + 0.05) / (energy + 0.05)).log(),
        "nearest": 3 * likeness[..., :1] - 1,
        "second_nearest": 3 * likeness[..., :2].amin(-1, keepdim=True) - 1,
        "gap": (gaps[..., :1] + 0.02).clamp_max(300).log() / 1.5,
        "in_span": 3 * _sum(_unit(spanned) * _unit(means)) - 2,
        "spread": 2 * spread,
        "cut_off": 3 * cut / (held + cut + 1e-6),
        "weight_norm": (swing / typical_swing + 0.02).log(),
    }
    state = flows.classes(cues, neighbours, on, augmented)

    # F2. A mean moves in proportion to how much of it may be noise.
    moves = state["own_mean"] * means + state["span_mean"] * (spanned - means)
    moves = moves + state["neighbour_mean"] * (neighbours.mean(means) - means)
    mean = means + moves * (1 + count * energy).rsqrt() / 2

    # F3.
    odds = state["own_shape"].exp() * (count - 1) / (count + 20) * white.dimensions
    downdate, log_det = _invert(moments.factor, white.gain * (odds + 1e-12).sqrt())
    borrowed = (state["borrowed_shape"] - count.log() / 2).sigmoid()
    itself = torch.arange(classes, device=rows.device)[:, None].expand_as(rows[..., :1])
    shapes = Neighbours(
        torch.cat([itself, rows], -1), torch.cat([1 - borrowed, borrowed * neighbours.weights], -1)
    )
    pull = mean - _downdated(downdate, shapes, mean)
    removed = _sum(_column_squares(downdate) * white.variance)
    kept = (1 - shapes.mean(removed)).clamp_min(1e-3)
    log_size = (0.5 + state["doubt"] / 2) * (1 / count).log1p() + state["spread"] / 2 * spread
    log_size = log_size + state["size"] / 10
    typical = log_size.exp() * kept.mean(-2, keepdim=True)

    # The logit. With `tail` large and `slope` at dimensions / 2, it would be a Gaussian's.
    tail = (2 * common["tail"]).exp() * 10 / white.dimensions
    slope = common["sharpness"].exp() * white.dimensions / (2 + white.dimensions / 20)
    sharpness = slope * (state["sharpness"] / 4).exp() * (1 + tail)
    volume = (0.5 + state["log_det"] / 2) * shapes.mean(log_det) / white.dimensions
    volume = volume + (0.5 + state["volume"] / 2) * log_size
    bias = sharpness * (1 / tail).log1p() - slope * volume + state["bias"] * (1 + slope).sqrt() / 2
    # In few dimensions an angle says little: it cannot tell the classes on a line apart.
    angular = white.dimensions.sqrt() * dim / (dim + 16)
    distance_unit = (4 * typical_swing).rsqrt()
    direction = _unit(means + state["span_cosine"] * (spanned - means) / 2)

    # The unknown score reads the classifier, and has no say in it.
    cues = {name: cue.detach() for name, cue in cues.items()}
    neighbours = Neighbours(rows, neighbours.weights.detach())
    signs, known = (
        flow(cues, neighbours, on, augmented) for flow in (flows.unknown, flows.threshold)
    )
    return StudentT(
        centre=task.centre,
        whiten=white.gain,
        zero=zero,
        mean=mean,
        mean_norm2=_sum(mean.square()).mT,
        pull=pull,
        offset=_sum(mean * pull).mT,
        downdate=downdate,
        lenders=shapes.rows,
        loans=shapes.weights,
        kept=kept.mT,
        typical=typical.mT,
        reach=(tail * typical).mT,
        sharpness=sharpness.mT,
        direction=direction * angular * (state["cosine"] - 1).exp(),
        from_zero=_unit(mean - zero),
        origin_weight=(angular * state["origin"] / 2).mT,
        distance_weight=(distance_unit * (state["distance"] - 0.5).exp() * dim / (dim + 16)).mT,
        distance_unit=distance_unit,
        bias=bias.mT,
        background=background,
        signs=torch.cat([signs[name] for name in SIGNS], -1)
        * (1 + white.dimensions.detach()) ** 0.3,
        location=known["location"].mean(-2, keepdim=True),
        width=known["width"].mean(-2, keepdim=True).exp(),
    )


def _whiten(task: Task, spectrum: Tensor, state: State) -> _White:
    """gain = (λ / level + ρ)^(−p/2), on the shared covariance's axes."""
    ridge = (spectrum.shape[-1] / (task.freedom + 1)).sqrt() * (2 * state["ridge"]).exp() + 1e-5
    gain2 = (spectrum / task.level + ridge) ** (-1.25 * (state["power"] + 1).sigmoid())
    gain2 = gain2 / _sum(gain2 * task.within)
    variance = gain2 * task.within
    return _White(gain2.sqrt(), variance, 1 / _sum(variance.square()))


def _regress_on_others(means: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each mean's ridge regression on the other means, and the downdate B of I + Mᵀ N⁻¹ M.

    The regression keeps what lies in the span of the other classes, where noise seldom does. With
    K = M Mᵀ + N, leaving class c out gives m_c − (K⁻¹M)_c / (K⁻¹)_cc. With A = N^−½ M, both that
    and B come from I + A Aᵀ or from I + Aᵀ A, whichever is smaller.
    """
    scaled, (classes, dim) = means * noise.rsqrt(), means.shape[-2:]
    small = scaled if classes <= dim else scaled.mT
    identity = torch.eye(small.shape[-2], dtype=means.dtype, device=means.device)
    root = torch.linalg.cholesky_ex(small @ small.mT + identity).L
    inverse = torch.linalg.solve_triangular(root, identity.expand_as(root), upper=False)
    if classes <= dim:
        downdate = inverse @ scaled
        solved, diagonal = inverse.mT @ downdate, inverse.square().sum(-2).unsqueeze(-1)
    else:
        half = scaled @ inverse.mT
        solved, diagonal = half @ inverse, (1 - _sum(half.square())).clamp_min(1e-4)
        downdate = torch.linalg.cholesky_ex(identity * 1.0001 - inverse.mT @ inverse).L.mT
    return means - noise.sqrt() * solved / diagonal, downdate


def _own_variance(moments: Moments, gain: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's whitened variance: what its factor holds, and what that left out."""
    return _sum(_column_squares(moments.factor) * gain**2), _sum(moments.residual * gain**2)


def _invert(factor: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """With F = factor · gain, Woodbury gives (I + FᵀF)⁻¹ = I − DᵀD. D, and log det(I + FᵀF)."""
    identity = torch.eye(factor.shape[-2], dtype=factor.dtype, device=factor.device)
    downdates, log_dets = [], []
    for part, own in zip(factor.split(MANY_CLASSES, -3), gain.split(MANY_CLASSES, -2), strict=True):
        scaled = part * own.unsqueeze(-2)
        inner = scaled @ scaled.mT
        root = torch.linalg.cholesky_ex(inner + identity * (1 + 1e-5 * inner)).L
        downdates.append(torch.linalg.solve_triangular(root, scaled, upper=False).contiguous())
        log_dets.append(2 * _sum(root.diagonal(dim1=-2, dim2=-1).log()))
    return torch.cat(downdates, -3), torch.cat(log_dets, -2)


def _downdated(downdate: Tensor, shapes: Neighbours, mean: Tensor) -> Tensor:
    """Σ_j W_cj D_jᵀ D_j m_c, (..., C, d)."""
    classes, rank = downdate.shape[-3:-1]
    if classes <= MANY_CLASSES // 2 or mean.ndim > 2:
        mix = mean.new_zeros(*mean.shape[:-1], classes).scatter_add(-1, *shapes)
        flat = downdate.flatten(-3, -2)
        images = (mean @ flat.mT).unflatten(-1, (classes, rank)) * mix.unsqueeze(-1)
        return images.flatten(-2) @ flat
    parts = []
    for rows, loans, own in zip(*(t.split(32) for t in (*shapes, mean)), strict=True):
        lent = downdate[rows].flatten(1, 2)
        images = (lent @ own.unsqueeze(-1)).mT * loans.repeat_interleave(rank, -1).unsqueeze(1)
        parts.append((images @ lent).squeeze(1))
    return torch.cat(parts)


def _column_squares(factor: Tensor) -> Tensor:
    return square_sum(factor, -2).squeeze(-2)


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _unit(x: Tensor) -> Tensor:
    return x * (_sum(x.square()) + 1e-4).rsqrt()
