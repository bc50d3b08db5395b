"""The mechanisms that the ablation measures, each with the way to switch it off."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import torch

from hdfa_plugins.core.estimators.student_t import OOD_FEATURES
from hdfa_plugins.core.odes import Named, SetODE
from hdfa_plugins.core.preprocessing import FeatureTransform

_CORE, _EPISODIC = "hdfa_plugins.core.", "hdfa_plugins.episodic.learner."
_DRIFT, _ANCHOR = "hdfa_plugins.continual.drift.", "hdfa_plugins.continual.ensemble.Anchor."
_NEVER = -30.0  # a state whose exponential is zero


class Mechanism(NamedTuple):
    """`stage` says what must be fitted again without it, and so in which columns it can act."""

    name: str
    stage: Literal["statistics", "estimator", "unknown", "episodes", "settings", "plugin"]
    off: Callable[[], AbstractContextManager[Any]] = nullcontext
    changes: tuple[tuple[str, Any], ...] = ()


@contextmanager
def _states(**values: float) -> Iterator[None]:
    """The task ODE and the class ODE give these constant states."""
    solve = SetODE.forward

    def forward(ode: SetODE, *arguments: Any) -> Named:
        state = solve(ode, *arguments)
        fixed = {n: torch.full_like(state[n], value) for n, value in values.items() if n in state}
        return state if "trust" in state else state | fixed

    with patch.object(SetODE, "forward", forward):
        yield


@contextmanager
def _without_rare_columns() -> Iterator[None]:
    fit = FeatureTransform.fit_to_classes

    def as_without_tukey(transform: FeatureTransform, *columns: Any) -> None:
        tukey, transform.tukey = transform.tukey, torch.tensor(False)
        fit(transform, *columns)
        transform.tukey = tukey

    with patch.object(FeatureTransform, "fit_to_classes", as_without_tukey):
        yield


def _patched(name: str, stage: Any, target: str, value: Any) -> Mechanism:
    return Mechanism(name, stage, partial(patch, target, value))


def _state(name: str, stage: Any = "estimator", **values: float) -> Mechanism:
    return Mechanism(name, stage, partial(_states, **values))


MECHANISMS = [
    _patched("Tukey transform", "statistics", _CORE + "preprocessing._SIGNED_ROWS", -1),
    _patched(
        "asinh transform", "statistics", _CORE + "preprocessing.choose_asinh", lambda x, _: x[:0]
    ),
    _patched(
        "Column scaling", "statistics", _CORE + "preprocessing.column_gains", lambda v, *_: v**0
    ),
    Mechanism("Scale of rarely active columns", "statistics", _without_rare_columns),
    _patched("Subclusters", "statistics", _CORE + "subclusters.MOST_SUBCLUSTERS", 1),
    _patched("Covariances of subclusters", "statistics", _CORE + "subclusters._RANK", 0),
    Mechanism("Neural ODEs", "settings", changes=(("flows", False),)),
    _state("Whitening", power=_NEVER),
    _state("Shrinkage of means", mean_scale=0, mean_to_neighbours=0),
    _state("Class covariances", own_odds=_NEVER),
    _state("Sizes of covariances", size=0, size_by_count=-1, size_by_spread=-0.5),
    _state("Normaliser and bias", log_det_weight=-1, size_weight=-1, bias=0),
    _state("Student-t tails", tail=3),
    _state("Distance to the weights", distance_weight=_NEVER),
    Mechanism("Augmentation loss", "settings", changes=(("augment", False),)),
    _state("A strength for each class", strength=0),
    *(_state(f"OOD feature `{name}`", "unknown", **{name: 0}) for name in OOD_FEATURES[:-1]),
    _patched("Boost of base directions", "episodes", _EPISODIC + "BOOSTS", (0.0,)),
    _patched("Prototype calibration", "episodes", _EPISODIC + "_CALIBRATION_WEIGHT", 0.0),
    _patched(
        "Base classes as a prior",
        "episodes",
        _EPISODIC + "EpisodicLearner.choose_prior",
        lambda *_: None,
    ),
]
OF_THE_PLUGIN = [
    _patched("The first network", "plugin", _ANCHOR + "share", 0.0),
    _patched("Trust after drift", "plugin", _ANCHOR + "after_drift", lambda anchor, _: anchor),
    _patched("Widening by the drift's error", "plugin", _DRIFT + "_widen", lambda *_: None),
    _patched("Means corrected by exemplars", "plugin", _DRIFT + "_EXEMPLAR_PRIOR", 1e9),
]


class Shortcut(NamedTuple):
    """A mechanism that is there to save time."""

    name: str
    work: str  # a key of `ablation_tasks.timed_work`
    off: Callable[[], AbstractContextManager[Any]]


SHORTCUTS = [
    Shortcut(
        "Written-out gradient", "An episode", partial(patch, _CORE + "inner_loop.FEW_CLASSES", 0)
    ),
    Shortcut(
        "Hard negatives",
        "A refit of 250 classes",
        partial(patch, _CORE + "losses.LogitVariance._meets_all", lambda *_: True),
    ),
    Shortcut(
        "Blocks of similar classes",
        "A refit of 2,000 classes",
        partial(patch, _CORE + "inner_loop.MOST_NEGATIVES", 10**6),
    ),
    Shortcut(
        "Shortlist",
        "One query among 2,000 classes",
        partial(patch, _CORE + "estimators.student_t.MANY_CLASSES", 10**6),
    ),
]
# A guard's name, what it guards against, and the test that fails without it.
GUARDS = [
    ("Outlier threshold", "Rows of a fill value", "test_an_outlier_is_named_and_left_out"),
    ("Hashes of samples", "Copies, and retried jobs", "test_a_retried_job_changes_nothing"),
    (
        "Levels of the pooled residual",
        "A large class in a wrong unit",
        "test_a_large_class_in_the_wrong_unit_does_not_shape_the_others",
    ),
    ("Doubling", "Features too small for float32", "test_numpy_labels_and_tiny_features"),
    (
        "Decisive columns",
        "A quiet flag that decides the class",
        "test_the_one_deciding_column_is_used",
    ),
    (
        "Cap on loud columns",
        "A wide table in mixed units",
        "test_columns_of_large_units_do_not_take_all_of_a_classs_directions",
    ),
    (
        "Early rows",
        "A table that starts with a few rows",
        "test_a_tables_first_few_rows_do_not_choose_its_transform",
    ),
    (
        "Splitting of subclusters",
        "A table that comes in many small calls",
        "test_subclusters_keep_their_detail_through_many_small_calls",
    ),
    (
        "Far and short inputs",
        "Unknown inputs unlike any in training",
        "test_an_embedding_of_zeros_is_unknown",
    ),
]
