"""The features of the batch that the strategy is running."""

from typing import Any

import torch
from torch import Tensor

from hdfa_plugins.avalanche._attachment import Attachment
from hdfa_plugins.tasks.incremental.taps import Tap


class Tapped:
    """Made before a forward pass, and read at any time after it."""

    def __init__(self, state: Attachment, strategy: Any) -> None:
        self._state, self._tap = state, Tap(state.network, state.heads)
        self._feed = state.feed.of(strategy)
        self._features: Tensor | None = None
        self._previous: Tensor | None = None

    def close(self) -> None:
        if (found := self._tap.close()) is not None:
            self._features = found

    def features(self) -> Tensor:
        self.close()
        if self._features is None:  # A graph that was compiled without hooks runs without them.
            self._features = self._feed.features(self._state.network, self._feed.strategy.mbatch)
        return self._features

    def previous_features(self) -> Tensor | None:
        state, present = self._state, self.features()
        if state.previous is None:  # Either there was no earlier network, or it is this one.
            return present.detach() if len(state.trainer.statistics) else None
        if self._previous is None:
            with torch.no_grad():
                self._previous = self._feed.features(state.previous, self._feed.strategy.mbatch)
        return self._previous
