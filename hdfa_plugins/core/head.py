"""The classifier as a layer of a network, and the fitted state that it answers from."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.devices import at_once, full_precision, sent
from hdfa_plugins._support.modules import StoredModule, check_finite, rows_of
from hdfa_plugins._support.structures import under
from hdfa_plugins._support.torch_internals import on_host
from hdfa_plugins.core.distributions import DENSITIES, UNLIKELY, Density, Readout
from hdfa_plugins.core.preprocessing import FeatureTransform
from hdfa_plugins.core.settings import ReadoutName, Settings

_RUNNING_SAMPLES = 2048  # The centre follows about so many of the latest training features.
_CHUNK_FILLS = 8  # The products of one chunk of queries hold this many times `at_once` numbers.


class FittedState(StoredModule):
    """What a fit leaves beside the weights. The density's arrays are a submodule of its name."""

    rows: Tensor  # of the classifier, for the fitted classes; empty before a fit
    basis: Tensor  # (d, d): the density's axes

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, dtype=torch.long))
        self.register_buffer("basis", torch.zeros(0))
        self.kind: type[Density] = Density  # The base class stands for no density.
        self.register_load_state_dict_pre_hook(_make_room_for_density)

    def density(self) -> Any:
        if self.kind is Density:
            return None
        arrays = self.get_submodule(self.kind.name).named_buffers(remove_duplicate=False)
        return self.kind.from_arrays(dict(arrays))

    def set(self, rows: Tensor, basis: Tensor, density: Density | None) -> None:
        self.forget()
        self.rows = rows
        if density is not None:
            self.basis = basis.contiguous()
            self._set_density(type(density), density.arrays())

    def forget(self) -> None:
        self.rows, self.basis = self.rows.new_zeros(0), self.basis.new_zeros(0)
        self._set_density(Density, {})

    def _set_density(self, kind: type[Density], arrays: dict[str, Tensor]) -> None:
        if self.kind is not Density:
            delattr(self, self.kind.name)
        self.kind = kind
        if arrays:
            self.add_module(kind.name, holder := nn.Module())
            for name, tensor in arrays.items():
                # Laid out as a saved file's tensors are, so that a loaded copy rounds alike.
                holder.register_buffer(name, tensor.detach().contiguous())


