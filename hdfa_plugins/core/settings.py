"""Every choice in the method, as one frozen and checked value."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

T = TypeVar("T")
TaskName = Literal["classifier", "plugin", "episodes"]


class Scope(NamedTuple):
    """Where a setting can act. Each field's type names its scopes, so an unused one is refused."""

    where: str  # completes "It acts only …"
    acts: Callable[[Any, TaskName], object]  # given the settings


Plugin = Annotated[T, Scope("in HDFAPlugin", lambda s, task: task == "plugin")]
Incremental = Annotated[T, Scope("in HDFA and HDFAPlugin", lambda s, task: task != "episodes")]
Episodes = Annotated[T, Scope("in the episodic learners", lambda s, task: task == "episodes")]
Augmented = Annotated[T, Scope("with augment=True", lambda s, task: s.augment)]
Sampled = Annotated[T, Scope("with loss='sampled'", lambda s, task: s.loss == "sampled")]
Synthetic = Annotated[T, Scope("with pairs above 0", lambda s, task: s.augment and s.pairs)]
Meta = Annotated[T, Scope("with meta_steps above 0", lambda s, task: s.meta_steps)]
Refitted = Annotated[T, Scope("with refit=True", lambda s, task: s.refit)]
Staged = Annotated[T, Scope("with refit=False", lambda s, task: not s.refit)]


# Each preset says where it departs from the defaults of `Settings`. This one was chosen on the
# validation classes of CIFAR-FS and FC100.
EPISODIC: dict[str, Any] = {
    "whiten": True,
    "scale": 8.0,
    "inner_steps": 1,  # The weights move so little that shorter steps end at the same place.
    "step_size": 0.57,
    "meta_batch": 8,
    "meta_lr": 3e-4,
    "flow_width": 64,
}

FINE_TUNING_STEPS = 48  # for a backbone that is to be tuned, where `meta_steps` is left at 0

# On top of EPISODIC. Chosen on held-out seen classes of CUB.
ZERO_SHOT: dict[str, Any] = {
    "meta_batch": 2,
    "readout": "distance",
    "inner_steps": 3,
    "step_size": 0.2,
}

# The paper's method. docs/method.md says which values are printed there, and why the others differ.
_PAPER: dict[str, Any] = {
    "estimator": "local",
    "loss": "paper",
    "readout": "distance",
    "descent": "plain",
    "calibrate": False,
    "scale": 24.0,
    "step_size": 1.0,
    "hierarchy_hinge": 1.0,
}
PAPER: dict[str, Any] = _PAPER | {
    "pairs": 16,
    "curvature": -0.1,
    "inner_steps": 20,
    "hierarchy_weight": 10.0,
    "meta_steps": 100,
    "meta_shots": 16,
    "meta_optimizer": "sgd",
    "meta_lr": 0.01,
    "rehearse_from": 5,
    "refit": False,
}
# A step has 8 episodes, so these are the paper's 4,000 and 60,000.
PAPER_FEW_SHOT: dict[str, Any] = _PAPER | {
    "pairs": 10,
    "hierarchy_weight": 0.3,
    "curvature": -0.3,
    "flow_width": 64,
    "meta_batch": 8,
    "meta_steps": 500,
    "meta_lr": 1e-3,
    "meta_decay_every": 250,
}
PAPER_OPEN_SET: dict[str, Any] = PAPER_FEW_SHOT | {
    "curvature": -0.1,
    "meta_steps": 7500,
    "meta_lr": 1e-4,
    "meta_decay_every": 1500,
}
PAPER_ZERO_SHOT: dict[str, Any] = PAPER_FEW_SHOT | {
    "curvature": -0.001,
    "meta_batch": 2,
    "meta_steps": 48,
    "meta_decay_every": 0,
}
OF_EPISODES = EPISODIC, EPISODIC | ZERO_SHOT, PAPER_FEW_SHOT, PAPER_OPEN_SET, PAPER_ZERO_SHOT


class TaskConstants(NamedTuple):
    """Where a task starts the hyperparameters that `Settings` has no field for."""

    damping: float  # of the inner loop's preconditioner, in mean eigenvalues
    first_scale: float  # The starting weights are shortened to give logits of at most this scale.
    # Of the likelihood readout for the paper's estimator:
    evidence: float  # their weight in the logit
    ridge: float  # in mean eigenvalues
    log_det_weight: float
    allowance: float = 0.0  # for classes of few samples beside classes of many


# Chosen on held-out training data of CIFAR-100.
INCREMENTAL_CONSTANTS = TaskConstants(
    damping=0.3, evidence=0.22, ridge=0.12, log_det_weight=0.1, first_scale=10.0, allowance=2.0
)
# Chosen with EPISODIC.
EPISODIC_CONSTANTS = TaskConstants(
    damping=1.0, evidence=0.04, ridge=4.0, log_det_weight=0.5, first_scale=math.inf
)


