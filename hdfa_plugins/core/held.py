"""What a fit leaves in a classifier beside its weights, as buffers that a state dict holds."""

from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import GrowingModule
from hdfa_plugins._support.storage import under
from hdfa_plugins.core.engines import ENGINES, Engine
from hdfa_plugins.core.readout import Density, arrays_of
from hdfa_plugins.core.spaces import InBall, Space


class HeldFit(GrowingModule):
    """The fitted classes, and their density in a submodule that has its engine's name."""

    rows: Tensor  # of the classifier; empty before a fit
    basis: Tensor  # (d, d): the density's axes

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, dtype=torch.long))
        self.register_buffer("basis", torch.zeros(0))
        self.register_load_state_dict_pre_hook(_take_density)

    @property
    def engine(self) -> type[Engine] | None:
        """The one whose density this holds."""
        return next((ENGINES[name] for name, _ in self.named_children()), None)

    @property
    def space(self) -> Space:
        """In which the readout takes its queries."""
        return self.engine.space if self.engine else InBall()

    def density(self) -> Any:
        for name, held in self.named_children():
            return ENGINES[name].restore(dict(held.named_buffers(remove_duplicate=False)))
        return None

    def hold(self, rows: Tensor, basis: Tensor, engine: str, density: Density | None) -> None:
        self.forget()
        self.rows = rows
        if density is not None:
            self.basis = basis.contiguous()
            self.add_module(engine, _buffers(arrays_of(density)))

    def forget(self) -> None:
        self.rows, self.basis = self.rows.new_zeros(0), self.basis.new_zeros(0)
        self.drop_density()

    def drop_density(self) -> None:
        for name in list(dict(self.named_children())):
            delattr(self, name)


def _buffers(tensors: dict[str, Tensor]) -> nn.Module:
    held = nn.Module()
    for name, tensor in tensors.items():
        # Laid out as a saved file's tensors are, so that a loaded copy rounds alike.
        held.register_buffer(name, tensor.detach().contiguous())
    return held


def _take_density(fit: HeldFit, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A state dict may hold any engine's density, or none."""
    if f"{prefix}rows" not in state:
        return
    fit.drop_density()
    for name in ENGINES:
        if stored := under(f"{prefix}{name}.", state):
            like = {True: fit.basis, False: fit.rows}
            room = {f: like[t.is_floating_point()].new_empty(t.shape) for f, t in stored.items()}
            ENGINES[name].restore(room)  # It refuses a density that lacks a field.
            fit.add_module(name, _buffers(room))
