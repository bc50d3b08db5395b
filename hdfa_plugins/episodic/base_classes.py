"""What the base classes teach about new ones: a metric, prototype calibration and a prior."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hdfa_plugins._support.devices import identity_like
from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.core.preprocessing import FeatureTransform, bound
from hdfa_plugins.core.statistics import centred, principal_axes, within_classes
from hdfa_plugins.geometry.numerics import cholesky, exact_inner

SHRINKAGES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0)
NO_WHITENING = 1e6
_MAX_AXES = 128  # of the base classes' means that are boosted, which bounds an episode's cost
_BOOST_FLOOR = 0.25  # τ, in mean eigenvalues of B


def ascend(merit: Callable[..., float], *grids: Sequence[float]) -> tuple[float, ...]:
    """Coordinate ascent of `merit` over the grids, from their first values, until none gains."""
    merit, best, before = cache(merit), tuple(grid[0] for grid in grids), None
    while best != before:
        before = best
        for axis, grid in enumerate(grids):
            line = [(*best[:axis], value, *best[axis + 1 :]) for value in grid]
            best = max([best, *line], key=lambda point: merit(*point))
    return best


class BaseMetric(StoredModule):
    """Damps directions in which base classes spread, and boosts those in which their means differ.

        z = (S + shrinkage · mean eigenvalue · I)^−½ x,     z ← z + boost · B (B + τ)⁻¹ z

    S is the within-class covariance and B the second moment of the class means. With boost = 0
    this is plain whitening, a Mahalanobis metric as in Simple CNAPS (Bateni et al., 2020). Output
    is on the principal axes of S, with radius about 1.
    """

    basis: Tensor  # (d, d). Before `fit` it is empty, and the features keep their own axes.
    variances: Tensor
    class_means: Tensor
    shrinkage: Tensor
    boost: Tensor
    gain: Tensor
    axes: Tensor
    spectrum: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.transform = FeatureTransform(dim)
        self.register_buffer("basis", torch.zeros(0, 0))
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
        self.transform.observe(features, memory=0)
        means, spread = within_classes(self.transform(features), rows)
        variances, basis = principal_axes(spread.mT @ spread / max(1, len(rows) - len(means)))
        # An axis's sign is arbitrary. Keeping it lets trained ODEs survive a refit.
        # Contiguous, as a loaded one is, so that both round alike.
        cosines = (basis * self.basis).sum(0) if len(self.basis) else basis.diagonal()
        self.basis = (basis * torch.where(cosines < 0, -1, 1)).contiguous()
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
        x = self.transform(features)
        return x @ self.basis if len(self.basis) else x

    def base_directions(self, kept: Tensor | None = None) -> Tensor:
        """The base classes' means in the output space, at radius 1."""
        return nn.functional.normalize(self.stretch(self.class_means, kept), dim=-1)

    def stretch(self, x: Tensor, kept: Tensor | None = None) -> Tensor:
        return self.boosted(x * self.gain, kept)

    def boosted(self, z: Tensor, kept: Tensor | None = None, share: Tensor | float = 1.0) -> Tensor:
        """Whitened features (..., N, d) with that `share` of the boost, at a radius of about 1."""
        if not self.axes.shape[1]:
            return bound(z)
        along = z @ self.axes @ self.emphasis(kept) * (share * self.boost)
        return bound((along @ self.axes.mT).add_(z))

    def emphasis(self, kept: Tensor | None = None) -> Tensor:
        """B (B + τ)⁻¹, on the `axes`."""
        means, rank = (self.class_means * self.gain) @ self.axes, self.axes.shape[1]
        moment = exact_inner(means.mT if kept is None else means.mT * kept.unsqueeze(-2), means.mT)
        tau = _BOOST_FLOOR * means.square().sum() / rank + 1e-12
        identity = identity_like(rank, means)
        # It is I − τ (B + τ)⁻¹. A batched LU would go to MAGMA, which waits for the host.
        root = cholesky(moment + tau * identity)
        inverse = torch.linalg.solve_triangular(root, identity.expand_as(root), upper=False)
        return identity - tau * inverse.mT @ inverse


_SHARPNESS = 7.0  # from cosines to the logits that weigh the base classes


class PrototypeCalibration(StoredModule):
    """Rotates a class's mean, and moves its samples along. Its length and their spread stay.

        direction ← direction + weight / samples · Σ softmax(7 · cosines) · base class's direction

    Much of a few samples' mean is noise, and what it shares with base classes is less so. This
    follows TEEN (Wang et al., "Few-Shot Class-Incremental Learning via Training-Free Prototype
    Calibration", NeurIPS 2023).
    """

    weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(()))

    def forward(
        self, mean: Tensor, count: Tensor, base_directions: Tensor, kept: Tensor | None = None
    ) -> Tensor:
        """Turn means (..., ways, d) of `count` samples toward `kept` unit vectors (..., K, d)."""
        direction = normalize(mean, dim=-1)
        shares = (_SHARPNESS * direction @ base_directions.mT).exp()
        shares = normalize(shares if kept is None else shares * kept.unsqueeze(-2), 1, -1)
        turned = normalize(direction + self.weight / count * shares @ base_directions, dim=-1)
        return mean + mean.norm(dim=-1, keepdim=True) * (turned - direction)


_RIDGE = 0.5  # mean variances. New classes spread more widely than those a backbone trained on.


class ClassPrior(StoredModule):
    """The base classes as a prior for new ones: probabilistic LDA (Ioffe, 2006).

    On `axes`, samples vary by 1 about their class's mean, and means by `between` about 0.

    Given n samples of mean m, another sample of that class is then normal, with mean k m and
    variance 1 + k / n, where k = between / (between + 1 / n). There are no axes before `fit`.
    """

    centre: Tensor
    axes: Tensor
    between: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("axes", torch.zeros(dim, 0))
        self.register_buffer("between", torch.zeros(0))

    def is_set(self) -> bool:
        return bool(self.between.shape[0])

    def clear(self) -> None:
        self.axes, self.between = self.axes[:, :0].clone(), self.between[:0].clone()

    @torch.no_grad()
    def fit(self, features: Tensor, rows: Tensor) -> None:
        """Measure base features (N, d), whose classes are `rows` (N,)."""
        features = features.to(self.centre)
        self.centre = features.mean(0)
        unit = (features - self.centre).abs().mean().clamp_min(1e-30)
        means, spread = within_classes((features - self.centre) / unit, rows)
        variances, basis = principal_axes(spread.mT @ spread / max(1, len(rows) - len(means)))
        whiten = basis * (variances + _RIDGE * variances.mean()).rsqrt()
        _, values, rotation = torch.linalg.svd(means @ whiten, full_matrices=False)
        self.axes, self.between = whiten @ rotation.mT / unit, values**2 / len(means)

    def expect(self, support: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each class's next sample's mean and precision, from (..., ways, shots, d) features."""
        count, mean, _ = centred(self._placed(support), mask)
        trust = self.between / (self.between + 1 / count)
        return trust * mean, 1 / (1 + trust / count)

    def logits(self, query: Tensor, mean: Tensor, precision: Tensor) -> Tensor:
        """Log-densities (..., Q, ways), less a constant for each query."""
        z, weighted = self._placed(query), mean * precision
        constant = (precision.log() - mean * weighted).sum(-1).unsqueeze(-2)
        return (
            z @ weighted.mT
            + (constant - z**2 @ (precision - precision.mean(-2, keepdim=True)).mT) / 2
        )

    def _placed(self, features: Tensor) -> Tensor:
        return (features.to(self.centre.dtype) - self.centre) @ self.axes
