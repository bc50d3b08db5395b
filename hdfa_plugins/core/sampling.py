"""Explicit draws from the distributions that classify, and that the loss augments."""

import torch
from torch import Tensor

from hdfa_plugins._support.devices import full_precision
from hdfa_plugins._support.messages import check_count, require_memory
from hdfa_plugins.core.batched import take_rows
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.subclusters import LEAST_SAMPLES, Subclusters

_AT_ONCE = 2**22  # numbers


@torch.no_grad()
def sample(model: Model, draws: int) -> Tensor:
    """(classes, draws, d) features of a fitted model, as its backbone gives them, by class id."""
    check_count(1, "draws", draws)
    statistics, transform = model.statistics, model.classifier.transform
    classes, dim = statistics.mean.shape
    require_memory(8 * classes * draws * dim, f"{classes * draws:,} features", "Ask for fewer.")
    with full_precision(statistics.mean.device):
        moments = model.moments()
        assert moments.basis is not None
        distributions = model.estimator(moments)
        gain = distributions.gain * torch.ones_like(moments.count)
        strength = distributions.strength * torch.ones_like(gain)
        columns, found = statistics.by_column(), []
        varies = columns.within + columns.between > 0
        for rows in statistics.classes.argsort().split(1 + _AT_ONCE // (draws * dim)):
            normals = distributions.real.select(rows)
            centre = ((normals.prototype + normals.mean) / gain[rows])[:, None]
            noise = normals.sample(draws, distributions.kappa) / gain[rows, None] - centre
            noise = noise / strength[rows, None].sqrt()
            if moments.subclusters is not None:
                subclusters = Subclusters(*(field[rows] for field in moments.subclusters))
                noise = _among_subclusters(noise, subclusters, moments.count[rows])
            if draws > 1:  # Chance would otherwise add to the error in the class's mean.
                noise = (noise - noise.mean(1, keepdim=True)) * (draws / (draws - 1)) ** 0.5
            found.append(transform.inverse((centre + noise) @ moments.basis.mT * varies))
    return torch.cat(found)


def _among_subclusters(noise: Tensor, subclusters: Subclusters, size: Tensor) -> Tensor:
    """Turn deviations (C, n, d) of whole classes into ones of their subclusters, in proportion."""
    draws = noise.shape[1]
    steps = torch.arange(draws, device=noise.device) + torch.rand_like(size)
    ends = subclusters.share.cumsum(1)
    chosen = torch.searchsorted(ends, steps / draws * ends[:, -1:] * (1 - 1e-6))
    share, offset, factor, spread = (take_rows(field, chosen) for field in subclusters)
    # A subcluster's covariance counts the more, the more samples it has. A lone one is the class.
    has_covariance = (share < 1) * (factor.shape[2] > 0)
    weight = has_covariance * share * size / (share * size + LEAST_SAMPLES)
    local = (torch.randn_like(factor[..., 0])[..., None, :] @ factor)[..., 0, :]
    shrunken = noise * (spread * (1 - weight)).sqrt()[..., None]
    return offset + local * weight.sqrt()[..., None] + shrunken
