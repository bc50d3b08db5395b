"""Time and memory against scikit-learn's LDA, from 12 classes to 10,000."""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks import pages
from benchmarks.inputs import CIFAR_FEATURES, arguments
from benchmarks.pages import markdown, write_section
from benchmarks.parallel import in_processes
from hdfa_plugins import HDFA
from hdfa_plugins.data import read_features

DIM, SHOTS, COUNTS = 512, 20, (250, 1000, 2500, 10_000)
MOST_FOR_BASELINES = 1000  # classes. LDA forms a covariance for each, and the others are slower.


class RanPac:
    def fit(self, x: np.ndarray, y: np.ndarray) -> "RanPac":
        from hdfa_plugins.experiments.incremental.baselines import RandomRidge

        self.head = RandomRidge(x.shape[1], int(y.max()) + 1, ridge=0.1, balance=0.0)
        self.head.learn(torch.from_numpy(x), torch.from_numpy(y).long())
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.head(torch.from_numpy(x)).argmax(1).numpy()


METHODS: dict[str, Callable[[], Any]] = {
    "HDFA": HDFA,
    "LDA": partial(LinearDiscriminantAnalysis, solver="lsqr", shrinkage=0.1),
    "Logistic regression": LogisticRegression,
    "RanPAC": RanPac,
}


def seconds(step: Callable[[], object], rounds: int = 1) -> float:
    """The median CPU time."""
    times = []
    for _ in range(rounds):
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return median(times)


def fit_seconds(model: Any, x: np.ndarray, y: np.ndarray, rounds: int = 1) -> float:
    return seconds(lambda: model.fit(x, y).predict(x[:1]), rounds)


def generated(classes: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.standard_normal((classes, SHOTS, DIM), np.float32)
    x += 0.5 * random.standard_normal((classes, 1, DIM), np.float32)
    return x.reshape(-1, DIM), np.repeat(range(classes), SHOTS)


def alone(method: str, classes: int) -> dict[str, float]:
    """Run in a process of its own, whose peak memory covers a fit, a save and a load."""
    model, (x, y) = METHODS[method](), generated(classes)
    with threadpool_limits(1), tempfile.TemporaryDirectory() as folder:
        model.fit(x[: 2 * SHOTS], y[: 2 * SHOTS])
        found = {"fit": fit_seconds(model, x, y)}
        if isinstance(model, HDFA):
            model.save(path := Path(folder) / "model")
            del model
            model, found["bytes"] = HDFA.load(path), path.stat().st_size / classes
        matrix = np.ascontiguousarray(x[:classes].T)
        found["predict"] = seconds(lambda: model.predict(x[:1]), 51)
        found["product"] = seconds(lambda: x[:1] @ matrix, 501)
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
    )
    return found | {"peak": int(peak.split()[1]) * 1024 / 1e9}


def plot(runs: dict[tuple[str, int], dict[str, float]]) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    titles = {"fit": "CPU seconds to fit", "peak": "Peak memory of the process, GB"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for method in METHODS:
            own = {count: run[key] for (name, count), run in runs.items() if name == method}
            axes.plot(list(own), list(own.values()), "o-", label=method)
        axes.set(xscale="log", yscale="log" if key == "fit" else "linear", title=title)
        axes.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS])
        axes.set_xlabel(f"Classes of {SHOTS} samples")
    axes.set_ylim(0)
    axes.legend(frameon=False)
    figure.savefig(pages.RESULTS / "scaling.png", dpi=110)


def main() -> None:
    found = read_features(arguments(__doc__).data / CIFAR_FEATURES)
    x, y = (part[found.is_train].numpy() for part in (found.features, found.labels))
    small = np.concatenate([np.flatnonzero(y == k)[:SHOTS] for k in range(12)])
    torch.set_num_threads(1)
    with threadpool_limits(1), tempfile.TemporaryDirectory() as folder:
        few = {n: fit_seconds(make(), x[small], y[small], 3) for n, make in METHODS.items()}
        whole = {
            n: fit_seconds(make(), x, y, 3 if n in ("HDFA", "LDA") else 1)
            for n, make in METHODS.items()
        }
        HDFA().fit(x, y).save(path := Path(folder) / "model")
        stored = path.stat().st_size / len(found.class_names)
    jobs = [(m, n) for m in METHODS for n in COUNTS if m == "HDFA" or n <= MOST_FOR_BASELINES]
    runs = {job: in_processes(alone, [job], 1)[0] for job in jobs}
    plot(runs)
    helps = []
    for _ in range(5):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(
            [Path(sys.executable).with_name("hdfa"), "--help"], capture_output=True, check=True
        )
        helps.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)

    ours = {count: runs["HDFA", count] for count in COUNTS}
    figures = {
        "Fit CIFAR-100, as a multiple of LDA": whole["HDFA"] / whole["LDA"],
        "Fit 12 classes of 20, as a multiple of LDA": few["HDFA"] / few["LDA"],
        **{
            f"Fit {b:,} classes, as a multiple of {a:,}": ours[b]["fit"] / ours[a]["fit"]
            for a, b in (COUNTS[:2], COUNTS[2:])
        },
        "GB to fit, save, load and predict 10,000 classes": ours[COUNTS[-1]]["peak"],
        "One prediction among 1,000 classes, as a multiple of one product": (
            ours[COUNTS[1]]["predict"] / ours[COUNTS[1]]["product"]
        ),
        "kB a stored class of CIFAR-100": stored / 1e3,
        "kB a stored class of 20 samples, among 1,000": ours[COUNTS[1]]["bytes"] / 1e3,
        "Seconds for `hdfa --help`": median(helps),
    }
    times = [["Fit 12 classes of 20", *few.values()], ["Fit CIFAR-100's 50,000", *whole.values()]]
    times += [
        [f"Fit {n:,} classes of 20", *(runs.get((m, n), {}).get("fit") for m in METHODS)]
        for n in COUNTS
    ]
    times.append(["One prediction among 1,000", *(runs[m, COUNTS[1]]["predict"] for m in METHODS)])
    write_section(
        "speed",
        "Speed against LDA",
        f"CPU time on one thread, at {DIM} dimensions, with default settings. A fit is timed up to "
        'its first answer. LDA is `LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1)`, '
        "logistic regression has scikit-learn's defaults, and RanPAC has 4,096 random features and "
        "one ridge. The sets of 250 classes and more are generated. Short timings are medians, and "
        "those of 250 classes and more are single runs.",
        markdown(["HDFA", "Measured"], [[work, f"{value:.2f}"] for work, value in figures.items()]),
        markdown(
            ["Seconds", *METHODS],
            [[str(w), *("not run" if v is None else f"{v:.3g}" for v in own)] for w, *own in times],
        ),
        "![Time and memory against the number of classes](scaling.png)",
    )


if __name__ == "__main__":
    main()
