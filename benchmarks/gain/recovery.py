"""Neural ODEs against direct estimates and tuned shrinkage, on known distributions."""

import numpy as np

from benchmarks.gain.recovery_trial import DIM, LEAST_CURVED, MOST_CURVED, SHOTS, run_recovery
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_section


def section(curved: bool, seeds: int, steps: int) -> str:
    runs = [run_recovery(curved, steps=steps, seed=seed) for seed in range(seeds)]
    parameters = ["mean", "covariance", "curvature"][: 3 if curved else 2]
    errors = {name: np.array([run[name][: len(parameters)] for run in runs]) for name in runs[0]}
    rows = []
    for name, values in errors.items():
        shares = (values / errors["direct"]).T
        cells = [
            f"{error:.4f} ({share.mean():.2f} ± {share.std(ddof=min(1, seeds - 1)):.2f})"
            for error, share in zip(values.mean(0), shares, strict=True)
        ]
        rows.append([name, *cells])
    return markdown(["method", *parameters], rows)


def main() -> None:
    options = arguments(__doc__, data=False, seeds=3, steps=600)
    write_section(
        "elsewhere",
        "Distribution recovery",
        f"Squared error of each parameter over 1,000 new distributions in {DIM} dimensions, from "
        f"{SHOTS} samples each; lower is better. In brackets is its ratio to the direct "
        f"estimate's, with the deviation over {options.seeds} seeds. Each seed has its own family "
        "of distributions, whose means fall into groups. The HFA supplement does not state its "
        "family, so its errors cannot be compared with these.",
        "Tuned shrinkage is the least-squares linear correction of the direct estimates. It and "
        "the squared-error ODEs are fitted to the true parameters of other distributions of the "
        "family. Bi-level training sees only labels, and the average covariance that all ODEs "
        "start from.",
        "### Gaussians",
        section(False, options.seeds, options.steps),
        "### Wrapped normals",
        f"Five distributions share a curvature between -{LEAST_CURVED} and -{MOST_CURVED}. The "
        "direct estimate of it is by maximum likelihood. The ODEs start from the middle of the "
        "range, so the untrained row is the error of that constant.",
        section(True, options.seeds, options.steps),
    )


if __name__ == "__main__":
    main()
