"""The engines that come with the package. Importing one enters it in the table."""

from hdfa_plugins.core.engine import ENGINES, Engine
from hdfa_plugins.core.estimators import paper as _paper  # noqa: F401
from hdfa_plugins.core.estimators import pretrained as _shipped  # noqa: F401
from hdfa_plugins.core.settings import Constants, Settings

__all__ = ["ENGINES", "Engine", "make_engine"]


def make_engine(dim: int, settings: Settings, constants: Constants) -> Engine:
    return ENGINES[settings.estimator](dim, settings, constants)
