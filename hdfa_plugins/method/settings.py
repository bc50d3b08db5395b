"""Every choice in the method, as one frozen and checked value."""

import math
import warnings
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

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
    pairs: int = 0
    loss: Loss = "geodesic"
    draws: int = 5
    readout: ReadoutName = "likelihood"
    # Geometry and class statistics
    curvature: float = -0.003
    learn_curvature: bool = True
    rank: int = 56
    probes: int = 600
    whiten: bool = False
    # Fitting the weights
    scale: float = 100.0
    descent: Literal["normalised", "plain"] = "normalised"
    inner_steps: int = 10
    step_size: float = 2.0
    rivals: int = 24
    calibrate: bool = True
    # Meta-training
    meta_steps: int = 0
    meta_batch: int = 1
    meta_shots: int = 0
    meta_optimizer: Literal["adam", "sgd"] = "adam"
    meta_lr: float = 1e-4
    meta_decay_every: int = 0
    cuda_graph: bool = False
    flow_width: int = 32
    flow_steps: int = 1
    hierarchy_weight: float = 0.01
    hierarchy_margin: float = 0.1
    hierarchy_hinge: float = 3.0
    # Training a network, experience by experience
    exemplars: int = 20
    augmentation_weight: float = 1.0
    distillation_weight: float = 10.0
    estimate_from: int = 0
    rehearse_from: int = 0
    refit: bool = True
    keep_first: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            _check(field.name, field.type, getattr(self, field.name))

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


# The values of each field that has a list of them. A new engine or loss adds its name.
CHOICES = {
    field.name: dict.fromkeys(get_args(field.type))
    for field in fields(Settings)
    if get_origin(field.type) is Literal
}


def warn_if_idle(settings: Settings, user: str, *names: str) -> None:
    """Warn of each of `names`, which cannot act for this `user`, that was changed."""
    for name in names:
        if all(getattr(settings, name) != getattr(p, name) for p in (Settings(), Settings.paper())):
            warnings.warn(f"{user} has no use for the setting {name}. Leave it out.", stacklevel=3)


# These act only while the plugin trains a network.
PLUGIN_ONLY = (
    "exemplars",
    "rehearse_from",
    "augmentation_weight",
    "distillation_weight",
    "keep_first",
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
