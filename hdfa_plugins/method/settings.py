"""Every choice in the method, as one frozen and checked value."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from hdfa_plugins.method import owners as o
from hdfa_plugins.method import presets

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
    pairs: o.Augmented[int] = 0
    loss: o.Augmented[Loss] = "geodesic"
    draws: o.Augmented[o.Sampled[int]] = 5
    readout: ReadoutName = "likelihood"
    transductive: o.Episodes[bool] = False
    # Geometry and class statistics
    curvature: float = -0.003
    learn_curvature: o.Meta[bool] = True
    rank: o.Incremental[int] = 56
    probes: o.Incremental[int] = 600
    whiten: o.Episodes[bool] = False
    # Fitting the weights
    scale: float = 100.0
    descent: Literal["normalised", "plain"] = "normalised"
    inner_steps: o.Augmented[int] = 10
    step_size: o.Augmented[float] = 2.0
    rivals: o.Augmented[int] = 24
    # Meta-training
    meta_steps: int = 0
    calibrate: o.Meta[bool] = True
    meta_batch: o.Meta[int] = 1
    meta_shots: o.Incremental[o.Meta[int]] = 0
    meta_optimizer: o.Meta[Literal["adam", "sgd"]] = "adam"
    meta_lr: o.Meta[float] = 1e-4
    meta_decay_every: o.Meta[int] = 0
    flow_width: o.Meta[int] = 32
    flow_steps: o.Meta[int] = 1
    hierarchy_weight: o.Meta[o.Synthetic[float]] = 0.01
    hierarchy_margin: o.Meta[o.Synthetic[float]] = 0.1
    hierarchy_hinge: o.Meta[o.Synthetic[float]] = 3.0
    # Training a network, experience by experience
    exemplars: o.Plugin[int] = 20
    augmentation_weight: o.Plugin[o.Augmented[float]] = 1.0
    distillation_weight: o.Plugin[float] = 10.0
    estimate_from: o.Incremental[int] = 0
    rehearse_from: o.Plugin[o.Staged[int]] = 0
    refit: o.Incremental[bool] = True
    keep_first: o.Plugin[o.Refitted[bool]] = True
    cuda_graph: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kind in KINDS.items():
            _check(name, kind, getattr(self, name))

    @classmethod
    def episodic(cls, **changes: Any) -> "Settings":
        """The defaults for few-shot, open-set and zero-shot episodes."""
        return cls(**presets.EPISODIC | changes)

    @classmethod
    def paper(cls, **changes: Any) -> "Settings":
        """The paper's method, for classes that keep arriving."""
        return cls(**presets.PAPER | changes)

    @classmethod
    def paper_few_shot(cls, **changes: Any) -> "Settings":
        """The paper's method, for `FewShotLearner` on `FewShotTasks`."""
        return cls(**presets.PAPER_FEW_SHOT | changes)

    @classmethod
    def paper_open_set(cls, **changes: Any) -> "Settings":
        """The paper's method, for `FewShotLearner` on `OpenSetTasks`."""
        return cls(**presets.PAPER_OPEN_SET | changes)

    @classmethod
    def paper_zero_shot(cls, **changes: Any) -> "Settings":
        """The paper's method, for `ZeroShotLearner`."""
        return cls(**presets.PAPER_ZERO_SHOT | changes)


KINDS = get_type_hints(Settings)  # without their owners
# The values of each field that has a list of them. A new engine or loss adds its name.
CHOICES = {n: dict.fromkeys(get_args(k)) for n, k in KINDS.items() if get_origin(k) is Literal}


def idle(settings: Settings, task: o.TaskName) -> dict[str, str]:
    """The fields that cannot act in this task beside the other fields, and where each could."""
    owners = (
        (f.name, own) for f in fields(Settings) for own in getattr(f.type, "__metadata__", ())
    )
    return {name: owner.where for name, owner in owners if not owner.acts(settings, task)}


def refuse_idle(settings: Settings, task: o.TaskName, keywords: Collection[str] = ()) -> None:
    """Refuse an idle field that is among the `keywords`, or departs from the nearest preset."""
    usual = [{}, presets.PAPER, *(presets.OF_EPISODES if task == "episodes" else ())]
    values, defaults = vars(settings).items(), vars(Settings())
    changed = min((dict(values - (defaults | preset).items()) for preset in usual), key=len)
    for name, where in idle(settings, task).items():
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
