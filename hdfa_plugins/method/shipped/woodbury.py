"""The inverse of a covariance that is round but for a few directions."""

import torch
from torch import Tensor

_AT_ONCE = 256  # classes, so that no copy of all factors is made


def invert(factor: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """With F = factor · gain, Woodbury gives (I + FᵀF)⁻¹ = I − DᵀD. D, and log det(I + FᵀF)."""
    identity = torch.eye(factor.shape[-2], dtype=factor.dtype, device=factor.device)
    downdates, log_dets = [], []
    for part, own in zip(factor.split(_AT_ONCE, -3), gain.split(_AT_ONCE, -2), strict=True):
        scaled = part * own.unsqueeze(-2)
        inner = scaled @ scaled.mT
        root = torch.linalg.cholesky_ex(inner + identity * (1 + 1e-5 * inner)).L
        downdates.append(torch.linalg.solve_triangular(root, scaled, upper=False).contiguous())
        log_dets.append(2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True))
    return torch.cat(downdates, -3), torch.cat(log_dets, -2)
