"""Explicit draws from the distributions that the loss augments in closed form."""

import torch
from torch import Tensor

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.messages import check_count, require_memory
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.parts import LEAST_SAMPLES, Parts

_AT_ONCE = 2**22  # numbers


@torch.no_grad()
def sample(model: Model, draws: int) -> Tensor:
    """(classes, draws, d) features of a fitted model, as its backbone gives them, by class id."""
    check_count(1, "draws", draws)
    statistics, embedding = model.statistics, model.classifier.embedding
    classes, dim = statistics.mean.shape
    require_memory(8 * classes * draws * dim, f"{classes * draws:,} features", "Ask for fewer.")
    with full_precision(statistics.mean.device):
        moments = model.moments()
        assert moments.basis is not None
        estimate = model.estimator.estimate(moments)
        gain = estimate.gain * torch.ones_like(moments.count)
        _, within, between = statistics.by_column()
        varies, found = within + between > 0, []
        for rows in statistics.classes.argsort().split(1 + _AT_ONCE // (draws * dim)):
            own, size = estimate.real.select(rows), moments.count[rows]
            noise = own.sample(draws, estimate.kappa) / gain[rows, None]
            centre = ((own.prototype + own.mean) / gain[rows])[:, None]
            noise = noise - centre
            if moments.parts is not None:
                noise = _among_parts(noise, Parts(*(t[rows] for t in moments.parts)), size)
            if draws > 1:  # Chance would otherwise add to the error in the class's mean.
                noise = (noise - noise.mean(1, keepdim=True)) * (draws / (draws - 1)) ** 0.5
            placed = (centre + noise) @ moments.basis.mT
            found.append(embedding.restore(placed * varies))
    return torch.cat(found)


def _among_parts(noise: Tensor, parts: Parts, size: Tensor) -> Tensor:
    """Deviations (C, n, d) from whole classes, as ones from each of their parts in proportion."""
    classes, draws, _ = noise.shape
    steps = torch.arange(draws, device=noise.device) + torch.rand_like(size)
    ends = parts.share.cumsum(1)
    chosen = torch.searchsorted(ends, steps / draws * ends[:, -1:] * (1 - 1e-6))
    rows = torch.arange(classes, device=noise.device)[:, None]
    share, offset, factor, spread = (t[rows, chosen] for t in parts)
    # A part that has a shape uses more of it the more samples it has. A lone part is the class.
    own = (share < 1) * (factor.shape[2] > 0) * share * size / (share * size + LEAST_SAMPLES)
    shaped = (torch.randn_like(factor[..., 0])[..., None, :] @ factor)[..., 0, :]
    return offset + shaped * own.sqrt()[..., None] + noise * (spread * (1 - own)).sqrt()[..., None]
