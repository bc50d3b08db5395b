"""From a backbone's features, of any scale, to tangent vectors of radius about 1."""

import torch
from torch import Tensor, nn

# The radius is bounded softly, so that features of different norms keep different radii.
_SOFTNESS2 = 0.1


def bound(x: Tensor, typical2: Tensor | float) -> Tensor:
    """Scale (..., d) vectors: squared norm `typical2` gets radius 1, and none gets 1.05."""
    norm2 = x.square().sum(-1, keepdim=True)
    return x * ((norm2 + _SOFTNESS2 * typical2 + 1e-20) / (1 + _SOFTNESS2)).rsqrt()


class Embedding(nn.Module):
    """Centres features and bounds their radius. The centre and the scale come from the data."""

    centre: Tensor
    typical2: Tensor
    observed: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("typical2", torch.ones(()))
        self.register_buffer("observed", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def observe(self, features: Tensor, memory: int | None = None) -> None:
        """Take in (N, d) features, remembering at most `memory` earlier ones."""
        features = features.to(self.centre)
        earlier = self.observed.clamp(0, memory)
        share = (len(features) / (earlier + len(features))).to(features)
        mean = features.mean(0)
        step = mean - self.centre
        spread = (features - mean).square().sum(-1).mean() + (1 - share) * step.square().sum()
        # New tensors, not updates in place: an earlier forward pass may still need the old ones.
        self.typical2 = self.typical2.lerp(spread, share)
        self.centre = self.centre + share * step
        self.observed = self.observed + len(features)

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[-1] != len(self.centre):
            raise ValueError(
                f"Features have {features.shape[-1]} dimensions, but this classifier was made for "
                f"{len(self.centre)}. Use the backbone that it was fitted with."
            )
        # Until two features differ there is no scale, and so no finite gradient.
        features = features.where(self.typical2 > 0, features.detach())
        return bound(features.to(self.centre.dtype) - self.centre, self.typical2)
