"""Class-incremental learning on cached CIFAR-100 features: every method, both readouts, 3 seeds."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from benchmarks.pages import RESULTS, markdown, write_page

BASELINES = "replay,er-ace,icarl,ncm,fecam,gaussian"
RUNS = {"likelihood": f"hdfa,hfa,no-aug,{BASELINES}", "distance": "hdfa,no-aug"}


def command(data: Path, *options: str) -> tuple[list[dict[str, Any]], float]:
    """The results of `hdfa cil` in a process of its own, and its peak memory in GB."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "results.json"
        arguments = [
            "cil",
            str(data),
            "--base",
            "50",
            "--steps",
            "5",
            "--json",
            str(output),
            *options,
        ]
        process = subprocess.Popen([Path(sys.executable).with_name("hdfa"), *arguments])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("hdfa cil failed")
        return json.loads(output.read_text())["results"], usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the feature file")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for seed in range(options.seeds):
        for readout, methods in RUNS.items():
            for result in command(
                options.data, "--methods", methods, "--readout", readout, "--seed", str(seed)
            )[0]:
                runs[
                    result["method"] + (", distance readout" if readout == "distance" else "")
                ].append(result)
    _, gigabytes = command(options.data, "--methods", "hdfa")

    def average(name: str, key: str = "final_accuracy") -> float:
        return mean(result[key] for result in runs[name])

    def spread(name: str, key: str) -> str:
        values = [result[key] for result in runs[name]]
        return f"{mean(values):.2f} ± {stdev(values) if len(values) > 1 else 0:.2f}"

    rows = [
        [
            name,
            spread(name, "final_accuracy"),
            spread(name, "average_accuracy"),
            f"{average(name, 'bytes_per_class'):,.0f}",
            f"{average(name, 'seconds'):.0f}",
        ]
        for name in runs
    ]
    ours, by_distance = average("hdfa"), average("hdfa, distance readout")
    floors = [
        ("Final accuracy", ours, 66.5),
        ("Over fecam", ours - average("fecam"), 0),
        ("Over gaussian", ours - average("gaussian"), 0.5),
        ("Distance readout", by_distance, 62),
        ("Distance readout, over no-aug", by_distance - average("no-aug, distance readout"), 8),
    ]
    ceilings = [
        (
            "Time, as a multiple of replay's",
            average("hdfa", "seconds") / average("replay", "seconds"),
            10,
        ),
        ("Peak memory alone, GB", gigabytes, 2.5),
    ]
    targets = [
        [name, f"≥ {goal}", f"{value:.2f}", "yes" if value >= goal else "no"]
        for name, value, goal in floors
    ]
    targets += [
        [name, f"≤ {goal}", f"{value:.2f}", "yes" if value <= goal else "no"]
        for name, value, goal in ceilings
    ]
    write_page(
        RESULTS / "cil.md",
        "Class-incremental CIFAR-100 on ResNet18 features",
        f"50 base classes + 5 steps, 20 exemplars a class. Mean ± SD of {options.seeds} seeds.",
        markdown(["Method", "Final", "Average", "Bytes per class", "Seconds"], rows),
        markdown(["hdfa", "Target", "Measured", "Met"], targets),
    )


if __name__ == "__main__":
    main()
