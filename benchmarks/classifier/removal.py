"""How near removing classes comes to never having seen them."""

import numpy as np

from benchmarks.classifier import scarce
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, write_page
from hdfa_plugins import HDFA

CLASSES, REMOVED = 40, 4


def main() -> None:
    data, rows = arguments(__doc__).data, []
    for name, title in scarce.SETS.items():
        split = scarce.read_split(data, name, validate=False)
        x, _ = scarce.flat(split.test[:CLASSES])
        for samples in (20, None):
            train = [own[:samples] for own in split.train[: CLASSES + REMOVED]]
            removed = HDFA().fit(*scarce.flat(train)).remove_classes(range(CLASSES, len(train)))
            a, b = (
                m.predict_proba(x) for m in (removed, HDFA().fit(*scarce.flat(train[:CLASSES])))
            )
            gaps, changed = np.abs(a - b).max(1), 100 * (a.argmax(1) != b.argmax(1)).mean()
            rows.append(
                [
                    title,
                    str(samples or "all"),
                    f"{gaps.mean():.4f}",
                    f"{gaps.max():.4f}",
                    f"{changed:.2f}%",
                ]
            )
    write_page(
        "removal",
        "Removing classes",
        f"A classifier of {CLASSES + REMOVED} classes loses {REMOVED}, and is compared with one "
        "that never saw those. A test sample's gap is the largest difference between its "
        "probabilities.",
        markdown(
            ["Features", "Samples a class", "Mean gap", "Largest gap", "Answers that differ"], rows
        ),
    )


if __name__ == "__main__":
    main()
