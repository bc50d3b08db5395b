"""Saved state: safetensors, so that loading runs no code, with a kind and a format version."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from hdfa_plugins.core import distributed
from hdfa_plugins.core.atomic import atomic_path

FORMAT_VERSION = 1


def write_state(
    path: str | os.PathLike[str],
    kind: str,
    state: nn.Module | Mapping[str, Tensor],
    metadata: Mapping[str, Any],
) -> None:
    """Write atomically. Under `torch.distributed`, rank 0 writes and the others do nothing."""
    if distributed.rank():
        return
    tensors = state.state_dict() if isinstance(state, nn.Module) else state
    header = {"kind": kind, "version": str(FORMAT_VERSION), "metadata": json.dumps(dict(metadata))}
    with atomic_path(path) as scratch:
        copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
        # safetensors' own writer would ignore the umask, and leave the file private.
        scratch.write_bytes(save(copies, header))


def read_state(path: str | os.PathLike[str], kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no saved {kind} at {path}.")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or is not a safetensors file ({error}). Copy or save it again."
        ) from error
    if header.get("kind") != kind:
        found = header.get("kind", "file from another program")
        raise ValueError(f"{path} holds a {found}, not a {kind}. Load it with what saved it.")
    if int(header["version"]) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header['version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade hdfa-plugins."
        )
    return tensors, json.loads(header["metadata"])
