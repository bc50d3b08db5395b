"""Train the flows that ship with the package, and replace its weights with them."""

import argparse
import shutil
from pathlib import Path

from benchmarks.classifier.scarce import SETS
from benchmarks.parallel import in_parallel
from benchmarks.shipped import steps
from benchmarks.shipped.sources import SOURCES
from hdfa_plugins.method.shipped.flows import WEIGHTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--tasks", type=int, default=steps.TASKS)
    parser.add_argument("--steps", type=int, default=steps.STEPS)
    parser.add_argument("--jobs", type=int, default=2, help="cores to use")
    parser.add_argument(
        "--controls",
        action="store_true",
        help="train, and only into the cache, the flows that see only counts or lack a data set",
    )
    args = parser.parse_args()
    in_parallel(steps.make_source, [(name, args.data) for name in SOURCES], args.jobs)
    shards = [(start, args.data) for start in range(0, args.tasks, steps.SHARD)]
    in_parallel(steps.make_tasks, shards, args.jobs)
    controls = [(steps.COUNTS_ONLY, 0), *((name, seed) for name in SETS for seed in range(3))]
    runs = [(*run, args.tasks, args.steps) for run in (controls if args.controls else [("all", 0)])]
    in_parallel(steps.make_weights, runs, args.jobs)
    if not args.controls:
        shutil.copyfile(steps.weights_path("all", 0), str(WEIGHTS))


if __name__ == "__main__":
    main()
