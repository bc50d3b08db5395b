"""Synthetic classes between pairs of real ones, and the regulariser that places them."""

import torch
from torch import Tensor, nn

from hdfa_plugins.core.distributions import Classes
from hdfa_plugins.core.flows import Flow, bounded_exp, flow_vector, to_fixed_axes
from hdfa_plugins.core.settings import Settings

Pairs = tuple[Tensor, Tensor]


def nearest_pairs(prototype: Tensor, budget: int) -> Pairs:
    """Indices i < j, each (..., P), of the `budget` pairs whose prototypes point most alike."""
    count = prototype.shape[-2]
    first, second = torch.triu_indices(count, count, 1, device=prototype.device)
    direction = nn.functional.normalize(prototype.detach(), dim=-1)
    likeness = (direction @ direction.mT)[..., first, second]
    chosen = likeness.topk(min(budget, len(first))).indices
    return first[chosen], second[chosen]


def hierarchy_penalty(
    synthetic: Tensor, first: Tensor, second: Tensor, settings: Settings
) -> Tensor:
    """R = 2 r_k − r_i − r_j + h max(0, γ(r_i + r_j) − r_k), from tangent prototypes (..., P, d).

    R draws a synthetic class toward the origin; only h > 2 stops it short of there.
    """
    r_k, r_i, r_j = (2 * p.norm(dim=-1) for p in (synthetic, first, second))
    floor = (settings.hierarchy_margin * (r_i + r_j) - r_k).relu()
    return (2 * r_k - r_i - r_j + settings.hierarchy_hinge * floor).mean(-1)


class Synthesiser(nn.Module):
    """F4, F5 and F6: class i plus a learned offset, which starts at half the way to class j."""

    def __init__(self, dim: int, settings: Settings, flows: bool) -> None:
        super().__init__()
        self.settings = settings
        size = (settings.flow_width, settings.flow_steps)
        self.prototype_flow = Flow(dim, dim, *size) if flows else None
        self.mean_flow = Flow(dim, dim, *size) if flows else None
        self.covariance_flow = Flow(2, dim, *size) if flows else None

    def forward(
        self, real: Classes, basis: Tensor | None, pairs: Pairs | None = None
    ) -> tuple[Classes, Tensor]:
        """The synthetic classes and their hierarchy penalty (...)."""
        # Each parent gives half the rank, so that synthetic classes cost what real ones do.
        halved = real.with_rank(real.factor.shape[-2] // 2)
        pairs = pairs or nearest_pairs(real.prototype, self.settings.pairs)
        first, second = (_take(halved, i) for i in pairs)
        prototype_offset = (second.prototype - first.prototype) / 2
        mean_offset = (second.mean - first.mean) / 2
        log_shares = torch.zeros_like(mean_offset[..., :1]).expand(*mean_offset.shape[:-1], 2)
        if self.prototype_flow and self.mean_flow and self.covariance_flow:
            context = to_fixed_axes(first.prototype + prototype_offset, basis)
            prototype_offset = flow_vector(self.prototype_flow, prototype_offset, context, basis)
            mean_offset = flow_vector(self.mean_flow, mean_offset, context, basis)
            log_shares = self.covariance_flow(log_shares, context)
        # Σ = (Σ_i + Σ_j)/2 at the start. Averaging the factors instead would halve the variance.
        share_i, share_j = (bounded_exp(log_shares) / 2).chunk(2, -1)
        factors = [
            first.factor * share_i.sqrt()[..., None],
            second.factor * share_j.sqrt()[..., None],
        ]
        synthetic = Classes(
            first.prototype + prototype_offset,
            first.mean + mean_offset,
            share_i * first.diagonal + share_j * second.diagonal,
            torch.cat(factors, -2),
        )
        prototypes = synthetic.prototype, first.prototype, second.prototype
        return synthetic, hierarchy_penalty(*prototypes, self.settings)


def _take(classes: Classes, index: Tensor) -> Classes:
    """Each episode's own classes at `index` (..., P)."""
    batch, count = index.shape[:-1], classes.prototype.shape[-2]
    offset = torch.arange(batch.numel(), device=index.device).view(*batch, 1) * count
    flat = Classes(*(part.flatten(0, len(batch)) for part in classes)).select(
        (index + offset).flatten()
    )
    return Classes(*(part.unflatten(0, index.shape) for part in flat))
