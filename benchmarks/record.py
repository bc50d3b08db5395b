"""The runs of a page that takes days, kept beside it so that several machines can add to it.

A script does only the runs that its file lacks. `--only WORDS` chooses runs by name, and `--again`
repeats them.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks import pages
from hdfa_plugins._support.atomic import atomic_path, one_writer

FORMAT_VERSION = 2
Scores = dict[str, Any]


class Record:
    """`results/NAME.json`: for each run, its scores and the commit and machine that gave them."""

    def __init__(self, name: str) -> None:
        self.path = pages.RESULTS / f"{name}.json"

    def read(self) -> dict[str, dict[str, Any]]:
        return json.loads(self.path.read_text())["runs"] if self.path.exists() else {}

    def scores(self) -> dict[str, Scores]:
        return {name: run["scores"] for name, run in self.read().items()}

    def measure(self, runs: Mapping[str, Callable[[], Scores]], only: str, again: bool) -> None:
        """Do the runs whose names have every word of `only`; those on record, only if `again`."""
        for name, run in runs.items():
            if words(only) <= words(name) and (again or name not in self.read()):
                entry = {"commit": pages.COMMIT, "machine": pages.machine(), "scores": run()}
                with one_writer(self.path), atomic_path(self.path) as scratch:
                    kept = dict(sorted((self.read() | {name: entry}).items()))
                    document = {"format_version": FORMAT_VERSION, "runs": kept}
                    scratch.write_text(json.dumps(document, indent=1) + "\n")

    def origin(self) -> str:
        """A paragraph on where the figures come from."""
        runs = self.read().values()
        machines, commits = (sorted({run[key] for run in runs}) for key in ("machine", "commit"))
        return (
            f"{'; '.join(machines)}. Commit {', '.join(commits)}. "
            f"[{self.path.name}]({self.path.name}) has each run's own."
        )


def words(text: str) -> set[str]:
    return set(text.replace(",", " ").replace(":", " ").split())
