"""From fitted weights and densities to logits."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hdfa_plugins.core.spaces import InBall, Space
from hdfa_plugins.geometry.hyperboloid import gram_distance
from hdfa_plugins.geometry.pairwise import distances_to


class Density(Protocol):
    """What an engine adds to the distances: a NamedTuple of tensors, so that it can be stored.

    If the engine `scores_unknown`, it also has `logits_and_unknown`, with the same arguments.
    """

    def logits(self, x: Tensor, distances: Tensor, readout: "Readout") -> Tensor:
        """From queries (..., N, d) on its axes, and their distances (..., N, C + P)."""

    def _asdict(self) -> dict[str, Any]: ...


def arrays_of(density: Density) -> dict[str, Tensor]:
    """Its tensors by name. Those of a NamedTuple inside it are named as in `mixture_mean`."""
    found = {}
    for name, value in density._asdict().items():
        if isinstance(value, Tensor):
            found[name] = value
        elif value is not None:
            found |= {f"{name}_{inner}": t for inner, t in arrays_of(value).items()}
    return found


class Readout(NamedTuple):
    """logit = −scale · d(x, w), as in the paper, or what a `density` makes of those distances."""

    weights: Tensor  # (..., C + P, d): real classes, then synthetic ones
    real: int  # C
    kappa: Tensor  # (..., 1, 1)
    scale: Tensor
    density: Any = None  # a Density
    basis: Tensor | None = None  # (d, d): the density's axes, where they are not the weights'
    space: Space = InBall()  # of the queries

    def logits(self, x: Tensor) -> Tensor:
        """(..., N, d) -> (..., N, C), over the real classes."""
        return self.all_logits(x)[..., : self.real]

    def all_logits(self, x: Tensor) -> Tensor:
        """The same, followed by those of any synthetic classes that the density scores."""
        if self.density is None:
            return -self.scale * self.distances(x)
        return self.density.logits(self._turned(x), self.distances(x), self)

    def logits_and_unknown(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits (..., N, C), and a score (..., N) that is higher for no known class."""
        return self.density.logits_and_unknown(self._turned(x), self.distances(x), self)

    def fixed(self) -> Callable[[Tensor], Tensor]:
        """`logits` of (N, d) queries, for weights that will not change and need no gradient."""
        if self.density is None or not self.weights.is_cpu:  # A GPU's kernel takes one launch.
            return self.logits
        distances, to_ball = distances_to(self.weights, self.kappa), self.space.to_ball
        return lambda x: self.density.logits(self._turned(x), distances(to_ball(x)), self)

    def distances(self, x: Tensor) -> Tensor:
        return gram_distance(self.space.to_ball(x), self.weights, self.kappa)

    def _turned(self, x: Tensor) -> Tensor:
        return x if self.basis is None else x @ self.basis
