"""Placing an episode's features by its support set alone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins.geometry._numerics import promote
from hdfa_plugins.method.statistics.embedding import suits_root
from hdfa_plugins.method.statistics.moments import Moments


class SupportFrame(NamedTuple):
    """Centres features and scales them. All of it is differentiable.

    Features that look like a ReLU's may first get unit length. With so few samples, that validated
    better than the square root that larger fits take.
    """

    unit_length: Tensor
    centre: Tensor  # (..., 1, d)
    gain: Tensor  # (..., 1, 1)

    @classmethod
    def of(
        cls, support: Tensor, mask: Tensor | None, may_normalise: bool
    ) -> tuple["SupportFrame", Moments]:
        """The frame of (..., ways, shots, d) features, and their moments in it."""
        (support,) = promote(support)
        unit_length = suits_root(support) & may_normalise
        x = _normalised(support, unit_length)
        real = torch.ones_like(x[..., :1]) if mask is None else mask[..., None].to(x)
        size = (x.abs().mean(-1, True) * real).sum((-3, -2)) / real.sum((-3, -2))
        size = size.unsqueeze(-1).clamp_min(1e-30)
        count, mean, factor, residual, *_ = Moments.from_samples(x / size[..., None], size, mask)
        centre, freedom = mean.mean(-2, keepdim=True), count - 1
        within = (factor.square().sum((-2, -1)).unsqueeze(-1) * freedom).sum(-2, keepdim=True)
        within = within / freedom.sum(-2, keepdim=True).clamp_min(1)
        between = (mean - centre).square().sum(-1, keepdim=True).mean(-2, keepdim=True)
        gain = (within + between + 1e-8).rsqrt()
        # A support set is too small to show the shared covariance's axes, so it is taken as round.
        spectrum = (within * gain**2 + 1e-10).expand_as(centre) / support.shape[-1]
        parts = count, (mean - centre) * gain, factor * gain[..., None], residual, spectrum
        moments = Moments(*parts, shared_from="nothing", origin=-centre * gain)
        return cls(unit_length, centre * size, gain / size), moments

    def __call__(self, features: Tensor) -> Tensor:
        if features.shape[-1] != self.centre.shape[-1]:
            raise ValueError(
                f"The queries have {features.shape[-1]} dimensions, and the support "
                f"{self.centre.shape[-1]}. Make both with the same backbone."
            )
        return (
            _normalised(features.to(self.centre.dtype), self.unit_length) - self.centre
        ) * self.gain


def _normalised(x: Tensor, wanted: Tensor) -> Tensor:
    return torch.where(wanted, nn.functional.normalize(x, dim=-1, eps=1e-18), x)
