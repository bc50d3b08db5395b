"""Stopping at a loss that is not finite, without making a GPU wait for the host at every step."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from hdfa_plugins._support.torch_internals import stored_values


class Faults:
    """On a CPU, `note` raises at once. Elsewhere `check` does, and `shield` serves until then."""

    def __init__(self) -> None:
        self._first: dict[str, Tensor] = {}  # the step at which each value was first not finite

    def note(self, step: int, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            now = torch.where(value.detach().isfinite().all(), torch.inf, step)
            self._first[name] = now.minimum(self._first.get(name, now))
        if now.is_cpu:
            self.check()

    def shield(self, parameters: Iterable[Tensor]) -> None:
        """Take away their gradients, if there has been a fault."""
        if self._first:
            fault = torch.stack(list(self._first.values())).amin().isfinite()
            for gradient in (p.grad for p in parameters if p.grad is not None):
                stored_values(gradient).masked_fill_(fault.to(gradient.device), 0)

    def check(self) -> None:
        first, self._first = self._first, {}
        steps = torch.stack(list(first.values())).tolist() if first else [torch.inf]
        if (step := min(steps)) < torch.inf:
            name = list(first)[steps.index(step)]
            if name == "features":
                raise ValueError(
                    f"The features that enter the head hold NaN or infinity at step {step:.0f}. "
                    "Check the inputs, or lower the learning rate."
                )
            raise FloatingPointError(
                f"The {name} loss is not finite at step {step:.0f}. No weight has been updated "
                "with it. Lower the learning rate."
            )
