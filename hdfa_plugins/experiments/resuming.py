"""A class-incremental run between two experiences, on disk, so that a killed run goes on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import dill
import torch
from torch import Tensor

from hdfa_plugins._support.atomic import atomic_path


@dataclass
class Run:
    """The file is a pickle, as Avalanche's own checkpoints are, without the stream's `inputs`."""

    strategy: Any
    answers: list[Any] = field(default_factory=list)  # after each experience
    seconds: float = 0.0

    def save(self, path: Path, inputs: Tensor | None) -> None:
        device = self.strategy.device
        gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            pickler = dill.Pickler(file, byref=True)
            pickler.persistent_id = lambda value: "inputs" if value is inputs is not None else None
            pickler.dump((self, torch.get_rng_state(), gpu))

    @classmethod
    def load(cls, path: Path, inputs: Tensor | None) -> Self:
        """Also sets torch's generators to where they were."""
        with path.open("rb") as file:
            unpickler = dill.Unpickler(file)
            unpickler.persistent_load = lambda _: inputs
            run, cpu, gpu = unpickler.load()
        torch.set_rng_state(cpu)
        if gpu is not None:
            torch.cuda.set_rng_state(gpu, run.strategy.device)
        return run
