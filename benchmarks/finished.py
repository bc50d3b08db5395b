"""Finished runs are kept on disk, so that a command that is started again repeats none."""

import json
from collections.abc import Callable
from pathlib import Path

from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.experiments.fingerprints import PACKAGE, code_digest, fingerprint
from hdfa_plugins.experiments.results import Result, versions

CACHE = Path(".cache/finished")
# Taken at the start, since the files may be edited while a long run goes on.
CODE = fingerprint(code_digest(PACKAGE, Path(__file__).parent), versions())


def once(
    key: tuple[object, ...], run: Callable[[], Result], data: str, cache: Path = CACHE
) -> dict[str, float]:
    """The scores and seconds of `run`, which is repeated after any change to its code or data.

    `key` holds the run's settings, and `data` is a hash of what it reads.
    """
    path = cache / f"result-{fingerprint(*key, data, CODE)}.json"
    if not path.exists():
        result = run()
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps({"seconds": result.seconds, **result.scores}))
    return json.loads(path.read_text())
