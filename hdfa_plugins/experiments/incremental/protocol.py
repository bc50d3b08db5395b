"""A class-incremental protocol: its classes in order, its few shots, and the figures it reports."""

import copy
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.benchmarks.utils import TaskLabels, make_avalanche_dataset
from avalanche.core import SupervisedPlugin

from hdfa_plugins._support.devices import shuffled
from hdfa_plugins._support.structures import leaves
from hdfa_plugins.core.statistics import by_label
from hdfa_plugins.service.scores import calibration_error, harmonic_mean, percent


class Protocol(NamedTuple):
    training: list[Any]  # experiences
    tests: list[Any]

    @classmethod
    def of(cls, benchmark: Any) -> "Protocol":
        try:
            protocol = cls(list(benchmark.train_stream), list(benchmark.test_stream))
            tested = protocol.tests_after(0)
        except (AttributeError, TypeError, IndexError) as error:
            raise ValueError(
                "The benchmark needs a train_stream and a test_stream, whose data sets have "
                f"`targets`, as those of Avalanche's nc_benchmark do ({error})."
            ) from error
        if not tested:
            raise ValueError("The first experience's classes have no test samples. Add some.")
        return protocol

    def arrivals(self) -> list[list[int]]:
        """Each experience's new classes."""
        found: list[list[int]] = []
        for experience in self.training:
            found.append(sorted(set(_rows(experience)).difference(*found)))
        return found

    def tests_after(self, index: int) -> dict[int, Any]:
        """The test experiences by their numbers, without the classes that are yet to come.

        A head would grow for those in evaluation.
        """
        seen, found = {k for own in self.training[: index + 1] for k in _rows(own)}, {}
        for number, test in enumerate(self.tests):
            if (groups := _rows(test)) and seen.issuperset(groups):
                found[number] = test
            elif rows := [row for k in seen.intersection(groups) for row in groups[k].tolist()]:
                found[number] = _with_data(test, test.dataset.subset(sorted(rows)))
        return found

    def tests_each_experience(self) -> bool:
        """Whether every training experience has a test experience of its own, in the same order."""
        pairs = zip(self.training, self.tests, strict=False)
        paired = all(_rows(train).keys() & _rows(test).keys() for train, test in pairs)
        return paired and len(self.training) == len(self.tests)

    def shots(self) -> int:
        """The samples that a typical later class has, over all the experiences that it comes in."""
        first, *later = self.arrivals()
        counts = Counter(int(k) for own in self.training for k in own.dataset.targets)
        return statistics.median_low(counts[k] for k in [*chain(*later)] or first)

    def with_shots(self, shots: int | None, seed: int) -> "Protocol":
        """At most `shots` samples of each class, in every experience but the first."""
        if shots is None:
            return self
        generator, (first, *later) = torch.Generator().manual_seed(seed), self.training

        def few(experience: Any) -> Any:
            groups = _rows(experience).values()
            rows = [shuffled(own, generator)[:shots] for own in groups]
            return _with_data(experience, experience.dataset.subset(torch.cat(rows).tolist()))

        return self._replace(training=[first, *map(few, later)])

    def as_classic(self) -> "Protocol":
        """With task labels and lists of classes, which Avalanche's newer benchmarks lack."""

        def completed(experience: Any) -> Any:
            if not hasattr(data := experience.dataset, "targets_task_labels"):
                data = make_avalanche_dataset(data, data_attributes=[TaskLabels([0] * len(data))])
            return _with_data(experience, data)

        return Protocol(*(list(map(completed, stream)) for stream in self))


def _rows(experience: Any) -> dict[int, torch.Tensor]:
    return by_label(torch.tensor([int(k) for k in experience.dataset.targets], dtype=torch.long))


def _with_data(experience: Any, dataset: Sequence[Any]) -> Any:
    experience = copy.copy(experience)
    experience._dataset = dataset  # Only the older kind of experience has a setter.
    experience.classes_in_this_experience = list(_rows(experience))
    return experience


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
