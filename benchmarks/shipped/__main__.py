"""Train the flows that ship with the package, and replace its weights with them."""

import argparse
from pathlib import Path

from benchmarks.parallel import in_parallel
from benchmarks.shipped import steps
from benchmarks.shipped.sources import SOURCES
from hdfa_plugins.core.estimators.flows import WEIGHTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--tasks", type=int, default=steps.TASKS)
    parser.add_argument("--steps", type=int, default=steps.STEPS)
    parser.add_argument("--jobs", type=int, default=2, help="cores to use")
    args = parser.parse_args()
    in_parallel(steps.make_source, [(name, args.data) for name in SOURCES], args.jobs)
    shards = [(start, args.data) for start in range(0, args.tasks, steps.SHARD)]
    in_parallel(steps.make_tasks, shards, args.jobs)
    in_parallel(steps.make_weights, [(args.tasks, args.steps, Path(str(WEIGHTS)))], 1)


if __name__ == "__main__":
    main()
