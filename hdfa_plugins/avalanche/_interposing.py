"""Two moments that Avalanche has no callback for, so that the order of plugins does not matter.

Each stand-in takes itself away again as soon as it is used.
"""

from collections.abc import Callable, Iterator
from typing import Any


class BeforeTheLoader:
    """Calls `act` once every plugin has adapted the training data, and none has yet read it."""

    def __init__(self, strategy: Any, act: Callable[[Any], None]) -> None:
        self._strategy, self._act = strategy, act
        self._own = vars(strategy).get("make_train_dataloader")
        strategy.make_train_dataloader = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        del self._strategy.make_train_dataloader
        if self._own is not None:
            self._strategy.make_train_dataloader = self._own
        self._act(self._strategy)
        return self._strategy.make_train_dataloader(*args, **kwargs)


class EditedLoader:
    """Passes one epoch's batches through `edit`, before any plugin sees them."""

    def __init__(self, strategy: Any, edit: Callable[[Any, Any], Any]) -> None:
        self._strategy, self._edit, self._loader = strategy, edit, strategy.dataloader
        strategy.dataloader = self

    def __iter__(self) -> Iterator[Any]:
        if self._strategy.dataloader is self:
            self._strategy.dataloader = self._loader
        return (self._edit(self._strategy, batch) for batch in self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
