"""What both learners share: a backbone, a trained core, and a file that holds the two."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import nn

from hdfa_plugins._support.distributed import follow_first_rank
from hdfa_plugins._support.modules import outside_inference, seeded
from hdfa_plugins._support.storage import Format, Tensors
from hdfa_plugins._support.structures import under
from hdfa_plugins.core.meta_training import History
from hdfa_plugins.core.settings import FINE_TUNING_STEPS, Settings, refuse_unused
from hdfa_plugins.episodic.fitting import Training
from hdfa_plugins.layers.reading import from_json
from hdfa_plugins.layers.search import Wanted, checked_layers
from hdfa_plugins.learn2learn._encoder import Encoder

Core = TypeVar("Core", bound=nn.Module)
_OF_THE_READER = ("takes_pooled", "pools_bare")


class Learner(Generic[Core]):
    _format: ClassVar[Format]
    _transduces: ClassVar[bool] = True
    _checkpoint: Path | None = None  # Set by the experiments, which name it by all their inputs.

    def __init__(
        self,
        backbone: nn.Module | None = None,
        settings: Settings | None = None,
        *,
        layers: Wanted = "auto",
        device: torch.device | str | None = None,
        workers: int = 0,
        show_progress: bool = True,
        **changes: Any,
    ) -> None:
        """Without a `backbone`, samples are features. `workers` processes load the episodes."""
        self.settings, self._keywords = replace(settings or self._defaults(), **changes), changes
        # `fit` checks again, when it is known whether a backbone makes it meta-train.
        refuse_unused(replace(self.settings, meta_steps=1), "episodes", changes)
        if self.settings.transductive and not self._transduces:
            raise ValueError("transductive acts only in few-shot and open-set tasks. Leave it out.")
        self.history, self._wanted = History(), checked_layers(layers)
        self._encoder = Encoder(backbone, device, workers, show_progress)
        self._trained: Core | None = None
        self._notes: dict[str, Any] = {}

    @property
    def layers(self) -> list[str]:
        """The submodules read beside the backbone's output. `fit` finds those of "auto"."""
        if self._trained is None:
            return [] if self._wanted == "auto" else list(self._wanted)
        return [layer.name for layer in self._encoder.reader.layers]

    def to(self, device: torch.device | str) -> Self:
        """Move the learner and its backbone."""
        self._encoder.to(device)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the learner and its backbone's weights. Under torchrun, only rank 0 writes."""
        metadata: dict[str, Any] = {"settings": asdict(self.settings), "notes": self._notes}
        metadata |= {name: getattr(self._encoder.reader, name) for name in _OF_THE_READER}
        metadata["layers"] = self._encoder.reader.layers
        parts = nn.ModuleDict({**self._cores(), "backbone": self._encoder.backbone})
        self._format.write(path, parts.state_dict(), metadata)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], backbone: nn.Module | None = None, **options: Any
    ) -> Self:
        """Read a saved learner. The saved weights go into `backbone`, if it had one."""
        learner = cls(backbone, **options)
        fixed = sorted(learner._keywords.keys() - {"transductive"} | options.keys() & {"layers"})
        if fixed:
            raise ValueError(f"A saved learner keeps its own {fixed[0]}. Leave that out.")
        with cls._format.read(path) as (tensors, metadata):
            learner.settings = Settings(**metadata["settings"] | learner._keywords)
            learner._notes = metadata["notes"]
            vars(learner._encoder.reader).update({name: metadata[name] for name in _OF_THE_READER})
            learner._encoder.reader.layers = from_json(metadata["layers"])
            learner._restore(tensors)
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
        learner._encoder.backbone.load_state_dict(under("backbone.", tensors))
        return learner

    @property
    def _core(self) -> Core:
        if self._trained is None:
            raise ValueError("This learner is not trained yet. Call fit, or load a saved one.")
        # The user may have moved the backbone since.
        if next(self._trained.buffers()).device != self._encoder.device:
            self._trained.to(self._encoder.device)
        return self._trained

    def _plan(self, backbone_lr: float, steps: int | None = None) -> Settings:
        """The settings of a fit. The pretrained ODEs need no steps, but a backbone does."""
        settings = self.settings
        if backbone_lr > 0 and not settings.meta_steps:
            settings = replace(settings, meta_steps=steps or FINE_TUNING_STEPS)
        if self._trained is None:  # A loaded learner has an earlier release's presets.
            refuse_unused(settings, "episodes", self._keywords)
        return settings

    @contextmanager
    def _training(
        self, settings: Settings, backbone_lr: float = 0.0, train_mode: bool = False
    ) -> Iterator[Training]:
        encoder = self._encoder
        with (
            outside_inference(),
            encoder.fine_tuning(backbone_lr, train_mode),
            seeded(settings.seed, encoder.device),
        ):
            follow_first_rank(encoder.backbone)
            with encoder.autocast_backbone_only():
                yield Training(
                    settings, encoder.backbone, backbone_lr, encoder.show_progress, self._checkpoint
                )

    @contextmanager
    def _choosing_layers(self) -> Iterator[None]:
        """A fit starts without layers. If it fails, the earlier fit keeps those that it read."""
        reader = self._encoder.reader
        earlier, reader.layers = reader.layers, ()
        try:
            yield
        except BaseException:
            reader.layers = earlier
            raise

    def _defaults(self) -> Settings:
        return Settings.episodic()

    def _build(self, dim: int) -> Core:
        raise NotImplementedError

    def _cores(self) -> dict[str, Core]:
        """What has been learned, under the names that it has in a file."""
        return {"core": self._core}

    def _restore(self, tensors: Tensors) -> None:
        self._trained = self._built_from(under("core.", tensors))

    def _built_from(self, state: Tensors) -> Core:
        core = self._build(len(state["metric.gain"])).to(self._encoder.device)
        core.load_state_dict(state)
        return core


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
            f"as class {both[0]!r}. Keep each class in one of them. If these are different "
            "classes with the same id, as in two ImageFolders, number the labels across both."
        )
