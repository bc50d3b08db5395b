"""The plugin's own weights, which train beside the user's but are not in the user's optimiser."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from hdfa_plugins._support import distributed
from hdfa_plugins._support.torch_internals import step_unless, stored_values


class OwnWeights:
    """Steps them as `GradScaler` steps the user's: unscaled, and not at all after an overflow.

    The strategy's scaler is out of the plugin's sight. So the scale is measured, as the gradient
    that reaches the plugin's share of the loss.
    """

    def __init__(self, parameters: list[Tensor], optimizer: torch.optim.Optimizer) -> None:
        self.parameters, self._optimizer = parameters, optimizer
        self._scale = parameters[0].new_ones(())
        self._largest_of_network = parameters[0].new_zeros(())

    def watch(self, loss: Tensor) -> None:
        """Note by how much the coming backward pass scales `loss`."""
        if loss.requires_grad:
            loss.register_hook(self._note_scale)

    def _note_scale(self, gradient: Tensor) -> None:
        self._scale = gradient.detach()

    def note_overflow(self, network: Iterable[Tensor]) -> None:
        """Look at the `network`'s gradients, before they are clipped or cleared."""
        gradients = [stored_values(p.grad) for p in network if p.grad is not None]
        self._largest_of_network = _largest(gradients).to(self._scale)

    def step(self) -> None:
        if gradients := [p.grad for p in self.parameters if p.grad is not None]:
            distributed.average(gradients)
            for gradient in gradients:
                gradient /= self._scale
            largest = _largest(gradients) + self._largest_of_network
            step_unless(self._optimizer, ~largest.isfinite())
            self._optimizer.zero_grad()


def _largest(gradients: list[Tensor]) -> Tensor:
    return get_total_norm([gradient for gradient in gradients if gradient.numel()], torch.inf)
