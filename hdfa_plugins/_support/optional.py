"""learn2learn, which pip cannot install as a dependency, and so is imported late."""

import importlib
from types import ModuleType


def import_learn2learn(module: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(f"learn2learn.{module}")
    except ImportError as error:
        raise ImportError(
            f"{needed_for} needs learn2learn. Install it with:\n    pip install --no-deps "
            "learn2learn==0.2.0 gym cloudpickle -C--build-option=build_ext"
        ) from error
