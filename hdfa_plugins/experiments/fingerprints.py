"""Names for cached work, which change with its data, its settings and its code."""

import hashlib
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

PACKAGE = Path(__file__).parents[1]


def fingerprint(*parts: object) -> str:
    """A short hash of the parts: the values of a tensor, and the `repr` of anything else."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()[:16]


def file_digest(*files: Path) -> str:
    """A hash of what these files hold, wherever they lie."""
    return fingerprint(*(hashlib.sha256(file.read_bytes()).hexdigest() for file in files))


@cache
def code_digest(*paths: Path) -> str:
    """A hash of the source and weights in these files and folders, or in the whole package."""
    files = (file for path in paths or [PACKAGE] for file in (path, *sorted(path.rglob("*"))))
    return file_digest(*(f for f in files if f.suffix in (".py", ".safetensors")))
