"""The base classes as a prior for new ones: probabilistic LDA, on features as they are."""

import torch
from torch import Tensor

from hdfa_plugins._support.modules import GrowingModule
from hdfa_plugins.method.statistics.moments import centred, principal_axes, within_classes

_RIDGE = 0.5  # mean variances. New classes spread more widely than those a backbone trained on.


class ClassPrior(GrowingModule):
    """On `axes`, samples vary by 1 about their class's mean, and means by `between` about 0.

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
        _, values, turn = torch.linalg.svd(means @ whiten, full_matrices=False)
        self.axes, self.between = whiten @ turn.mT / unit, values**2 / len(means)

    def expect(self, support: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each class's next sample's mean and precision, from (..., ways, shots, d) features."""
        count, mean, _ = centred(self._placed(support), mask)
        trust = self.between / (self.between + 1 / count)
        return trust * mean, 1 / (1 + trust / count)

    def logits(self, query: Tensor, mean: Tensor, precision: Tensor) -> Tensor:
        """Log-densities (..., Q, ways), less a constant for each query."""
        z, pull = self._placed(query), mean * precision
        own = (precision.log() - mean * pull).sum(-1).unsqueeze(-2)
        return z @ pull.mT + (own - z**2 @ (precision - precision.mean(-2, keepdim=True)).mT) / 2

    def _placed(self, features: Tensor) -> Tensor:
        return (features.to(self.centre.dtype) - self.centre) @ self.axes
