"""CIFAR-100, 50 base classes + 5 steps, from pixels with the small recipe and no pretraining."""

import argparse
from pathlib import Path

from benchmarks.pages import RESULTS, markdown, write_page
from hdfa_plugins.data import read_images
from hdfa_plugins.experiments.incremental import open_stream, run_incremental
from hdfa_plugins.experiments.incremental_recipes import RECIPES
from hdfa_plugins.experiments.results import cells

MARGINS = {"replay": 8, "icarl": 4, "fecam": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds train/ and test/")
    stream = open_stream(read_images(parser.parse_args().data), 50, 5)
    results = run_incremental(
        stream, RECIPES["small"], ["hdfa", *MARGINS, "gaussian"], cache=Path(".cache/runs")
    )
    final = {result.method: result.scores["final_accuracy"] for result in results}
    goals = [("Final accuracy", final["hdfa"], 58)]
    goals += [(f"Over {name}", final["hdfa"] - final[name], goal) for name, goal in MARGINS.items()]
    write_page(
        RESULTS / "cil_pixels.md",
        "Class-incremental CIFAR-100 from pixels",
        "One seed and one base network, whose training is in every method's seconds. With 10,000 "
        "test images, an accuracy's 95% interval is about ± 1.0.",
        markdown(*cells(results)),
        markdown(
            ["hdfa", "Target", "Measured", "Met"],
            [[n, f"≥ {g}", f"{v:.2f}", "yes" if v >= g else "no"] for n, v, g in goals],
        ),
    )


if __name__ == "__main__":
    main()
