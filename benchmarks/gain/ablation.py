"""Each mechanism of the estimator, switched off alone."""

import copy
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.gain.ablation_tasks import classifier_tasks, episode_scores
from benchmarks.inputs import arguments
from benchmarks.pages import markdown, paired, write_page
from hdfa_plugins.core.estimators import flows
from hdfa_plugins.core.frame import derive_frame

_S = "hdfa_plugins.core."
_E = "hdfa_plugins.episodic."


class Mechanism(NamedTuple):
    name: str
    off: Callable[[], AbstractContextManager[Any]] = nullcontext
    changes: dict[str, Any] | None = None
    stage: str = "estimator"  # or "statistics", "frame", "unknown", "episodes"


def _set(target: str, value: Any) -> Callable[[], AbstractContextManager[Any]]:
    return partial(patch, target, value)


@contextmanager
def _states(*states: tuple[str, ...], **values: float) -> Iterator[None]:
    """The ODEs with these states give these constant outputs."""
    plain = flows.SetFlow.forward

    def forward(self: flows.SetFlow, *args: Any) -> flows.State:
        found = plain(self, *args)
        fixed = {n: torch.full_like(found[n], v) for n, v in values.items() if n in found}
        return found | fixed if self.state in states else found

    with patch.object(flows.SetFlow, "forward", forward):
        yield


@contextmanager
def _without_rarity() -> Iterator[None]:
    def derive(embedding: Any, statistics: Any) -> None:
        rooted, embedding.rooted = embedding.rooted, torch.tensor(False)
        derive_frame(embedding, statistics)
        embedding.rooted = rooted

    with patch(_S + "spaces.derive_frame", derive):
        yield


_classes = partial(partial, _states, flows.CLASS_STATE)
_both = partial(partial, _states, flows.CLASS_STATE, flows.SHAPE_STATE)
MECHANISMS = [
    Mechanism("Cosine at the centre", _classes(cosine=-30)),
    Mechanism("Cosine at the origin", _classes(origin=0)),
    Mechanism("Distance to the weights", _classes(distance=-30)),
    Mechanism("Borrowed covariances", _classes(borrowed_shape=-30)),
    Mechanism("Regression of means", _both(span_mean=0, span_cosine=0)),
    Mechanism("Means drawn to neighbours", _both(neighbour_mean=0)),
    Mechanism("Scaling of means", _both(own_mean=0)),
    Mechanism("Class covariances", _classes(own_shape=-30)),
    Mechanism("Class variances", _classes(spread=0)),
    Mechanism("Log-determinant", _classes(log_det=-1)),
    Mechanism("Volume", _classes(volume=-1)),
    Mechanism("Sharpness of a class", _classes(sharpness=0)),
    Mechanism("Bias", _classes(bias=0)),
    Mechanism("Student-t tails", partial(_states, flows.TASK_STATE, tail=3)),
    Mechanism(
        "A second estimate for the loss",
        partial(_states, flows.SHAPE_STATE, **dict.fromkeys(flows.SHAPE_STATE, 0)),
    ),
    *(
        Mechanism(
            f"OOD feature: {name}", partial(_states, flows.SIGNS, **{name: 0}), None, "unknown"
        )
        for name in flows.SIGNS[:-1]
    ),
    Mechanism("Boost of decisive columns", _set(_S + "frame._DECISIVE", 1e30), None, "frame"),
    Mechanism(
        "Column scaling", _set(_S + "frame.column_gains", lambda v, *_: 1 + 0 * v), None, "frame"
    ),
    Mechanism("Correction for rare ReLUs", _without_rarity, None, "frame"),
    Mechanism("Tukey transform", _set(_S + "embedding._SIGNED_ROWS", -1), None, "statistics"),
    Mechanism(
        "asinh transform",
        _set(_S + "embedding.choose_bends", lambda x, _: x[:0]),
        None,
        "statistics",
    ),
    Mechanism("Cap on loud columns", _set(_S + "scatter._LOUDEST", 1e6), None, "statistics"),
    Mechanism("Subclusters", _set(_S + "parts._MOST_PARTS", 1), None, "statistics"),
    Mechanism("Covariances of subclusters", _set(_S + "parts._RANK", 0), None, "statistics"),
    Mechanism("Boost", _set(_E + "learner.BOOSTS", (0.0,)), None, "episodes"),
    Mechanism("Prototype calibration", _set(_E + "learner._PULL", 0.0), None, "episodes"),
    Mechanism("Base classes as a prior", _set(_E + "learner._MARGIN", 1e9), None, "episodes"),
]


def main() -> None:
    data: Path = arguments(__doc__).data
    warnings.simplefilter("ignore")
    tasks = classifier_tasks(data)
    models = {column: [task.fit() for task in own] for column, own in tasks.items()}

    def scores(stage: str, column: str) -> np.ndarray | None:
        if column == "Episodes":
            return np.array(episode_scores(data)) if stage in ("estimator", "episodes") else None
        if stage == "episodes" or (stage == "unknown" and column != "Unknown inputs"):
            return None
        fitted = (
            task.fit() if stage == "statistics" else copy.copy(model).remove_classes([])
            for task, model in zip(tasks[column], models[column], strict=True)
        )
        return np.array([task.score(m) for task, m in zip(tasks[column], fitted, strict=True)])

    columns, whole = [*tasks, "Episodes"], {}
    for column in columns:
        start = time.perf_counter()
        whole[column] = scores("estimator", column)
        print(column, time.perf_counter() - start, flush=True)
    rows = [["With all of them", *(f"{np.mean(whole[column]):.2f}" for column in columns)]]
    for mechanism in MECHANISMS:
        with mechanism.off():
            found = [scores(mechanism.stage, column) for column in columns]
        gains = zip(columns, found, strict=True)
        rows.append(
            [mechanism.name, *("" if s is None else paired(whole[c] - s) for c, s in gains)]
        )
        print(*rows[-1], sep=" | ", flush=True)
    write_page("ablation", "Each mechanism alone", markdown(["Mechanism", *columns], rows))


if __name__ == "__main__":
    main()