def _make_room_for_density(
    fit: FittedState, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """A state dict may hold any kind of density, or none."""
    if f"{prefix}rows" not in state:
        return
    fit._set_density(Density, {})
    for name, kind in DENSITIES.items():
        if stored := under(f"{prefix}{name}.", state):
            like = {True: fit.basis, False: fit.rows}
            room = {n: like[t.is_floating_point()].new_empty(t.shape) for n, t in stored.items()}
            kind.from_arrays(room)  # It refuses a density that lacks a field.
            fit._set_density(kind, room)


class HyperbolicClassifier(StoredModule):
    """A last layer that scores (N, in_features) features by softmax(−scale · d(x, w)).

    Column k of the output is class id k. Features are centred and their radius is bounded, by
    statistics that follow the training batches as a batch norm's do.

    Once HDFA has fitted the layer, eval mode uses `readout`: "distance" is the paper's, and
    "likelihood" scores by each class's log-density and that distance together.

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
    temperature: Tensor  # of a fitted readout
    log_priors: Tensor  # by class id; empty where all classes are alike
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
        self.transform = FeatureTransform(in_features)
        self.fit = FittedState()
        self.register_buffer("classes", torch.arange(num_classes))
        self.register_buffer("geometry", torch.tensor([-curvature, scale]))
        self.register_buffer("temperature", torch.tensor(1.0))
        self.register_buffer("log_priors", torch.zeros(0))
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
        self.classes = torch.cat([self.classes, sent(new, self.classes.device)])
        grown = nn.functional.pad(self.weight.detach(), (0, 0, 0, len(new)))
        self.weight = nn.Parameter(grown, self.weight.requires_grad)

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            self.observe(features)
        return self.scores(features, use_fit=not self.training)

    def scores(self, features: Tensor, use_fit: bool = True, width: int = 0) -> Tensor:
        """The output in eval mode. Without `use_fit`, it is by the distances to the weights alone.

        An export cannot read the number of columns from `classes`, so it needs their `width`.
        """
        if not len(self.classes):
            return features.new_zeros(*features.shape[:-1], 1)
        with full_precision(features.device):
            if use_fit and len(self.fit.rows):
                readout, ids = self.fitted(self.readout), self.classes[self.fit.rows]
                flat = features.reshape(-1, features.shape[-1])
                parts = [readout.logits(self.inputs(part)) for part in self.chunks(flat)]
                logits = torch.cat(parts).view(*features.shape[:-1], len(ids))
                logits = self.log_probabilities(logits)
            else:
                weights, ids = self.to_tangent(self.weight), self.classes
                logits = self.distance_logits(self.transform(features), weights)
        return widened(logits, ids, width or int(on_host(self.classes).max()) + 1)

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """Apply the temperature and the priors, and shorten the tail to suit any loss."""
        logits = logits / self.temperature
        if len(self.log_priors):
            logits = logits + self.log_priors[self.classes[self.fit.rows]]
        return self.fit.kind.shorten_tail(logits.log_softmax(-1))

    def by_class(self) -> Callable[[Tensor], Tensor]:
        """(N, d) features to log-probabilities of the fitted classes, in order of their ids.

        What does not depend on the query is computed once, so it holds until the next fit.
        """
        return partial(self.read, self.fitted(self.readout).fixed(), self.columns_by_id())

    def columns_by_id(self) -> Tensor:
        return self.classes[self.fit.rows].argsort()

    def read(
        self, readout: Callable[[Tensor], Tensor], columns: Tensor, features: Tensor
    ) -> Tensor:
        """The log-probabilities of features by a fitted readout, in the order `columns`."""
        with full_precision(features.device):
            logits = readout(self.inputs(features))
        return self.log_probabilities(logits).index_select(-1, columns)

    def fitted(self, name: str) -> Readout:
        """The readout of that name, over the fitted classes in the order of `fit.rows`."""
        weights, density = self.to_tangent(self.weight.index_select(0, self.fit.rows)), None
        if name == "likelihood" and (density := self.fit.density()) is None:
            raise ValueError(
                "This classifier was fitted for the distance readout and holds no densities. "
                "Fit it with readout='likelihood', which serves both."
            )
        readout = self._by_distance(weights)
        in_ball = self.fit.kind.in_ball
        return readout._replace(density=density, basis=self.fit.basis, in_ball=in_ball)

    def inputs(self, features: Tensor) -> Tensor:
        """Features as the fitted readout takes them."""
        if self.fit.kind.in_ball:
            return self.transform(features)
        return self.transform.standardise_query(self.transform.prepare(features))

    def chunk(self) -> int:
        """How many queries to score at once. Each meets about every vector that is held."""
        vectors = sum(t.numel() for t in self.fit.buffers()) // self.in_features
        each = vectors + 16 * len(self.classes) + self.in_features
        return max(16, _CHUNK_FILLS * at_once(self.weight.device, each))

    def chunks(self, features: Tensor) -> Sequence[Tensor]:
        """An exported program takes any number of rows, so it cannot count pieces of them."""
        return [features] if torch.compiler.is_exporting() else features.split(self.chunk())

    def extra_repr(self) -> str:
        return f"{self.in_features}, classes={len(self.classes)}, readout={self.readout!r}"

    def observe(self, features: Tensor) -> None:
        """Let the centre and the scale follow a training batch, until they have settled."""
        if on_host(self.settled):
            return
        if features.is_cpu:  # Elsewhere this would wait. `observe` passes over such a batch.
            check_finite(features, "The features", "Check the inputs, or lower the learning rate.")
        self.transform.observe(features.reshape(-1, features.shape[-1]), _RUNNING_SAMPLES)

    @property
    def kappa(self) -> Tensor:
        return self.geometry[0].sqrt()

    def to_tangent(self, weight: Tensor) -> Tensor:
        """Stored weights as tangent vectors.

        They are stored magnified, so that logits answer a gradient step alike at any scale.
        """
        return weight * (4 / self.geometry[1]).clamp_max(1)

    def from_tangent(self, tangent: Tensor) -> Tensor:
        return tangent * (self.geometry[1] / 4).clamp_min(1)

    def distance_logits(self, x: Tensor, weights: Tensor) -> Tensor:
        """The logits of transformed features against any tangent weights, for training."""
        logits = self._by_distance(weights).logits(x.reshape(-1, x.shape[-1]))
        # Measuring from the origin's distance leaves the softmax as it is, and the logits near 0.
        from_origin = 2 * self.geometry[1] * x.norm(dim=-1, keepdim=True)
        return logits.view(*x.shape[:-1], len(weights)) + from_origin

    def _by_distance(self, weights: Tensor) -> Readout:
        return Readout(weights, len(weights), self.kappa, self.geometry[1])

    @torch.no_grad()
    def set_weights(self, ids: Tensor, weights: Tensor, scale: Tensor) -> None:
        """Give the classes `ids` tangent weights, and the logits a scale."""
        self.geometry = torch.stack([self.geometry[0], scale.to(self.geometry)])
        self.weight[rows_of(self.classes, ids)] = self.from_tangent(weights)


def widened(logits: Tensor, ids: Tensor, width: int) -> Tensor:
    """The logits of the classes `ids` among `width` columns. The others get just less than any."""
    low, high = logits.detach().amin(-1, keepdim=True), logits.detach().amax(-1, keepdim=True)
    absent = torch.minimum(low - 1, high - UNLIKELY - 4)
    return absent.expand(*logits.shape[:-1], width).index_copy(-1, ids, logits)
