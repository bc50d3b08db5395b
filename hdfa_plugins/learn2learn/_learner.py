"""What both learners share: a backbone, a trained core, and a file that holds the two."""

import os
from dataclasses import asdict
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import nn

from hdfa_plugins.core.meta import History
from hdfa_plugins.core.settings import Settings
from hdfa_plugins.core.storage import read_state, write_state
from hdfa_plugins.learn2learn._encoder import Encoder

Core = TypeVar("Core", bound=nn.Module)


class Learner(Generic[Core]):
    _kind: ClassVar[str]

    def __init__(
        self,
        backbone: nn.Module | None = None,
        settings: Settings | None = None,
        *,
        device: torch.device | str | None = None,
        workers: int = 0,
        show_progress: bool = True,
    ) -> None:
        """Without a `backbone`, samples are features. `workers` processes load the episodes."""
        self.settings = settings or self._defaults()
        self.history = History()
        self._encoder = Encoder(backbone, device, workers, show_progress)
        self._trained: Core | None = None
        self._notes: dict[str, Any] = {}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the learner and its backbone's weights. Under torchrun, only rank 0 writes."""
        metadata = {"settings": asdict(self.settings), "notes": self._notes}
        write_state(path, self._kind, self._with_backbone(self._core), metadata)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], backbone: nn.Module | None = None, **options: Any
    ) -> Self:
        """Read a saved learner. The saved weights go into `backbone`, if it had one."""
        tensors, metadata = read_state(path, cls._kind)
        learner = cls(backbone, Settings(**metadata["settings"]), **options)
        given = {
            f"backbone.{k}": t.shape for k, t in learner._encoder.backbone.state_dict().items()
        }
        saved = {k: t.shape for k, t in tensors.items() if k.startswith("backbone.")}
        if odd := sorted(dict(given.items() ^ saved.items())):
            raise ValueError(
                f"{path} was saved with a backbone of {len(saved)} tensors, and the one given has "
                f"{len(given)}; they differ at {odd[0]!r}. Pass a backbone of the same "
                "architecture, or none if there was none."
            )
        core = learner._build(len(tensors["core.metric.gain"])).to(learner._encoder.device)
        learner._with_backbone(core).load_state_dict(tensors)
        learner._trained, learner._notes = core, metadata["notes"]
        return learner

    @property
    def _core(self) -> Core:
        if self._trained is None:
            raise ValueError("This learner is not trained yet. Call fit, or load a saved one.")
        return self._trained

    def _defaults(self) -> Settings:
        return Settings.episodic()

    def _build(self, dim: int) -> Core:
        raise NotImplementedError

    def _with_backbone(self, core: Core) -> nn.Module:
        return nn.ModuleDict({"core": core, "backbone": self._encoder.backbone})


def require(tasks: object, kind: type, name: str) -> None:
    if not isinstance(tasks, kind):
        raise ValueError(
            f"`{name}` must be {kind.__name__}, but it is a {type(tasks).__name__}. Wrap the "
            f"Taskset in {kind.__name__}."
        )


def refuse_overlap(first: Any, second: Any, names: str) -> None:
    others = set(second)
    if both := [label for label in first if label in others]:
        raise ValueError(
            f"The {names} classes overlap in {len(both)} of {len(first)} and {len(second)}, such "
            f"as class {both[0]!r}. Keep each class in one of them."
        )
