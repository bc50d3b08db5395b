"""HDFALoss against cross-entropy and ISDA, from pixels, on a small part of CIFAR-100."""

import torch

from benchmarks.elsewhere.classification_run import Recipe, run_classification
from benchmarks.inputs import arguments, cifar_images
from benchmarks.pages import write_section
from benchmarks.study import Choice, Study
from hdfa_plugins.data import read_images
from hdfa_plugins.experiments.fingerprints import fingerprint
from hdfa_plugins.experiments.results import Result
from hdfa_plugins.experiments.training import Schedule

SIZE, EPOCHS, BATCH = 16, 25, 50
EVERY = 4  # Every fourth class is used.
TRAIN, VALIDATION = 100, 200  # images of each class; its other images test
SEEDS, RATES = 4, (0.01, 0.03, 0.09)
# The baselines' are what `tune` chose. HDFALoss has its default strength, and a rate that was
# chosen on the same validation images, for a network with a cheaper last layer.
TUNED = {
    "cross-entropy": Choice("cross-entropy", 0.03, {}),
    "isda": Choice("isda", 0.03, {"strength": 5.0}),
    "no-aug": Choice("no-aug", 0.01, {}),
    "hfa": Choice("hfa", 0.03, {"strength": 3.0}),
    "paper": Choice("paper", 0.03, {"strength": 3.0}),
}
COMPARISONS = (
    ("The hyperbolic head", "no-aug", "cross-entropy"),
    ("Augmentation", "hfa", "no-aug"),
    ("Synthetic classes", "paper", "hfa"),
    ("The default loss", "hfa", "cross-entropy"),
    ("The default loss", "hfa", "isda"),
)


def tune(study: Study) -> dict[str, Choice]:
    """A stronger augmentation shortens the weights, so it is tried at every rate."""
    plain = study.best(Choice("cross-entropy", lr, {}) for lr in RATES)
    head = study.best(Choice("no-aug", lr, {}) for lr in RATES)
    hfa = study.best(Choice("hfa", lr, {"strength": s}) for lr in RATES for s in (0.5, 3.0))
    return {
        "cross-entropy": plain,
        "isda": study.best(plain.but("isda", strength=s) for s in (0.5, 5.0)),
        "no-aug": head,
        "hfa": hfa,
        "paper": hfa.but("paper"),
    }


def main() -> None:
    options = arguments(__doc__, tune=False)
    images = read_images(cifar_images(options.data))
    assert images.is_train is not None
    rows = (images.labels % EVERY == 0).nonzero()[:, 0]
    pixels, labels = images.decode(SIZE, rows), images.labels[rows] // EVERY
    train, validation = torch.zeros(2, len(rows), dtype=torch.bool)
    generator = torch.Generator().manual_seed(0)
    for label in labels.unique():
        own = (images.is_train[rows] & (labels == label)).nonzero()[:, 0]
        own = own[torch.randperm(len(own), generator=generator)]
        train[own[:TRAIN]] = validation[own[TRAIN : TRAIN + VALIDATION]] = True
    test = ~train & ~validation

    def run(choice: Choice, seed: int, final: bool) -> Result:
        data = pixels, labels, train, test if final else validation
        recipe = Recipe("small", Schedule(EPOCHS, choice.lr, BATCH))
        return run_classification(
            *data, recipe, [choice.method], seed=seed, options=choice.options
        )[0]

    study = Study(run, fingerprint(pixels, labels, train, validation, EPOCHS, BATCH))
    chosen = tune(study) if options.tune else TUNED
    write_section(
        "elsewhere",
        "General classification",
        f"**The protocol differs from the paper's** (CIFAR-10, WRN-28-10): {len(labels.unique())} "
        f"classes of CIFAR-100 at {SIZE} px, {int(train.sum()):,} training images, the `small` "
        f"backbone, {EPOCHS} epochs. Settings are chosen on {int(validation.sum()):,} held-out "
        f"training images, and the other {int(test.sum()):,} images of those classes test. Within "
        "a seed, all methods share the backbone's first weights and the batches. `hfa` is "
        "`HDFALoss` as it comes.",
        *study.report(chosen, COMPARISONS, SEEDS),
    )


if __name__ == "__main__":
    main()