Loss = Literal["geodesic", "paper", "sampled"]
ReadoutName = Literal["likelihood", "distance"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults serve incremental learning; the class methods give the other presets.

    Every field is a keyword argument, and docs/api.md explains each. Impossible values are refused.

    Example:
        >>> Settings(rank=32).rank, Settings.paper().loss
        (32, 'paper')
    """

    # Which parts run
    estimator: Literal["shipped", "local"] = "shipped"
    augment: bool = True
    flows: bool = True
    pairs: Augmented[int] = 0
    loss: Augmented[Loss] = "geodesic"
    draws: Augmented[Sampled[int]] = 5
    readout: ReadoutName = "likelihood"
    transductive: Episodes[bool] = False
    # Geometry and class statistics
    curvature: float = -0.003
    learn_curvature: Meta[bool] = True
    rank: Incremental[int] = 56
    probes: Incremental[int] = 600
    whiten: Episodes[bool] = False
    # Fitting the weights
    scale: float = 100.0
    descent: Literal["normalised", "plain"] = "normalised"
    inner_steps: Augmented[int] = 10
    step_size: Augmented[float] = 2.0
    rivals: Augmented[int] = 24
    # Meta-training
    meta_steps: int = 0
    calibrate: Meta[bool] = True
    meta_batch: Meta[int] = 1
    meta_shots: Incremental[Meta[int]] = 0
    meta_optimizer: Meta[Literal["adam", "sgd"]] = "adam"
    meta_lr: Meta[float] = 1e-4
    meta_decay_every: Meta[int] = 0
    flow_width: Meta[int] = 32
    flow_steps: Meta[int] = 1
    hierarchy_weight: Meta[Synthetic[float]] = 0.01
    hierarchy_margin: Meta[Synthetic[float]] = 0.1
    hierarchy_hinge: Meta[Synthetic[float]] = 3.0
    # Training a network, experience by experience
    exemplars: Plugin[int] = 20
    augmentation_weight: Plugin[Augmented[float]] = 1.0
    distillation_weight: Plugin[float] = 10.0
    estimate_from: Incremental[int] = 0
    rehearse_from: Plugin[Staged[int]] = 0
    refit: Incremental[bool] = True
    keep_first: Plugin[Refitted[bool]] = True
    cuda_graph: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kind in KINDS.items():
            _check(name, kind, getattr(self, name))

    @classmethod
    def episodic(cls, **changes: Any) -> "Settings":
        """The defaults for few-shot, open-set and zero-shot episodes."""
        return cls(**EPISODIC | changes)

    @classmethod
    def paper(cls, **changes: Any) -> "Settings":
        """The paper's method, for classes that keep arriving."""
        return cls(**PAPER | changes)

    @classmethod
    def paper_few_shot(cls, **changes: Any) -> "Settings":
        """The paper's method, for `FewShotLearner` on `FewShotTasks`."""
        return cls(**PAPER_FEW_SHOT | changes)

    @classmethod
    def paper_open_set(cls, **changes: Any) -> "Settings":
        """The paper's method, for `FewShotLearner` on `OpenSetTasks`."""
        return cls(**PAPER_OPEN_SET | changes)

    @classmethod
    def paper_zero_shot(cls, **changes: Any) -> "Settings":
        """The paper's method, for `ZeroShotLearner`."""
        return cls(**PAPER_ZERO_SHOT | changes)


KINDS = get_type_hints(Settings)  # without their scopes
# The values of each field that has a list of them. A new estimator or loss adds its name.
CHOICES = {n: dict.fromkeys(get_args(k)) for n, k in KINDS.items() if get_origin(k) is Literal}


def unused_fields(settings: Settings, task: TaskName) -> dict[str, str]:
    """The fields that cannot act in this task beside the other fields, and where each could."""
    scopes = ((f.name, s) for f in fields(Settings) for s in getattr(f.type, "__metadata__", ()))
    return {name: scope.where for name, scope in scopes if not scope.acts(settings, task)}


def refuse_unused(settings: Settings, task: TaskName, keywords: Collection[str] = ()) -> None:
    """Refuse an unused field that is among the `keywords`, or departs from the nearest preset."""
    usual = [{}, PAPER, *(OF_EPISODES if task == "episodes" else ())]
    values, defaults = vars(settings).items(), vars(Settings())
    changed = min((dict(values - (defaults | preset).items()) for preset in usual), key=len)
    for name, where in unused_fields(settings, task).items():
        if name in keywords or changed.get(name, defaults[name]) != defaults[name]:
            raise ValueError(
                f"There is no use for the setting {name} here: it acts only {where}. Leave it out."
            )


_POSITIVE = {"draws", "rank", "scale", "rivals", "meta_batch", "flow_width", "flow_steps"}


def _check(name: str, kind: Any, value: Any) -> None:
    if name in CHOICES:
        valid, wanted = value in list(CHOICES[name]), "one of " + ", ".join(CHOICES[name])
    elif kind is bool:
        valid, wanted = isinstance(value, bool), "True or False"
    elif not isinstance(value, int | kind) or isinstance(value, bool) or not math.isfinite(value):
        valid, wanted = False, "a whole number" if kind is int else "a finite number"
    elif name == "curvature":
        valid, wanted = -10 <= value <= -1e-8, "negative, from -10 to -1e-8 (nearly flat)"
    elif name in _POSITIVE:
        valid, wanted = value > 0, "above zero"
    else:
        valid, wanted = value >= 0, "zero or more"
    if not valid:
        raise ValueError(f"The setting {name} must be {wanted}, but it is {value!r}.")
