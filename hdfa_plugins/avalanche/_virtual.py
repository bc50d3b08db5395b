"""Virtual classes: made-up ones, which teach a network features that later classes can use.

Each rotation of a class is a class of its own in Lee et al., "Self-supervised Label Augmentation
via Input Transformations", ICML 2020, and in PASS (Zhu et al., CVPR 2021).
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from hdfa_plugins._support.structures import Keys, leaves, with_leaves

Maker = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
VirtualClasses = Literal["rotations"] | Maker | None

_ONE_IN = 5  # of a batch's images gets each rotation. So 3/8 of what the network sees is rotated.


def checked_virtual_classes(given: Any) -> VirtualClasses:
    if given is None or callable(given) or (isinstance(given, str) and given == "rotations"):
        return given
    raise ValueError(
        f'virtual_classes must be "rotations", a function (x, y) -> (x, y) or None, not {given!r}.'
    )


def rotations(images: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Some of the images, rotated by 90°, 180° or 270°. Their labels count on from `classes`."""
    if images.ndim < 3 or images.shape[-1] != images.shape[-2]:
        raise ValueError(
            'virtual_classes="rotations" needs square images, but a batch has the shape '
            f"{tuple(images.shape)}. Crop them, or pass a function of your own."
        )
    # The loader has shuffled the batch, so each rotation takes the next few rows.
    order, count = torch.arange(len(images), device=images.device), -(-len(images) // _ONE_IN)
    chosen = {turns: order.roll((1 - turns) * count)[:count] for turns in (1, 2, 3)}
    rotated = [images[rows].rot90(turns, (-2, -1)) for turns, rows in chosen.items()]
    # A negative label has no loss, and its rotations get none.
    shifted = [
        (labels[rows] + turns * classes).where(labels[rows] >= 0, -1)
        for turns, rows in chosen.items()
    ]
    return torch.cat(rotated), torch.cat(shifted)


class VirtualSamples:
    """Stands in for the strategy's next `forward`, and adds them to its batch for that pass alone.

    So they share the real samples' batch normalisation, while the strategy's loss, its metrics and
    the other plugins never meet them. `real` are the real classes' ids, which are below `width`.
    """

    def __init__(self, strategy: Any, maker: VirtualClasses, real: Tensor, width: int) -> None:
        self._strategy, self._maker, self._real, self._width = strategy, maker, real, width
        self._own = vars(strategy).get("forward")
        self.labels, self.batch = real[:0], None  # the virtual labels, and the batch with them
        strategy.forward = self

    def __call__(self) -> Any:
        self.withdraw()
        strategy = self._strategy
        batch, x, y = strategy.mbatch, strategy.mb_x, strategy.mb_y
        if not (isinstance(x, Tensor) and any(x is leaf for leaf in leaves(batch).values())):
            raise ValueError(
                "virtual_classes needs a batch whose input, mb_x, is one of its tensors. For other "
                "inputs, add the virtual samples in a plugin of your own."
            )
        new, self.labels = self._make(x, y if y.ndim == 1 else y.argmax(1))
        # Other entries of the batch, such as task labels, are filled up with their own rows.
        filled = torch.arange(len(x) + len(new), device=x.device) % len(x)
        longer = {keys: t[filled.to(t.device)] for keys, t in _with_rows(batch, len(x)).items()}
        longer |= {keys: torch.cat([x, new]) for keys, t in leaves(batch).items() if t is x}
        strategy.mbatch = self.batch = with_leaves(batch, longer)
        try:
            output = strategy.forward()
        finally:
            strategy.mbatch = batch
        real = {keys: t[: len(x)] for keys, t in _with_rows(output, len(filled)).items()}
        return with_leaves(output, real)

    def withdraw(self) -> None:
        if vars(self._strategy).get("forward") is self:
            del self._strategy.forward
            if self._own is not None:
                self._strategy.forward = self._own

    def _make(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if not callable(self._maker):
            return rotations(x, y, self._width)
        new, labels = _checked(self._maker(x.clone(), y.clone()), x)
        real = torch.isin(labels, self._real)
        # The function may return the batch itself beside its new samples.
        if real.any() and not torch.equal(new[real], x[torch.isin(y, self._real)]):
            raise ValueError(
                f"The function of virtual_classes gave a new sample the id {int(labels[real][0])}, "
                f"which is a real class's. Give new samples ids from {self._width} up."
            )
        return new[~real], labels[~real]


def _with_rows(value: Any, rows: int) -> dict[Keys, Tensor]:
    tensors = ((keys, t) for keys, t in leaves(value).items() if isinstance(t, Tensor))
    return {keys: t for keys, t in tensors if t.shape[:1] == (rows,)}


def _checked(made: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    is_pair = isinstance(made, tuple | list) and [isinstance(t, Tensor) for t in made] == [True] * 2
    if not is_pair or made[0].shape[1:] != x.shape[1:] or made[1].shape != made[0].shape[:1]:
        raise ValueError(
            "The function of virtual_classes must return two tensors: samples of the shape "
            f"{tuple(x.shape[1:])}, and a class id for each."
        )
    return made[0].to(x), made[1].to(x.device).long()
