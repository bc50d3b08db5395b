"""The form of a Student-t logit, which whole classes and their parts share."""

from torch import Tensor

from hdfa_plugins.core.estimators.flows import State

_TAIL = 10  # The Student-t's reach, in typical squared distances a dimension.
_MOST_SLOPE = 20  # A Gaussian's is dimensions / 2, which would be overconfident.


def tail_and_slope(tail: Tensor, slope: Tensor, dimensions: Tensor) -> tuple[Tensor, Tensor]:
    """From their states. A long tail and a slope of dimensions / 2 would make a Gaussian."""
    tail = (2 * tail).exp() * _TAIL / dimensions
    return tail, slope.exp() * dimensions / (2 + dimensions / _MOST_SLOPE)


def log_volume(state: State, log_det: Tensor, log_size: Tensor, dimensions: Tensor) -> Tensor:
    """A dimension's share of the density's normaliser, as far as the flows believe its terms."""
    shape = (0.5 + state["log_det"] / 2) * log_det / dimensions
    return shape + (0.5 + state["volume"] / 2) * log_size
