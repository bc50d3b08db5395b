"""The classifier layer, with both readouts."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import GrowingModule, check_finite, rows_of
from hdfa_plugins.geometry._numerics import full_precision
from hdfa_plugins.method.embedding import Embedding
from hdfa_plugins.method.readout import Density, Readout
from hdfa_plugins.method.settings import ReadoutName, Settings

ABSENT = -1000.0  # The logit of a class that is not known: finite, as Avalanche's own masks are.
_RUNNING_SAMPLES = 2048


class HyperbolicClassifier(GrowingModule):
    """A last layer that scores (N, in_features) features by softmax(−scale · d(x, w)).

    Column k of the output is class id k. Features are centred and their radius is bounded, by
    statistics that follow the training batches as a batch norm's do.

    Once HDFA has fitted the layer, eval mode uses `readout`: "distance" is the paper's, and
    "likelihood" adds each class's log-density to that logit.

    Args:
        in_features: The width of the features.
        num_classes: The classes to start with. `add_classes` adds more.
        curvature: Of the ball; negative.
        scale: Of the logits.
        readout: "likelihood" or "distance".

    Example:
        >>> network = nn.Sequential(nn.Linear(8, 4), HyperbolicClassifier(4, 3))
        >>> network(torch.randn(5, 8)).shape
        torch.Size([5, 3])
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
        readout: ReadoutName = Settings.readout,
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
            self.observe(features)
        return self.scores(features, use_fit=not self.training)

    def scores(self, features: Tensor, use_fit: bool = True) -> Tensor:
        """The output in eval mode; without `use_fit`, by the weights as they are."""
        if not len(self.classes):
            return features.new_zeros(*features.shape[:-1], 1)
        with full_precision(features.device):
            x, weights, ids = self.embedding(features), self.to_tangent(self.weight), self.classes
            if use_fit and len(rows := self.density.rows):
                readout = self._by_distance(weights[rows])
                if self.readout == "likelihood":
                    readout = self.density.join(readout)
                logits = readout.logits(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], len(rows))
                logits, ids = logits.log_softmax(-1).clamp_min(ABSENT / 2), ids[rows]
            else:
                logits = self.distance_logits(x, weights)
        output = logits.new_full((*logits.shape[:-1], int(self.classes.max()) + 1), ABSENT)
        return output.index_copy(-1, ids, logits)

    def extra_repr(self) -> str:
        return f"{self.in_features}, classes={len(self.classes)}, readout={self.readout!r}"

    def observe(self, features: Tensor) -> None:
        """Let the centre and the scale follow a training batch, until they have settled."""
        if not self.settled:
            check_finite(features, "The features", "Check the inputs, or lower the learning rate.")
            self.embedding.observe(features.reshape(-1, features.shape[-1]), _RUNNING_SAMPLES)

    @property
    def kappa(self) -> Tensor:
        return self.geometry[0].sqrt()

    def to_tangent(self, weight: Tensor) -> Tensor:
        """Weights are stored so that logits answer a gradient step alike at any scale."""
        return weight * (4 / self.geometry[1]).clamp_max(1)

    def from_tangent(self, tangent: Tensor) -> Tensor:
        return tangent * (self.geometry[1] / 4).clamp_min(1)

    def distance_logits(self, x: Tensor, weights: Tensor) -> Tensor:
        """The logits of embedded features against any tangent weights, for training."""
        logits = self._by_distance(weights).logits(x.reshape(-1, x.shape[-1]))
        # Measuring from the origin's distance leaves the softmax as it is, and the logits near 0.
        from_origin = 2 * self.geometry[1] * x.norm(dim=-1, keepdim=True)
        return logits.view(*x.shape[:-1], len(weights)) + from_origin

    def _by_distance(self, weights: Tensor) -> Readout:
        scale = self.geometry[1]
        return Readout(weights, len(weights), self.kappa, scale, 0 * scale, None)

    @torch.no_grad()
    def install(self, ids: Tensor, result: Readout, basis: Tensor, weights: bool) -> None:
        """Take a fit that was made on the axes `basis`, with or without its weights."""
        self.add_classes(ids.tolist())
        rows = rows_of(self.classes, ids)
        scale = result.scale if weights else self.geometry[1]
        self.geometry = torch.stack([result.kappa.squeeze() ** 2, scale]).to(self.geometry)
        if weights:
            self.weight[rows] = self.from_tangent(result.weights[: len(ids)] @ basis.mT)
        self.density.hold(rows, result, basis)


class _FittedDensity(GrowingModule):
    """The likelihood readout's state. `rows` are the classifier's rows that were fitted."""

    rows: Tensor
    basis: Tensor
    evidence: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, dtype=torch.long))
        for name in ("basis", "evidence", *Density._fields):
            self.register_buffer(name, torch.zeros(0))

    def clear(self) -> None:
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, buffer.new_zeros(0))

    def hold(self, rows: Tensor, result: Readout, basis: Tensor) -> None:
        self.clear()
        self.rows = rows
        if result.density is not None:
            # Laid out as a saved file's tensors are, so that a loaded copy rounds alike.
            self.basis, self.evidence = basis.contiguous(), result.evidence.detach().clone()
            for name, value in result.density._asdict().items():
                setattr(self, name, value.contiguous())

    def join(self, readout: Readout) -> Readout:
        if not len(self.basis):
            raise ValueError(
                "This classifier was fitted for the distance readout and holds no densities. "
                "Fit it with readout='likelihood', which serves both."
            )
        density = Density(*(getattr(self, name) for name in Density._fields))
        return readout._replace(evidence=self.evidence, density=density, basis=self.basis)
