"""List the scripts that write result pages. Given the folder of data, run them."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.catalogue import SCRIPTS, Script


def run(script: Script, data: Path) -> bool:
    """Timings assume one thread. Only the networks of the published cells take more."""
    threads = {} if script.module.startswith("published") else {"OMP_NUM_THREADS": "1"}
    command, start = [sys.executable, "-m", script.name, *[data] * script.takes_data], time.time()
    print(f"Running {script.name}: about {script.minutes} minutes of one core.", flush=True)
    failed = subprocess.run(list(map(str, command)), env=os.environ | threads).returncode
    minutes = (time.time() - start) / 60
    print(f"{script.name} {'failed after' if failed else 'took'} {minutes:.0f} minutes.")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="see benchmarks/inputs.py")
    parser.add_argument("pages", nargs="*", help="only these pages or scripts, such as suite")
    args = parser.parse_args()
    if args.data is not None and not args.data.is_dir():
        parser.error(f"{args.data} is not a folder. benchmarks/inputs.py says what it must hold.")
    if unknown := set(args.pages).difference(*(script.words for script in SCRIPTS)):
        parser.error(f"There is no page {min(unknown)}. `python -m benchmarks` lists them.")
    chosen = [s for s in SCRIPTS if not args.pages or set(args.pages) & s.words]
    for script in chosen:
        print(f"{script.page:14}{script.minutes:4} minutes  {script.name}")
    print(f"In all, about {sum(script.minutes for script in chosen):,} minutes of one core.")
    raise SystemExit(bool(args.data and [s for s in chosen if not run(s, args.data)]))


if __name__ == "__main__":
    main()
