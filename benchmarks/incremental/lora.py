"""A pretrained transformer with LoRA, as classes arrive: the plugin beside baselines."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.finished import once
from benchmarks.incremental import models
from benchmarks.incremental.layers import DINO, Pair, draw
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, spread, write_section
from benchmarks.parallel import in_parallel
from hdfa_plugins.compare import compare_incremental
from hdfa_plugins.experiments.fingerprints import fingerprint
from hdfa_plugins.experiments.results import Result

_MODEL = partial(models.WithLora, DINO)
PAIRS = {
    "CIFAR-100": Pair(_MODEL, partial(models.cifar, size=56), 30, 30, 30, 3),
    "Omniglot": Pair(_MODEL, partial(models.omniglot, size=56), 60, 10, 10, 4),
}
EXEMPLARS = 5
# Adam's rates, from which each method takes the best on other classes. `gaussian` trains nothing.
RATES = {
    "hdfa": (1e-3, 3e-3),
    "replay": (1e-3, 3e-3),
    "slca": (1e-2, 3e-2),
    "ranpac": (1e-3, 3e-3),
    "gaussian": (1e-3,),
}


def accuracy(data: Path, name: str, method: str, rate: float, seed: int, validate: bool) -> float:
    stream = draw(pair := PAIRS[name], data, seed, validate)

    def run() -> Result:
        table = compare_incremental(
            pair.model,
            stream.benchmark(),
            [method],
            epochs=pair.epochs,
            optimizer=partial(torch.optim.Adam, lr=rate),
            seed=seed,
            exemplars=EXEMPLARS,
        )
        return Result(method, 0.0, {"accuracy": float(table["final_accuracy"].iloc[0])})

    found = once((name, method, rate, seed), run, fingerprint(*vars(stream).values()))["accuracy"]
    print(name, method, rate, seed, validate, f"{found:.1f}", flush=True)
    return found


def scores(data: Path, name: str, method: str, seeds: int) -> tuple[float, list[float]]:
    """The rate that validates best, and the test accuracy of each seed with it."""
    rates = RATES[method]
    validated = partial(accuracy, data, name, method, seed=0, validate=True)
    rate = max(rates, key=validated) if rates[1:] else rates[0]
    return rate, [accuracy(data, name, method, rate, seed, False) for seed in range(seeds)]


def main() -> None:
    args, cells = arguments(__doc__, seeds=3, jobs=2), [(n, m) for n in PAIRS for m in RATES]
    jobs = [(args.data, *cell, args.seeds) for cell in cells]
    found, rows = dict(zip(cells, in_parallel(scores, jobs, args.jobs), strict=True)), []
    for name, pair in PAIRS.items():
        ours, *others = (np.array(found[name, method][1]) for method in RATES)
        rows.append(
            [
                f"{name}: {pair.classes} classes of {pair.samples}",
                *map(spread, (ours, *others)),
                spread(ours - max(others, key=np.mean)),
                ", ".join(f"{found[name, method][0]:g}" for method in list(RATES)[:-1]),
            ]
        )
    write_section(
        "plugin",
        "A pretrained transformer with LoRA",
        f"The final accuracy of `{DINO}` at 56 px, with LoRA of rank 8 on its queries and values. "
        "Two fifths of the classes come first, and the rest in two steps. `hdfa` and `replay` keep "
        f"{EXEMPLARS} exemplars a class, and the others keep statistics alone. `ranpac` and "
        "`gaussian` read the same layers as the plugin. Each method chose Adam's rate from two, on "
        f"other classes. ± is the standard deviation of {args.seeds} seeds. So small a size is far "
        "from what the network knows, which favours every method that trains it.",
        markdown(["Data", *(f"`{m}`" for m in RATES), "Lead over the best", "Rates"], rows),
    )


if __name__ == "__main__":
    main()
