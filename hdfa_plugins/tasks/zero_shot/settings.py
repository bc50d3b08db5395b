"""The default settings of zero-shot tasks."""

from typing import Any

from hdfa_plugins.method.presets import ZERO_SHOT
from hdfa_plugins.method.settings import Settings


def zero_shot_settings(**changes: Any) -> Settings:
    return Settings.episodic(**ZERO_SHOT | changes)
