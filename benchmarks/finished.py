"""Finished runs are kept on disk, so that a command that is started again repeats none."""

import json
from collections.abc import Callable
from pathlib import Path

from benchmarks.digest import digest
from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.training import fingerprint

CACHE = Path(".cache/finished")


def once(
    key: tuple[object, ...], run: Callable[[], Result], cache: Path = CACHE
) -> dict[str, float]:
    """The scores and seconds of `run`. `key` holds all that determines them but the code."""
    path = cache / f"result-{fingerprint(*key, digest(getattr(run, 'func', run).__module__))}.json"
    if not path.exists():
        result = run()
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps({"seconds": result.seconds, **result.scores}))
    return json.loads(path.read_text())
