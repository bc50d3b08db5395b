"""List the stale result pages. Given the folder of data, run their scripts again."""

import argparse
import os
import subprocess
import sys
import time

from benchmarks.catalogue import SCRIPTS, Script


def run(script: Script, data: str) -> bool:
    """Timings assume one thread. Only the networks of the published cells take more."""
    threads = {} if script.module.startswith("published") else {"OMP_NUM_THREADS": "1"}
    command, start = [sys.executable, "-m", script.name, *[data] * script.takes_data], time.time()
    print(f"Running {script.name}: about {script.minutes} minutes of one core.", flush=True)
    failed = subprocess.run(command, env=os.environ | threads).returncode
    minutes = (time.time() - start) / 60
    print(f"{script.name} {'failed after' if failed else 'took'} {minutes:.0f} minutes.")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", nargs="?", help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--all", action="store_true", help="also the pages that are current")
    args = parser.parse_args()
    if args.data is not None and not os.path.isdir(args.data):  # noqa: PTH112
        parser.error(f"{args.data!r} is not a folder. docs/benchmarks.md says what it must hold.")
    due = [script for script in SCRIPTS if args.all or script.stale_pages()]
    for script in due:
        print(f"{', '.join(script.written):28}{script.minutes:4} minutes  {script.name}")
    total = sum(script.minutes for script in due)
    print(
        f"{len(due)} scripts, about {total:,} minutes of one core." if due else "No page is stale."
    )
    if args.data:
        due = [script for script in due if not run(script, args.data)]
    raise SystemExit(bool(due))


if __name__ == "__main__":
    main()
