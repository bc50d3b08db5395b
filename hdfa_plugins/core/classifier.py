"""The classifier layer, with both readouts."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hdfa_plugins.core import readout as fitted
from hdfa_plugins.core.embedding import Embedding
from hdfa_plugins.core.modules import GrowingModule, check_finite, rows_of
from hdfa_plugins.core.settings import Readout, Settings
from hdfa_plugins.geometry._hyperboloid import gram_distance
from hdfa_plugins.geometry._numerics import full_precision

ABSENT = -1000.0  # The logit of a class that is not known: finite, as Avalanche's own masks are.
_RUNNING_SAMPLES = 2048


class HyperbolicClassifier(GrowingModule):
    """A last layer that scores (N, in_features) features by softmax(−scale · d(x, w)).

    Column k of the output is class id k. Features are centred and their radius is bounded, by
    statistics that follow the training batches as a batch norm's do.

    Once HDFA has fitted the layer, eval mode uses `readout`: "distance" is the paper's, and
    "likelihood" adds each class's log-density to that logit.
    """

    classes: Tensor
    geometry: Tensor  # |c| and the scale
    settled: Tensor  # Class statistics depend on the centre, so it stops moving once there are any.

    def __init__(
        self,
        in_features: int,
        num_classes: int = 0,
        *,
        curvature: float = Settings.curvature,
        scale: float = Settings.scale,
        readout: Readout = Settings.readout,
    ) -> None:
        super().__init__()
        Settings(curvature=curvature, scale=scale, readout=readout)
        self.in_features, self.readout = in_features, readout
        self.embedding = Embedding(in_features)
        self.density = _FittedDensity()
        self.register_buffer("classes", torch.arange(num_classes))
        self.register_buffer("geometry", torch.tensor([-curvature, scale]))
        self.register_buffer("settled", torch.tensor(False))
        self.weight = nn.Parameter(torch.zeros(num_classes, in_features))

    @property
    def curvature(self) -> float:
        return -float(self.geometry[0])

    @curvature.setter
    def curvature(self, value: float) -> None:
        Settings(curvature=value)
        self.geometry = self.geometry.new_tensor([-value, float(self.geometry[1])])

    @property
    def scale(self) -> float:
        return float(self.geometry[1])

    def add_classes(self, ids: Iterable[int]) -> None:
        """Grow to cover the class ids. `weight` is then a new parameter: tell your optimiser."""
        new = sorted({int(k) for k in ids} - set(self.classes.tolist()))
        if not new:
            return
        if new[0] < 0:
            raise ValueError(
                f"Class ids index the logits, so they count from 0, but one is {new[0]}."
            )
        self.classes = torch.cat([self.classes, self.classes.new_tensor(new)])
        grown = nn.functional.pad(self.weight.detach(), (0, 0, 0, len(new)))
        self.weight = nn.Parameter(grown, self.weight.requires_grad)

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            self._observe(features)
        return self._scores(features, use_fit=not self.training)

    def _scores(self, features: Tensor, use_fit: bool = True) -> Tensor:
        if not len(self.classes):
            return features.new_zeros(*features.shape[:-1], 1)
        with full_precision(features.device):
            x, ids = self.embedding(features), self.classes
            logits = self._logits(x, self._tangent(self.weight))
            if use_fit and len(self.density.rows):
                logits, ids = logits[..., self.density.rows], ids[self.density.rows]
                if self.readout == "likelihood":
                    logits = logits + self.density(x, self._kappa())
                logits = logits.log_softmax(-1).clamp_min(ABSENT / 2)
        output = logits.new_full((*logits.shape[:-1], int(self.classes.max()) + 1), ABSENT)
        return output.index_copy(-1, ids, logits)

    def extra_repr(self) -> str:
        return f"{self.in_features}, classes={len(self.classes)}, readout={self.readout!r}"

    def _observe(self, features: Tensor) -> None:
        if not self.settled:
            check_finite(features, "The features", "Check the inputs, or lower the learning rate.")
            self.embedding.observe(features.reshape(-1, features.shape[-1]), _RUNNING_SAMPLES)

    def _kappa(self) -> Tensor:
        return self.geometry[0].sqrt()

    def _tangent(self, weight: Tensor) -> Tensor:
        """Weights are stored so that logits answer a gradient step alike at any scale."""
        return weight * (4 / self.geometry[1]).clamp_max(1)

    def _stored(self, tangent: Tensor) -> Tensor:
        return tangent * (self.geometry[1] / 4).clamp_min(1)

    def _logits(self, x: Tensor, weights: Tensor) -> Tensor:
        # Measuring from the origin's distance leaves the softmax as it is, and the logits near 0.
        distances = gram_distance(x.reshape(-1, x.shape[-1]), weights, self._kappa())
        from_origin = 2 * x.norm(dim=-1, keepdim=True)
        return self.geometry[1] * (from_origin - distances.view(*x.shape[:-1], len(weights)))

    @torch.no_grad()
    def _install(self, ids: Tensor, result: fitted.Readout, basis: Tensor, weights: bool) -> None:
        """Take a fit that was made on the axes `basis`, with or without its weights."""
        self.add_classes(ids.tolist())
        rows = rows_of(self.classes, ids)
        scale = result.scale if weights else self.geometry[1]
        self.geometry = torch.stack([result.kappa.squeeze() ** 2, scale]).to(self.geometry)
        if weights:
            self.weight[rows] = self._stored(result.weights[: len(ids)] @ basis.mT)
        self.density.hold(rows, result, basis)


class _FittedDensity(GrowingModule):
    """The likelihood readout's state. `rows` are the classifier's rows that were fitted."""

    rows: Tensor
    basis: Tensor
    evidence: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, dtype=torch.long))
        for name in ("basis", "evidence", *fitted.Density._fields):
            self.register_buffer(name, torch.zeros(0))

    def clear(self) -> None:
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, buffer.new_zeros(0))

    def hold(self, rows: Tensor, result: fitted.Readout, basis: Tensor) -> None:
        self.clear()
        self.rows = rows
        if result.density is not None:
            # Laid out as a saved file's tensors are, so that a loaded copy rounds alike.
            self.basis, self.evidence = basis.contiguous(), result.evidence.detach().clone()
            for name, value in result.density._asdict().items():
                setattr(self, name, value.contiguous())

    def forward(self, x: Tensor, kappa: Tensor) -> Tensor:
        if not len(self.basis):
            raise ValueError(
                "This classifier was fitted for the distance readout and holds no densities. "
                "Fit it with readout='likelihood', which serves both."
            )
        density = fitted.Density(*(getattr(self, name) for name in fitted.Density._fields))
        likelihood = density.log_likelihood(x.reshape(-1, x.shape[-1]) @ self.basis, kappa)
        relative = likelihood - likelihood.amax(-1, keepdim=True)
        return (self.evidence * relative).view(*x.shape[:-1], len(self.rows))
