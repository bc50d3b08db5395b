"""Scores of predictions, in percent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BINS = 15
_PAIRS = 20


def reliability(confidence: NDArray[Any], right: NDArray[Any]) -> list[dict[str, float]]:
    """For each of 15 equal bins of confidence that has samples: their count, mean and accuracy."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return [
        {
            "samples": int((own := bins == k).sum()),
            "confidence": 100 * float(confidence[own].mean()),
            "accuracy": 100 * float(right[own].mean()),
        }
        for k in np.unique(bins)
    ]


def calibration_error(confidence: NDArray[Any], right: NDArray[Any]) -> float:
    """How far the stated confidence is from the accuracy, on average over those bins (ECE)."""
    bins = reliability(confidence, right)
    return sum(b["samples"] * abs(b["confidence"] - b["accuracy"]) for b in bins) / len(right)


def harmonic_mean(first: float, second: float) -> float:
    return 2 * first * second / (first + second) if first + second else 0.0


def classification_scores(
    names: list[Any], truth: NDArray[Any], predicted: NDArray[Any], confidence: NDArray[Any]
) -> dict[str, Any]:
    """`truth` and `predicted` index `names`. A score of no samples is None."""
    right, count = truth == predicted, len(names)
    samples, chosen, hits = (
        np.bincount(x, minlength=count) for x in (truth, predicted, truth[right])
    )
    pairs, times = np.unique(np.stack([truth, predicted], 1)[~right], axis=0, return_counts=True)
    recalls = [percent(hit, total) for hit, total in zip(hits, samples, strict=True)]
    present = [recall for recall in recalls if recall is not None]
    return {
        "accuracy": percent(right.sum(), len(right)),
        "balanced_accuracy": float(np.mean(present)) if present else None,
        "ece": calibration_error(confidence, right) if present else None,
        "per_class": [
            {
                "class": name,
                "samples": int(samples[k]),
                "precision": percent(hits[k], chosen[k]),
                "recall": recalls[k],
            }
            for k, name in enumerate(names)
        ],
        "confused_pairs": [
            {"class": names[pairs[k, 0]], "predicted": names[pairs[k, 1]], "count": int(times[k])}
            for k in np.argsort(-times, kind="stable")[:_PAIRS]
        ],
        "reliability": reliability(confidence, right),
    }


def percent(part: float, whole: float) -> float | None:
    return float(100 * part / whole) if whole else None
