"""What an `HDFA` knows at one moment. An edit makes a new one, so threads can share it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hdfa_plugins._support.messages import progress
from hdfa_plugins._support.modules import outside_inference
from hdfa_plugins.classifier.inputs import LONG, EarlyRows, Label, Rows, label_array
from hdfa_plugins.core.model import Model
from hdfa_plugins.core.statistics import ClassStatistics
from hdfa_plugins.core.unknown import Detector, scored, scorer_of


@contextmanager
def locally() -> Iterator[None]:
    """Work that is the same in any gradient mode."""
    with outside_inference(), torch.no_grad():
        yield


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Nothing that it holds is ever changed. What can be derived is, when first needed."""

    learned: Model  # Its statistics are current; its classifier is too, unless `stale`.
    names: tuple[Label, ...]  # of the classes, by id
    columns: list[str] | None  # of the features, if they came with names
    stale: bool = False
    stored_scorer: Model | None = None  # where it is not to be derived
    early: EarlyRows | None = None

    @cached_property
    def model(self) -> Model:
        """The fitted model."""
        if not self.stale:
            return self.learned
        with locally():
            (model := self.learned.fork()).refit()
        return model

    @cached_property
    def labels(self) -> NDArray[Any]:
        return label_array(self.names)

    @cached_property
    def scorer(self) -> Model:
        """The model that gives the unknown score."""
        with locally():
            return self.stored_scorer or scorer_of(self.model)

    @cached_property
    def detector(self) -> Detector:
        with locally():
            return Detector.of(self.model, self.scorer, self.model.statistics)

    def settled(self) -> Self:
        """The same, but holding its fit if that has been made, so that a copy has it too."""
        return replace(self, learned=self.model, stale=False) if "model" in vars(self) else self

    def forked(self) -> Self:
        """A copy that its maker may still change, before sharing it. It takes no refit."""
        now = self.settled()
        scorer = None if now.stored_scorer in (None, now.learned) else now.scorer.fork()
        return replace(now, learned=now.learned.fork(), stored_scorer=scorer)

    def answer(self, features: Any, read: Callable[[Tensor], Tensor]) -> NDArray[Any]:
        """What `read` makes of each sample's logits."""
        return self._in_chunks(features, lambda x: read(self._logits(x)))

    def best(self, features: Any) -> NDArray[Any]:
        """The id of each sample's most probable class."""
        return self.answer(features, lambda logits: logits.argmax(-1))

    def unknown_score(self, features: Any) -> NDArray[np.float32]:
        return self._in_chunks(features, partial(self.detector, self.model.classifier))

    def threshold(self, false_rejection: float) -> float:
        return self.sealed().detector.threshold(self.model.classifier, false_rejection)

    def sealed(self) -> Self:
        """The same answers, but the calibration samples have set the threshold and are gone."""
        return self._sealed if len(self.learned.statistics.calibration) else self

    def with_statistics(self, statistics: ClassStatistics) -> Self:
        """A copy whose fit stands, for statistics that differ only in their calibration."""
        model = self.model.fork()
        scorer = model if self.scorer is self.model else self.scorer.fork()
        model.statistics = scorer.statistics = statistics
        return replace(self, learned=model, stale=False, stored_scorer=scorer, early=None)

    @cached_property
    def _sealed(self) -> Self:
        with locally():
            return self.with_statistics(scored(self.scorer))

    @cached_property
    def _logits(self) -> Callable[[Tensor], Tensor]:
        with locally():
            return self.model.classifier.by_class()

    @cached_property
    def _chunk(self) -> int:
        return self.model.classifier.chunk()

    @torch.no_grad()
    def _in_chunks(self, features: Any, read: Callable[[Tensor], Tensor]) -> NDArray[Any]:
        model, rows = self.model, Rows(features, self.columns)
        size, answers = self._chunk, np.empty(0)
        blocks = enumerate(rows.blocks(size, model.statistics.mean.device))
        for k, x in progress(blocks, "Predicting", len(rows) // size, len(rows) >= LONG):
            part = read(x).cpu().numpy()
            answers = answers if k else np.empty((len(rows), *part.shape[1:]), part.dtype)
            answers[k * size : (k + 1) * size] = part
        return answers
