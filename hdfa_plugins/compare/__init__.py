"""Your own model, data and method, beside HDFA and the baselines."""

from hdfa_plugins.compare._episodes import compare_episodes
from hdfa_plugins.compare._incremental import compare_incremental

__all__ = ["compare_episodes", "compare_incremental"]
