"""An Avalanche benchmark as a comparison reads it: its classes in order, and its few shots."""

import copy
import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from avalanche.benchmarks.utils import TaskLabels, make_avalanche_dataset

from hdfa_plugins._support.devices import shuffled
from hdfa_plugins.method.statistics.moments import by_label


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
