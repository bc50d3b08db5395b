"""What the base classes say about which directions tell classes apart."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import identity_like
from hdfa_plugins._support.modules import GrowingModule
from hdfa_plugins.geometry._numerics import cholesky, exact_inner
from hdfa_plugins.method.statistics.embedding import Embedding, bound
from hdfa_plugins.method.statistics.moments import principal_axes, within_classes

SHRINKAGES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0)
NO_WHITENING = 1e6
_MAX_AXES = 128
_BOOST_FLOOR = 0.25  # τ, in mean eigenvalues of B


def ascend(merit: Callable[..., float], *grids: Sequence[float]) -> tuple[float, ...]:
    """Maximise `merit` over one grid at a time, from their first values, until none gains."""
    merit, best, before = cache(merit), tuple(grid[0] for grid in grids), None
    while best != before:
        before = best
        for axis, grid in enumerate(grids):
            line = [(*best[:axis], value, *best[axis + 1 :]) for value in grid]
            best = max([best, *line], key=lambda point: merit(*point))
    return best


class BaseMetric(GrowingModule):
    """Damps directions in which base classes spread, and boosts those in which their means differ.

        z = (S + shrinkage · mean eigenvalue · I)^−½ x,     z ← z + boost · B (B + τ)⁻¹ z

    S is the within-class covariance and B the second moment of the class means. With boost = 0
    this is plain whitening. Output is on the principal axes of S, with radius about 1.
    """

    basis: Tensor
    variances: Tensor
    class_means: Tensor
    shrinkage: Tensor
    boost: Tensor
    gain: Tensor
    axes: Tensor
    spectrum: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.embedding = Embedding(dim)
        self.register_buffer("basis", torch.eye(dim))
        self.register_buffer("variances", torch.full((dim,), 0.5 / dim))
        self.register_buffer("class_means", torch.zeros(0, dim))
        self.register_buffer("shrinkage", torch.tensor(4.0))
        self.register_buffer("boost", torch.tensor(0.0))
        self.register_buffer("gain", torch.ones(dim))
        self.register_buffer("axes", torch.zeros(dim, 0))
        self.register_buffer("spectrum", self.variances.clone())

    @torch.no_grad()
    def fit(self, features: Tensor, rows: Tensor) -> None:
        """Measure base features (N, d), whose classes `rows` (N,) count from 0 without gaps."""
        self.embedding.observe(features, memory=0)
        means, spread = within_classes(self.embedding(features), rows)
        variances, basis = principal_axes(spread.mT @ spread / max(1, len(rows) - len(means)))
        # An axis's sign is arbitrary. Keeping it lets trained flows survive a refit.
        # Contiguous, as a loaded one is, so that both round alike.
        self.basis = (basis * torch.where((basis * self.basis).sum(0) < 0, -1, 1)).contiguous()
        self.variances, self.class_means = variances, means @ self.basis
        self.adjust(float(self.shrinkage), float(self.boost))

    @torch.no_grad()
    def adjust(self, shrinkage: float, boost: float) -> None:
        self.shrinkage.fill_(shrinkage)
        self.boost.fill_(boost)
        gain = (self.variances + shrinkage * self.variances.mean()).rsqrt()
        between = self.class_means.square().sum(0) / max(1, len(self.class_means))
        self.gain = gain * (gain**2 @ (self.variances + between)).rsqrt()
        self.spectrum = self.variances * self.gain**2
        axes = torch.linalg.svd(self.class_means * self.gain, full_matrices=False).Vh
        self.axes = axes[:_MAX_AXES].mT.contiguous()

    def forward(self, features: Tensor, kept: Tensor | None = None) -> Tensor:
        """(..., N, d) -> (..., N, d). `kept` (..., base classes) hides an episode's own classes."""
        return self.stretch(self.rotate(features), kept)

    def rotate(self, features: Tensor) -> Tensor:
        """The part of `forward` that the shrinkage and the boost do not change."""
        return self.embedding(features) @ self.basis

    def landmarks(self, kept: Tensor | None = None) -> Tensor:
        """The base classes' means in the output space, at radius 1."""
        return nn.functional.normalize(self.stretch(self.class_means, kept), dim=-1)

    def stretch(self, x: Tensor, kept: Tensor | None = None) -> Tensor:
        return self.boosted(x * self.gain, kept)

    def boosted(self, z: Tensor, kept: Tensor | None = None, share: Tensor | float = 1.0) -> Tensor:
        """Whitened features (..., N, d) with that `share` of the boost, at a radius of about 1."""
        if not self.axes.shape[1]:
            return bound(z, 1.0)
        along = z @ self.axes @ self.emphasis(kept) * (share * self.boost)
        return bound((along @ self.axes.mT).add_(z), 1.0)

    def emphasis(self, kept: Tensor | None = None) -> Tensor:
        """B (B + τ)⁻¹, on the `axes`."""
        means, rank = (self.class_means * self.gain) @ self.axes, self.axes.shape[1]
        moment = exact_inner(means.mT if kept is None else means.mT * kept.unsqueeze(-2), means.mT)
        tau, identity = (
            _BOOST_FLOOR * means.square().sum() / rank + 1e-12,
            identity_like(rank, means),
        )
        # It is I − τ (B + τ)⁻¹. A batched LU would go to MAGMA, which waits for the host.
        root = cholesky(moment + tau * identity)
        inverse = torch.linalg.solve_triangular(root, identity.expand_as(root), upper=False)
        return identity - tau * inverse.mT @ inverse
