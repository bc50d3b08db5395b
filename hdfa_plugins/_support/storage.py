"""Saved state: safetensors, so that loading runs no code, with a kind and a format version."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hdfa_plugins._migrations import files
from hdfa_plugins._support import distributed
from hdfa_plugins._support.atomic import atomic_path

Tensors = dict[str, Tensor]
Metadata = dict[str, Any]
StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Format:
    """One kind of file. `migrations[k]` turns version k + 1 into version k + 2, in place."""

    kind: str
    migrations: tuple[Callable[[Tensors, Metadata], None], ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def write(self, path: StrPath, tensors: Mapping[str, Tensor], metadata: Metadata) -> None:
        """Write atomically. Under `torch.distributed`, rank 0 writes and the others do nothing."""
        if distributed.rank():
            return
        try:
            text = json.dumps(metadata)
        except TypeError as error:
            raise ValueError(f"Notes are saved as JSON ({error}). Keep plain values.") from error
        header = {"kind": self.kind, "version": str(self.version), "metadata": text}
        with atomic_path(path) as scratch:
            try:
                save_file(_apart(tensors), scratch, header)
            except SafetensorError as error:
                raise OSError(f"{path} could not be written, and is as it was: {error}") from error

    @contextmanager
    def read(self, path: StrPath) -> Iterator[tuple[Tensors, Metadata]]:
        """Yield the content in today's version. If the block cannot use it, the file is damaged."""
        tensors, header = self._open(path)
        with self._blaming(path):
            version = int(header["version"])
        if version > self.version:
            raise ValueError(
                f"{path} has format version {version}, and this release reads up to "
                f"{self.version}. Upgrade hdfa-plugins."
            )
        # What is read lies on the CPU, and so must all that is built from it.
        with self._blaming(path), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            if version < 1:
                raise ValueError(f"there is no version {version}")
            for name, tensor in tensors.items():
                # A threshold that rejects nothing is infinite.
                if (tensor.isnan() if tensor.ndim == 0 else ~tensor.isfinite()).any():
                    raise ValueError(f"{name} holds NaN or infinity")
            metadata = json.loads(header["metadata"])
            for migrate in self.migrations[version - 1 :]:
                migrate(tensors, metadata)
            yield tensors, metadata

    def _open(self, path: StrPath) -> tuple[Tensors, dict[str, str]]:
        if not Path(path).is_file():
            raise FileNotFoundError(f"There is no saved {self.kind} at {path}.")
        try:
            with safe_open(path, "pt") as file:
                header, names = file.metadata() or {}, file.keys()
                if header.get("kind") == self.kind:
                    return {name: file.get_tensor(name).clone() for name in names}, header
        except (SafetensorError, RuntimeError, OSError) as error:
            _raise_if_memory(error, path)
            if not isinstance(error, SafetensorError):
                raise
            raise ValueError(
                f"{path} is truncated or is not a safetensors file ({error}). Copy or save it "
                "again."
            ) from error
        found = header.get("kind", "file from another program")
        raise ValueError(f"{path} holds a {found}, not a {self.kind}. Load it with what saved it.")

    @contextmanager
    def _blaming(self, path: StrPath) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            _raise_if_memory(error, path)
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise ValueError(
                f"{path} is a damaged {self.kind}: {' '.join(cause.split()).rstrip('.')}. "
                "Restore it from a copy, or make it again."
            ) from error


CLASSIFIER = Format("HDFA classifier", files.CLASSIFIER_STEPS)
FEW_SHOT_LEARNER = Format("few-shot learner", files.LEARNER_STEPS)
ZERO_SHOT_LEARNER = Format("zero-shot learner", files.LEARNER_STEPS)
META_CHECKPOINT = Format("meta-training checkpoint", files.META_CHECKPOINT_STEPS)
TRAINING_CHECKPOINT = Format("training checkpoint", files.TRAINING_CHECKPOINT_STEPS)
PREDICTOR = Format("plugin predictor", files.PREDICTOR_STEPS)


def _raise_if_memory(error: Exception, path: StrPath) -> None:
    """torch reports a failed allocation as it does a wrong shape."""
    if re.search("allocate memory|out of memory", str(error)):
        raise MemoryError(f"There is not enough memory to load {path}.") from error


def _apart(tensors: Mapping[str, Tensor]) -> Tensors:
    """safetensors refuses tensors that share memory. Only those are copied: others can be large."""
    found, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        found[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return found
