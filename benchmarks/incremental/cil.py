"""Every method of `hdfa cil` on cached features, with new classes of 1, 5 and all samples."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.classifier.scarce import SETS
from benchmarks.finished import once
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_section
from benchmarks.parallel import in_parallel
from hdfa_plugins.data import read_features
from hdfa_plugins.experiments.fingerprints import file_digest
from hdfa_plugins.experiments.incremental.methods import METHODS
from hdfa_plugins.experiments.incremental.recipes import FEATURES, run_incremental
from hdfa_plugins.experiments.incremental.streams import open_stream
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.variants import LADDER

SHOTS, STEPS = (1, 5, None), 2
# Plain fine-tuning forgets nearly everything, and the paper's ablations have a page of their own.
NAMES = [name for name in METHODS if name not in ("naive", *LADDER[:-1])]


def run(path: Path, method: str, shots: int | None, seeds: int) -> Result:
    found = read_features(path)
    stream = open_stream(found, round(0.6 * len(found.class_names)), STEPS)
    return run_incremental(stream, FEATURES, [method], shots=shots, seeds=seeds)[0]


def measure(path: Path, *job: Any) -> dict[str, Any]:
    return once(job, partial(run, path, *job), file_digest(path))


def cell(scores: dict[str, Any], key: str) -> str:
    deviation = scores.get("sd", {}).get(key)
    return f"{scores[key]:.1f}" + ("" if deviation is None else f" ± {deviation:.1f}")


def main() -> None:
    args, sections = arguments(__doc__, seeds=3, jobs=2), []
    for name in SETS:
        path = args.data / f"{SETS[name]}.npz"
        jobs = [(path, method, shots, args.seeds) for method in NAMES for shots in SHOTS]
        results, rows = iter(in_parallel(measure, jobs, args.jobs)), []
        for method in NAMES:
            one, five, full = (next(results) for _ in SHOTS)
            few = [cell(r, key) for r in (one, five) for key in ("final_accuracy", "harmonic")]
            size = f"{full['bytes_per_class'] / 1e3:,.0f}"
            rows.append(
                [method, *few, cell(full, "final_accuracy"), size, f"{full['seconds']:.0f}"]
            )
        heading = ["Method", "1 sample", "H", "5 samples", "H", "All", "kB a class", "Seconds"]
        sections += [f"### {SETS[name]}", markdown(heading, rows)]
    write_section(
        "cil",
        "Class-incremental learning on cached features",
        f"60% of the classes come first, with all their samples, and the others in {STEPS} steps. "
        "Cells are the final accuracy, and H, the harmonic mean of the accuracies on first and "
        f"later classes, as the mean ± SD of {args.seeds} seeds. Methods that replay keep 20 "
        "samples a class. The last two columns are for full classes. The pretrained ODEs trained "
        "on the training samples of the text sets, and on no class of CIFAR-100.",
        *sections,
    )


if __name__ == "__main__":
    main()
