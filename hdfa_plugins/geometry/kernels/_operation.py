"""An operation whose backward pass is written by hand."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class HandWritten(NamedTuple):
    """`forward(*inputs)` gives outputs and what to save; `backward(gradient, *inputs, *saved)`
    gives each input's gradient, which may have a broadcast shape. Only the first output has one.

    An operation without a `backward` is chosen only where no gradient is wanted.
    """

    forward: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]]
    backward: Callable[..., Sequence[Tensor | None]] | None = None
