"""Every method of `hdfa cil` on cached features, with new classes of 1, 5 and all samples."""

import argparse
from pathlib import Path

from benchmarks.classifier.scarce import SETS
from benchmarks.pages import RESULTS, markdown, write_page
from benchmarks.parallel import in_parallel
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.incremental_methods import METHODS
from hdfa_plugins.experiments.incremental_recipes import FEATURES, run_incremental
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.streams import open_stream
from hdfa_plugins.experiments.variants import LADDER

SHOTS, STEPS = (1, 5, None), 2
# Plain fine-tuning forgets nearly everything, and the paper's ablations have a page of their own.
NAMES = [name for name in METHODS if name not in ("naive", *LADDER[:-1])]


def run(path: Path, method: str, shots: int | None, seeds: int) -> Result:
    found = read_features(path)
    stream = open_stream(found, round(0.6 * len(found.class_names)), STEPS)
    return run_incremental(stream, FEATURES, [method], shots=shots, seeds=seeds)[0]


def cell(result: Result, key: str) -> str:
    deviation = result.scores.get("sd", {}).get(key)
    return f"{result.scores[key]:.1f}" + ("" if deviation is None else f" ± {deviation:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/benchmarks.md describes")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args, sections = parser.parse_args(), []
    for name in args.sets:
        path = args.data / f"{SETS[name]}.npz"
        jobs = [(path, method, shots, args.seeds) for method in NAMES for shots in SHOTS]
        results, rows = iter(in_parallel(run, jobs, args.jobs)), []
        for method in NAMES:
            one, five, full = (next(results) for _ in SHOTS)
            few = [cell(r, key) for r in (one, five) for key in ("final_accuracy", "harmonic")]
            size = f"{full.scores['bytes_per_class'] / 1e3:,.0f}"
            rows.append([method, *few, cell(full, "final_accuracy"), size, f"{full.seconds:.0f}"])
        heading = ["Method", "1 sample", "H", "5 samples", "H", "All", "kB a class", "Seconds"]
        sections += [f"## {SETS[name]}", markdown(heading, rows)]
    write_page(
        RESULTS / "cil.md",
        "Class-incremental learning on cached features",
        f"60% of the classes come first, with all their samples, and the others in {STEPS} steps. "
        "Cells are the final accuracy, and H, the harmonic mean of the accuracies on first and "
        f"later classes, over {args.seeds} seed(s). Methods that replay keep 20 samples a class. "
        "The last two columns are for full classes. The training samples of these data sets were "
        "in the shipped flows' meta-training: [few_samples](few_samples.md) has flows that never "
        "saw them.",
        *sections,
    )


if __name__ == "__main__":
    main()
