"""The two ways to hold classes' statistics. An engine names the one that it reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from hdfa_plugins.core.classes import ClassStatistics
from hdfa_plugins.core.drift import carry_plainly, carry_with_doubt
from hdfa_plugins.core.embedding import Embedding, bound
from hdfa_plugins.core.frame import derive_frame
from hdfa_plugins.core.moments import Moments

_FARTHEST = 1e6  # times a typical feature. Squares of more could overflow.


class Space(ABC):
    """Where features are held between a backbone and the ball, which `embedding` joins."""

    keeps_lengths: bool  # If so, features may also move freely as a network trains.
    carry: Callable[..., ClassStatistics]  # one of the functions of `drift`

    def embed(self, embedding: Embedding, features: Tensor) -> Tensor:
        """A backbone's features as the statistics take them."""
        return self.from_prepared(embedding, embedding.prepare(features))

    @abstractmethod
    def from_prepared(self, embedding: Embedding, prepared: Tensor) -> Tensor: ...

    @abstractmethod
    def place(self, embedding: Embedding, embedded: Tensor) -> Tensor:
        """From there to the space of `moments`, but for their basis."""

    @abstractmethod
    def to_ball(self, placed: Tensor) -> Tensor:
        """From there to tangent vectors of radius about 1."""

    @abstractmethod
    def moments(
        self, embedding: Embedding, statistics: ClassStatistics, basis: Tensor | None = None
    ) -> Moments:
        """On the axes `basis`, or else on the principal ones."""

    def reframe(self, embedding: Embedding, statistics: ClassStatistics) -> None:  # noqa: B027
        """Let the centre and the scales follow the classes, before a refit."""

    def recentre(self, embedding: Embedding, moved: Tensor) -> None:  # noqa: B027
        """Let them follow a network's features, before the statistics are carried there."""


class InBall(Space):
    """Statistics of bounded tangent vectors, in a frame that the first data fixes."""

    keeps_lengths, carry = False, staticmethod(carry_plainly)

    def from_prepared(self, embedding: Embedding, prepared: Tensor) -> Tensor:
        return bound(embedding.place(prepared), 1.0)

    def place(self, embedding: Embedding, embedded: Tensor) -> Tensor:
        return embedded

    def to_ball(self, placed: Tensor) -> Tensor:
        return placed

    def moments(
        self, embedding: Embedding, statistics: ClassStatistics, basis: Tensor | None = None
    ) -> Moments:
        return statistics.moments(basis=basis)

    def recentre(self, embedding: Embedding, moved: Tensor) -> None:
        embedding.observe(moved, memory=0)


class Raw(Space):
    """Statistics of the features themselves, from which the frame is derived at each refit."""

    keeps_lengths, carry = True, staticmethod(carry_with_doubt)

    def from_prepared(self, embedding: Embedding, prepared: Tensor) -> Tensor:
        return prepared

    def place(self, embedding: Embedding, embedded: Tensor) -> Tensor:
        return embedding.place(embedded).clamp(-_FARTHEST, _FARTHEST)

    def to_ball(self, placed: Tensor) -> Tensor:
        return bound(placed, 1.0)

    def moments(
        self, embedding: Embedding, statistics: ClassStatistics, basis: Tensor | None = None
    ) -> Moments:
        moments = statistics.moments(embedding.centre, embedding.scaling(), basis)
        assert moments.basis is not None
        return moments._replace(origin=embedding.place(embedding.zero())[None] @ moments.basis)

    def reframe(self, embedding: Embedding, statistics: ClassStatistics) -> None:
        derive_frame(embedding, statistics)
