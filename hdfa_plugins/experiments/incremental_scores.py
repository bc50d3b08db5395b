"""The figures that papers on class-incremental learning report."""

from collections.abc import Iterable, Sequence
from itertools import chain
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
        self.parts: list[list[np.ndarray]] = []  # the batches of each test experience

    def before_eval(self, strategy: Any, **kwargs: Any) -> None:
        self.parts = []  # A strategy may also evaluate while it trains.

    def before_eval_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.parts.append([])

    def after_eval_iteration(self, strategy: Any, **kwargs: Any) -> None:
        outputs = leaves(strategy.mb_output)
        logits = outputs.get(("logits",), next(iter(outputs.values()))).float().cpu()
        labels, confidence = strategy.mb_y.cpu(), logits.softmax(1).amax(1).nan_to_num(0)
        self.parts[-1].append(torch.stack([labels, logits.argmax(1) == labels, confidence]).numpy())

    def take(self, classes: Sequence[int], experiences: Iterable[int]) -> np.ndarray:
        """For the samples of those classes: the three rows, and a fourth of their `experiences`."""
        numbered = [
            np.pad(batch, ((0, 1), (0, 0)), constant_values=number)
            for number, batches in zip(experiences, self.parts, strict=True)
            for batch in batches
        ]
        answers = np.concatenate(numbered, 1).astype(np.float64)
        return answers[:, np.isin(answers[0], classes)]


def incremental_scores(
    answers: Sequence[np.ndarray],
    arrivals: Sequence[Sequence[int]],
    probabilities: bool,
    by_experience: bool,
) -> dict[str, Any]:
    """`arrivals` has each experience's new classes, and `answers` what was answered after it.

    `matrix[i][j]` is the accuracy after experience i, on test experience j if `by_experience`, and
    otherwise on the classes that j brought. Scores that are no `probabilities` have no calibration
    error.
    """

    def accuracy(own: np.ndarray, classes: Any) -> Any:
        right = own[1, np.isin(own[0], classes)]
        return percent(right.sum(), len(right))

    def cell(own: np.ndarray, j: int) -> Any:
        return (
            accuracy(own[:, own[3] == j], own[0]) if by_experience else accuracy(own, arrivals[j])
        )

    matrix = [[cell(own, j) for j in range(i + 1)] for i, own in enumerate(answers)]
    accuracies = [100 * float(own[1].mean()) for own in answers]
    base, new = (accuracy(answers[-1], ids) for ids in (arrivals[0], [*chain(*arrivals[1:])]))
    drops = [
        max(row[j] for row in matrix[j:-1]) - last
        for j, last in enumerate(matrix[-1][:-1])
        if last is not None
    ]
    return {
        "final_accuracy": accuracies[-1],
        "average_accuracy": sum(accuracies) / len(accuracies),
        "drop": accuracies[0] - accuracies[-1],
        "accuracies": accuracies,
        "base_accuracy": base,
        "new_accuracy": new,
        "harmonic": None if new is None else harmonic_mean(base, new),
        "forgetting": sum(drops) / len(drops) if drops else 0.0,
        "matrix": matrix,
        "ece": calibration_error(answers[-1][2], answers[-1][1]) if probabilities else None,
    }
