"""The figures that papers on class-incremental learning report."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from avalanche.core import SupervisedPlugin

from hdfa_plugins._support.structures import leaves
from hdfa_plugins.service.scores import calibration_error, harmonic_mean, percent


class Answers(SupervisedPlugin):
    """Notes each test sample's label, whether it was answered rightly, and how confidently."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[np.ndarray] = []

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self.parts = []  # A strategy may also evaluate while it trains.

    def after_eval_iteration(self, strategy: Any, **kwargs: Any) -> None:
        outputs = leaves(strategy.mb_output)
        logits = outputs.get(("logits",), next(iter(outputs.values()))).float().cpu()
        labels, confidence = strategy.mb_y.cpu(), logits.softmax(1).amax(1).nan_to_num(0)
        self.parts.append(torch.stack([labels, logits.argmax(1) == labels, confidence]).numpy())

    def take(self, classes: Sequence[int]) -> np.ndarray:
        """Three rows, for the samples of those classes."""
        answers = np.concatenate(self.parts, 1).astype(np.float64)
        return answers[:, np.isin(answers[0], classes)]


def incremental_scores(
    answers: Sequence[np.ndarray], arrivals: Sequence[Sequence[int]], probabilities: bool
) -> dict[str, Any]:
    """`arrivals` has each experience's new classes, and `answers` what was answered after it.

    `matrix[i][j]` is the accuracy on experience j's classes after experience i. Scores that are no
    `probabilities` have no calibration error.
    """

    def accuracy(own: np.ndarray, classes: Sequence[int]) -> Any:
        right = own[1, np.isin(own[0], classes)]
        return percent(right.sum(), len(right))

    matrix = [[accuracy(own, ids) for ids in arrivals[: i + 1]] for i, own in enumerate(answers)]
    accuracies = [100 * float(right.mean()) for _, right, _ in answers]
    base, new = matrix[-1][0], accuracy(answers[-1], [k for ids in arrivals[1:] for k in ids])
    drops = [
        max(row[j] for row in matrix[j:-1]) - last
        for j, last in enumerate(matrix[-1][:-1])
        if last is not None
    ]
    return {
        "final_accuracy": accuracies[-1],
        "average_accuracy": sum(accuracies) / len(accuracies),
        "accuracies": accuracies,
        "base_accuracy": base,
        "new_accuracy": new,
        "harmonic": None if new is None else harmonic_mean(base, new),
        "forgetting": sum(drops) / len(drops) if drops else 0.0,
        "matrix": matrix,
        "ece": calibration_error(answers[-1][2], answers[-1][1]) if probabilities else None,
    }
