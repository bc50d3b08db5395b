"""A data set cut into base classes and steps, as an Avalanche benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hdfa_plugins._support.devices import shuffled
from hdfa_plugins.data import FeatureSet, ImageSet
from hdfa_plugins.experiments.dividing import train_test_mask

CLASS_ORDER_SEED = 1993  # As in many class-incremental papers: 68, 56, 78, … for 100 classes.


@dataclass(frozen=True)
class Stream:
    """Samples whose labels count in order of arrival, with `sizes` classes in each experience."""

    inputs: Tensor
    labels: Tensor
    train: Tensor  # masks over the samples
    test: Tensor
    held_out: Tensor  # a tenth of the training data, the same for every seed
    sizes: tuple[int, ...]

    @property
    def base(self) -> Tensor:
        return self.train & (self.labels < self.sizes[0])

    def first(self, experiences: int | None) -> "Stream":
        """The same stream without its later experiences."""
        sizes = self.sizes[:experiences]
        kept = self.labels < sum(sizes)
        return replace(self, train=self.train & kept, test=self.test & kept, sizes=sizes)

    def benchmark(
        self, train_transform: Callable | None = None, eval_transform: Callable | None = None
    ) -> Any:
        from avalanche.benchmarks import nc_benchmark

        return nc_benchmark(
            _Samples(self.inputs, self.labels, self.train),
            _Samples(self.inputs, self.labels, self.test),
            len(self.sizes),
            task_labels=False,
            fixed_class_order=range(sum(self.sizes)),
            per_exp_classes=dict(enumerate(self.sizes)),
            train_transform=train_transform,
            eval_transform=eval_transform,
        )


def open_stream(
    data: FeatureSet | ImageSet,
    base: int,
    steps: int,
    *,
    size: int = 32,
    validate: bool = False,
    order: Sequence[int] | None = None,
) -> Stream:
    sizes = experience_sizes(len(data.class_names), base, steps)
    is_train = train_test_mask(data.labels, data.is_train, 0, data.class_names)
    inputs = data.features if isinstance(data, FeatureSet) else data.decode(size)
    return make_stream(inputs, data.labels, is_train, sizes, validate, order)


def experience_sizes(classes: int, base: int, steps: int) -> tuple[int, ...]:
    if base < 2 or steps < 0 or base + steps > classes or (steps == 0 and base < classes):
        raise ValueError(
            f"{classes} classes cannot make {base} base classes and {steps} steps. Give at least "
            "2 base classes, and leave at least one class for each step."
        )
    return base, *(
        len(part) for part in np.array_split(range(classes - base), steps or 1) if len(part)
    )


def usual_order(classes: int) -> list[int]:
    return np.random.RandomState(CLASS_ORDER_SEED).permutation(classes).tolist()


def make_stream(
    inputs: Tensor,
    labels: Tensor,
    is_train: Tensor,
    sizes: tuple[int, ...],
    validate: bool,
    order: Sequence[int] | None = None,
) -> Stream:
    """With `validate`, the held-out tenth is scored and the test split is not touched.

    `order` lists the labels as their classes are to arrive.
    """
    order = order or usual_order(sum(sizes))
    labels, held_out = torch.tensor(order).argsort()[labels], torch.zeros_like(is_train)
    generator = torch.Generator().manual_seed(0)
    for label in range(sum(sizes)):
        rows = (is_train & (labels == label)).nonzero()[:, 0]
        held_out[shuffled(rows, generator)[: len(rows) // 10]] = True
    train, test = (is_train & ~held_out, held_out) if validate else (is_train, ~is_train)
    if not (test & (labels < sizes[0])).any():
        raise ValueError(
            "The base classes have no samples to test on. Add some, or use more base classes."
        )
    return Stream(inputs, labels, train, test, held_out, sizes)


class _Samples(Dataset):
    def __init__(self, inputs: Tensor, labels: Tensor, mask: Tensor) -> None:
        self.inputs, self.rows = inputs, mask.nonzero()[:, 0].tolist()
        self.targets = labels[mask].tolist()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[self.rows[index]], self.targets[index]
