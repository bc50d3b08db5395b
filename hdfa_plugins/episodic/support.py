"""Preparing a support set: merging its near copies, and scaling features by it alone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.core.preprocessing import suits_tukey
from hdfa_plugins.core.statistics import Moments, centred
from hdfa_plugins.geometry.numerics import exact_inner, promote

# The share of pairs of different samples of a class that may pass for near copies, in up to five
# shots. It halves each time that a sample's classmates double. Chosen on CIFAR-100 training images.
_MISTAKEN = 0.04
_CLASSMATES = 4
_HALVINGS = 7  # Beyond the 257 shots that these cover, copies do no harm.
_ROUNDING = 1e-4  # the least radius, which rounding leaves between exact copies


class NearDuplicates(StoredModule):
    """Replaces samples of a class that lie unusually close together by their mean.

    They would otherwise pass for many samples of a class that hardly varies, whose queries are then
    rejected. Squared distances are between unit vectors, and count as shares of the support's mean
    one, so that the radii carry over to other domains.
    """

    radii: Tensor  # for ever more shots. There are none before `fit`.

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("radii", torch.zeros(0))

    @torch.no_grad()
    def fit(self, features: Tensor, rows: Tensor) -> None:
        """From base features (N, d) that lie class by class, in random order within each."""
        features = normalize(features)
        pairs = (features[1:] - features[:-1]).square().sum(1)[rows[1:] == rows[:-1]]
        shares = (pairs / (2 * features.var(0).sum() + 1e-30)).float().cpu()
        levels = _MISTAKEN / 2 ** torch.arange(_HALVINGS, device="cpu")
        radii = shares.quantile(levels.to(shares)) if len(shares) else 0 * levels
        self.radii = radii.clamp_min(_ROUNDING).to(self.radii)

    def forward(self, support: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The (..., ways, shots, d) support with each group in its first place, and a new mask."""
        shots = support.shape[-2]
        if not len(self.radii) or not 1 < shots <= 1 + _CLASSMATES * 2 ** (_HALVINGS - 1):
            return support, mask
        count, means, deviations = centred(normalize(support.detach(), dim=-1), mask)
        norms = deviations.square().sum(-1, keepdim=True)
        distances = norms + norms.mT - 2 * exact_inner(deviations, deviations)
        apart = (means - means.mean(-2, keepdim=True)).square().sum(-1, keepdim=True)
        variance = apart.sum(-2, True) / max(1, means.shape[-2] - 1) + (norms.sum(-2) / count).mean(
            -2, True
        )
        level = ((count - 1) / _CLASSMATES).clamp_min(1).log2().ceil().long()
        near = distances <= (2 * variance * self.radii[level])[..., None]
        real = torch.ones_like(near[..., 0]) if mask is None else mask
        linked = (near & real[..., None] & real[..., None, :]).to(support.dtype)
        for _ in range(2):  # Views that are joined through up to three others are one group too.
            linked = (linked @ linked).sign()
        first = real & ~linked.tril(-1).bool().any(-1)
        return linked @ support / linked.sum(-1, True).clamp_min(1), first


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
        unit_length = suits_tukey(support) & may_normalise
        x = _normalised(support, unit_length)
        real = torch.ones_like(x[..., :1]) if mask is None else mask[..., None].to(x)
        size = (x.abs().mean(-1, True) * real).sum((-3, -2)) / real.sum((-3, -2))
        size = size.unsqueeze(-1).clamp_min(1e-30)
        count, mean, factor, residual, *_ = Moments.from_samples(x / size[..., None], size, mask)
        centre, dof = mean.mean(-2, keepdim=True), count - 1
        within = (factor.square().sum((-2, -1)).unsqueeze(-1) * dof).sum(-2, keepdim=True)
        within = within / dof.sum(-2, keepdim=True).clamp_min(1)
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
