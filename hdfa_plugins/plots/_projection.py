"""From tangent vectors (N, d) at curvature c to points in the plane (N, 2)."""

import numpy as np
import torch
from sklearn.manifold import TSNE, smacof
from torch import Tensor

from hdfa_plugins._support.messages import progress
from hdfa_plugins.geometry import expmap0, pairwise_distance
from hdfa_plugins.geometry.hyperboloid import gram_distance

_STEPS = 250
_CAUCHY_WIDTH = 0.1
_TYPICAL_NORM = 0.9  # The median feature is drawn at tanh(0.9) = 0.72 of the disk's radius.
_RADIUS_WEIGHT = 10.0


def co_sne(x: Tensor, c: float, seed: int) -> Tensor:
    """Points y of the unit disk that minimise KL(P ‖ Q) + λ mean (‖x‖² − ‖y‖²)² (Guo et al. 2022).

    P is Gaussian and Q is Cauchy, both in geodesic distance. The ball norms ‖x‖ are taken after
    one common magnification: at the curvatures that HDFA learns, all would be near 0.
    """
    p = affinities(_distances(x, c), _perplexity(x))
    norms = x.norm(dim=-1, keepdim=True)
    norms = norms * (_TYPICAL_NORM / norms.median().clamp_min(1e-12))
    wanted = norms.tanh().square().squeeze(-1)
    jitter = torch.randn(len(x), 2, generator=torch.Generator().manual_seed(seed), device="cpu")
    y = (0.3 * _principal_plane(x) + 0.01 * jitter).requires_grad_()
    optimizer, apart, kappa = torch.optim.Adam([y]), 1 - torch.eye(len(x)), torch.ones(())
    for step in progress(range(_STEPS), "CO-SNE"):
        done = step / _STEPS
        optimizer.param_groups[0]["lr"] = 0.04 * (1 - done)
        with torch.enable_grad():
            q = 1 / (gram_distance(y, y, kappa).square() + _CAUCHY_WIDTH**2)
            divergence = (q * apart).sum().log() - (p * q.log()).sum()
            radial = (expmap0(y).square().sum(-1) - wanted).square().mean()
            # Neighbourhoods form first: points held at their radius cannot pass each other.
            (y.grad,) = torch.autograd.grad(divergence + (done > 0.3) * _RADIUS_WEIGHT * radial, y)
        optimizer.step()
    return expmap0(y.detach())


def mds(x: Tensor, c: float, seed: int) -> Tensor:
    """Metric MDS: distances in the plane approximate the geodesic ones."""
    start = _principal_plane(x).double().numpy()
    distances = _distances(x, c).double().numpy()
    points, _ = smacof(distances, init=start, n_init=1, eps=1e-6, random_state=seed)
    return torch.from_numpy(points)


def t_sne(x: Tensor, c: float, seed: int) -> Tensor:
    model = TSNE(perplexity=_perplexity(x), metric="precomputed", init="random", random_state=seed)
    return torch.from_numpy(model.fit_transform(_distances(x, c).numpy()))


PROJECTIONS = {"co-sne": co_sne, "mds": mds, "t-sne": t_sne}


def affinities(distances: Tensor, perplexity: float) -> Tensor:
    """SNE's joint probabilities: each row's Gaussian is bisected to the perplexity."""
    squared = (distances / distances.mean().clamp_min(1e-12)).square().fill_diagonal_(torch.inf)
    log_precision, step = torch.zeros(len(squared), 1), 8.0
    for _ in range(24):
        p = (-log_precision.exp() * squared).softmax(-1)
        too_wide = torch.special.entr(p).sum(-1, keepdim=True) > np.log(perplexity)
        log_precision, step = log_precision + torch.where(too_wide, step, -step), step / 2
    return (p + p.mT) / (2 * len(p))


def _distances(x: Tensor, c: float) -> Tensor:
    distances = pairwise_distance(x, x, c)
    return ((distances + distances.mT) / 2).fill_diagonal_(0)


def _perplexity(x: Tensor) -> float:
    return min(30.0, max(1.0, (len(x) - 1) / 3))


def _principal_plane(x: Tensor) -> Tensor:
    """The two leading principal components, with unit deviation overall."""
    padded = torch.nn.functional.pad(x - x.mean(0), (0, 1))
    plane = padded @ torch.linalg.svd(padded, full_matrices=False).Vh[:2].mT
    return plane / plane.std().clamp_min(1e-12)
