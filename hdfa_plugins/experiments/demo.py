"""A classifier's first days in service, on data that needs no download."""

from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_digits

from hdfa_plugins.tasks.incremental.hdfa import HDFA

_SHOTS = 5


def run_demo(seed: int, say: Callable[[str], None]) -> tuple[dict[str, list[float]], list[int]]:
    """Each method's accuracy after each step, and the number of classes then."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(y))
    (x, test_x), (y, test_y) = (np.array_split(part[order], 2) for part in (x, y))
    model, means, classes = HDFA(), dict[int, np.ndarray](), []
    curves: dict[str, list[float]] = {"hdfa": [], "nearest class mean": []}

    def learn(what: str, rows: np.ndarray) -> None:
        model.add_classes(x[rows], y[rows])
        means.update({k: x[rows][y[rows] == k].mean(0) for k in np.unique(y[rows])})
        queries, truth = (part[test_y < len(means)] for part in (test_x, test_y))
        nearest = np.linalg.norm(queries[:, None] - list(means.values()), axis=-1).argmin(1)
        for curve, predicted in zip(
            curves.values(), (model.predict(queries), nearest), strict=True
        ):
            curve.append(100 * float((predicted == truth).mean()))
        classes.append(len(means))
        ours, theirs = (curve[-1] for curve in curves.values())
        say(f"{what}: {ours:.1f}% right (nearest class mean: {theirs:.1f}%).")

    say("Handwritten digits of 8 x 8 pixels arrive in steps. No step sees the earlier ones' data.")
    learn("Learned 0 to 5", np.flatnonzero(y < 6))
    learn("Added 6 and 7", np.flatnonzero((y == 6) | (y == 7)))
    rejected = model.is_unknown(test_x, false_rejection=0.05)
    say(
        f"Shown an 8, which it has never seen, it answers 'unknown' for "
        f"{rejected[test_y == 8].mean():.0%} of them. It rejects {rejected[test_y < 8].mean():.0%} "
        "of the known digits, where 5% was asked for."
    )
    for digit in (8, 9):
        learn(f"Added {digit} from only {_SHOTS} samples", np.flatnonzero(y == digit)[:_SHOTS])
        found = (model.predict(test_x[test_y == digit]) == digit).mean()
        say(f"    It recognises {found:.0%} of the other {digit}s.")
    return curves, classes
