"""The engines that come with the package. Importing one enters it in the table."""

from hdfa_plugins.method.engine import ENGINES, Engine
from hdfa_plugins.method.paper import engine as _paper  # noqa: F401
from hdfa_plugins.method.presets import Constants
from hdfa_plugins.method.settings import Settings
from hdfa_plugins.method.shipped import engine as _shipped  # noqa: F401

__all__ = ["ENGINES", "Engine", "make_engine"]


def make_engine(dim: int, settings: Settings, constants: Constants) -> Engine:
    return ENGINES[settings.estimator](dim, settings, constants)
