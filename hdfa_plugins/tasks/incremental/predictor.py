"""Reading the features that enter a network's head, and predicting from them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins.method.classifier import HyperbolicClassifier


class Tap:
    """Records the input of the named submodules until `close`, and leaves no hook after it."""

    def __init__(self, network: nn.Module, heads: Sequence[str]) -> None:
        self._inputs: list[tuple[Tensor, bool]] = []
        self._hooks = [
            network.get_submodule(head).register_forward_pre_hook(self._record, with_kwargs=True)
            for head in heads
        ]

    # Kept out of compiled graphs, which would otherwise go on writing to the first tap.
    @torch.compiler.disable
    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs.append(((*args, *kwargs.values())[0], torch.is_grad_enabled()))

    def close(self) -> Tensor | None:
        """The first input that arrived in the present gradient mode: others are side passes."""
        for hook in self._hooks:
            hook.remove()
        inputs, self._inputs = self._inputs, []
        return next((x for x, grad in inputs if grad == torch.is_grad_enabled()), None)


class _Reached(Exception):
    """Ends a forward pass at the head, which has nothing to add and may not be able to run."""


class _StoppingTap(Tap):
    @torch.compiler.disable
    def _record(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super()._record(module, args, kwargs)
        raise _Reached


def features_of(network: nn.Module, heads: Sequence[str], x: Tensor) -> Tensor:
    """Run the network as far as its head, and return what that was given."""
    tap = _StoppingTap(network, heads)
    try:
        with suppress(_Reached):
            network(x)
    finally:
        features = tap.close()
    if features is None:
        raise ValueError(
            f"The model ran without calling its head {heads[0]!r}. Name another with head=."
        )
    return features


class Predictor(nn.Module):
    """Inputs to HDFA's logits: the network's features, scored by the hyperbolic classifier."""

    def __init__(
        self, network: nn.Module, heads: Sequence[str], classifier: HyperbolicClassifier
    ) -> None:
        super().__init__()
        self.network, self.heads, self.classifier = network, tuple(heads), classifier

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(features_of(self.network, self.heads, x))
