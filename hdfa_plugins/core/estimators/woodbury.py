"""The inverse of a covariance that is round but for a few directions."""

import torch
from torch import Tensor

from hdfa_plugins._support.devices import at_once
from hdfa_plugins.geometry.numerics import cholesky, exact_inner


def invert(factor: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """With F = factor · gain, Woodbury gives (I + FᵀF)⁻¹ = I − DᵀD. D, and log det(I + FᵀF)."""
    identity = torch.eye(factor.shape[-2], dtype=factor.dtype, device=factor.device)
    # A few classes at a time, so that no copy of all factors is made.
    most, downdates, log_dets = at_once(factor.device, factor[..., :1, :, :].numel()), [], []
    for part, own in zip(factor.split(most, -3), gain.split(most, -2), strict=True):
        scaled = part * own.unsqueeze(-2)
        inner = exact_inner(scaled, scaled)
        root = cholesky(torch.addcmul(inner + identity, identity, inner, value=1e-5))
        downdates.append(torch.linalg.solve_triangular(root, scaled, upper=False).contiguous())
        log_dets.append(2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True))
    return torch.cat(downdates, -3), torch.cat(log_dets, -2)
