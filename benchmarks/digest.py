"""Naming the code that a benchmark measures, so that a change to it can be noticed."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
_DATA = (".safetensors", ".csv")  # Such a file counts for every module in its folder.


@cache
def digest(*modules: str) -> str:
    """Of the project's code that these modules import, directly or not, and of its weights.

    Docstrings, comment lines and blank lines do not count.
    """
    found, waiting = set[Path](), [path for module in modules for path in _files(_named(module))]
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += [file for name in _imports(path) for file in _files(name)]
    data = {file for path in found for file in path.parent.iterdir() if file.suffix in _DATA}
    parts = [
        *(code_in(path).encode() for path in sorted(found)),
        *map(Path.read_bytes, sorted(data)),
    ]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def running_script() -> str:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return spec.name if spec else ""


def _named(module: str) -> str:
    """A script is `__main__` while it runs, and `__mp_main__` in its workers."""
    return running_script() if module.startswith("__") else module


def _files(name: str) -> Iterator[Path]:
    """The module's own, if it is the project's. A package's counts where it is itself imported."""
    stem = ROOT.joinpath(*name.split("."))
    return (path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file())


def _imports(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def code_in(path: Path) -> str:
    """The lines that count."""
    text = path.read_text("utf-8")
    statements = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Expr))
    words = (node for node in statements if isinstance(node.value, ast.Constant))
    skipped = {line for node in words for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    lines = (line for number, line in enumerate(text.splitlines(), 1) if number not in skipped)
    return "\n".join(line for line in lines if line.strip()[:1] not in ("", "#"))
