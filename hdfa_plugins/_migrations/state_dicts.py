"""Bringing the state dict of an earlier release's module to today's names and parts."""

import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

KNOBS_V1 = (
    *("curvature", "own_odds", "prior_count", "strength", "scale", "step_size", "damping"),
    *("start_gain", "readout_scale", "evidence", "readout_odds", "ridge", "log_det_weight"),
)
_ODES = {f"{name}_flow": f"{name}_ode" for name in ("curvature", "prototype", "mean", "covariance")}
_SUBCLUSTER_FIELDS = {"pull": "precision_mean", "sharpness": "exponent"}
_MIXTURE_FIELDS = {"shrink": "offset_share", "trust": "mixture_weight", "keep": "whole_weight"}
# By the name of today's class: the names that its parts had up to version 3, and have now.
_RENAMED = {
    "BaseMetric": {"embedding": "transform"},
    "EpisodicLearner": {"pull": "prototype_calibration"},
    "FeatureTransform": {
        "rooted": "tukey",
        "softness": "tukey_softness",
        "bends": "asinh",
        "by_class": "labelled",
        "typical2": "typical_norm2",
    },
    "HyperbolicClassifier": {"embedding": "transform"},
    "PaperEstimator": {"knobs": "hyperparameters", **_ODES},
    "Rejector": {"law": "thresholds"},
    "SetODE": {"read_cues": "read_inputs"},
    "Synthesiser": _ODES,
}


def upgrade(module: Any, state: Tensors, prefix: str, *_: Any) -> None:
    """The first hook of every stored module. It leaves today's state dicts as they are."""
    for kind in type(module).__mro__:
        rename(state, prefix, _RENAMED.get(kind.__name__, {}))
        if step := _STEPS.get(kind.__name__):
            step(module, state, prefix)


def rename(state: Tensors, prefix: str, names: Mapping[str, str]) -> None:
    """Rename the tensors and the submodules that come directly after `prefix`."""
    for key in [key for key in state if key.startswith(prefix)] if names else ():
        name, dot, rest = key.removeprefix(prefix).partition(".")
        if name in names:
            state[prefix + names[name] + dot + rest] = state.pop(key)


def name_knobs(state: Tensors) -> None:
    """Version 1 held the estimator's hyperparameters as two vectors. Give each entry its name."""
    for old, new in (("starting_knobs", "knobs.start"), ("log_knobs", "knobs.log_gain")):
        for key in [key for key in state if key.endswith(f"estimator.{old}")]:
            for name, value in zip(KNOBS_V1, state.pop(key), strict=True):
                state[f"{key.removesuffix(old)}{new}.{name}"] = value


def separate_densities(state: Tensors, prefix: str) -> None:
    """Up to version 2, a classifier had room for both estimators' densities, and filled one."""
    if f"{prefix}density.rows" not in state:
        return
    state[f"{prefix}temperature"], state[f"{prefix}log_priors"] = torch.ones(()), torch.zeros(0)
    for name in ("rows", "basis"):
        state[f"{prefix}fit.{name}"] = state.pop(f"{prefix}density.{name}")
    for old, new in ((f"{prefix}density.", "local"), (f"{prefix}student.", "shipped")):
        held = {key.removeprefix(old): state.pop(key) for key in list(state) if key.startswith(old)}
        if len(held.get("downdate", ())):
            if new == "shipped":  # Only a file's downdates are derived from these.
                held["odds"] = torch.zeros_like(held["bias"].mT)
                held["hollow"] = torch.zeros_like(held["width"])
            state.update({f"{prefix}fit.{new}.{name}": tensor for name, tensor in held.items()})


def head_settings(state: Tensors, prefix: str, settings: Any) -> dict[str, Any]:
    """The settings that the state dict of an `HDFAHead` shows.

    Version 1 had ten synthetic classes. Up to version 2, the inner loop took three steps of 0.2.
    """
    start = f"{prefix}core.estimator."
    name_knobs(state)
    rename(state, start, _RENAMED["PaperEstimator"])
    parts = {key.removeprefix(start).split(".")[0] for key in state if key.startswith(start)}
    ode = state.get(f"{start}mean_ode.write.weight")
    width = {} if ode is None else {"flow_width": ode.shape[1]}
    step = float(state.get(f"{start}hyperparameters.start.step_size", settings.step_size))
    short = math.isclose(step, 0.2, rel_tol=0.01) and settings.step_size != 0.2
    steps = {"inner_steps": 3, "step_size": 0.2} if short else {}
    if parts & {"shared", "odes"}:
        return width | steps | {"estimator": "shipped", "meta_steps": len(width)}
    pairs = (settings.pairs or 10) * ("synthesiser" in parts)
    return width | steps | {"estimator": "local", "flows": bool(width), "pairs": pairs}


def _released() -> Any:
    """The module `estimator`, which builds on today's core and so cannot be imported above."""
    return importlib.import_module(f"{__package__}.estimator")


def _owner_of_an_estimator(module: Any, state: Tensors, prefix: str) -> None:
    """Versions 2 and 3 held other pretrained ODEs than today's, under the name `shared`."""
    name_knobs(state)
    released = f"{prefix}estimator.shared.task.start" in state
    if released != hasattr(module.estimator, "shared") and module.settings.estimator == "shipped":
        module.estimator = _released().exchanged(module.estimator)


def released_density(state: Tensors, prefix: str) -> None:
    """Version 3 held the densities of subclusters class by class, and under other names."""
    if f"{prefix}shipped.bias" in state:
        _released()  # Importing it enters its density in the table.
    old, new = f"{prefix}shipped.mixture_", f"{prefix}shipped.mixture_components_"
    shapes = dict.fromkeys(("whiten", "sharpness", "reach", "bias", "offset"), (1, -1))
    for name in ("odds", "pull", "downdate", *shapes):
        if (tensor := state.pop(old + name, None)) is not None:
            shape = (shapes | {"odds": (-1, 1)}).get(name, tensor.shape)
            state[new + _SUBCLUSTER_FIELDS.get(name, name)] = tensor.reshape(shape)
    rename(state, old, _MIXTURE_FIELDS)


def _hyperparameters(module: Any, state: Tensors, prefix: str) -> None:
    """Up to version 2, every estimator held all of the paper's estimator's."""
    for name in set(KNOBS_V1) - set(module.names):
        for part in ("start", "log_gain"):
            state.pop(f"{prefix}{part}.{name}", None)


def _feature_transform(module: Any, state: Tensors, prefix: str) -> None:
    """Version 1 only centred and bounded, and version 2 had no asinh transform."""
    if (centre := state.get(f"{prefix}centre")) is not None:
        _fill_in(type(module)(len(centre)), state, prefix)


def _detector(module: Any, state: Tensors, prefix: str) -> None:
    """Version 1 had no detector."""
    if not any(key.startswith(prefix) for key in state):
        _fill_in(type(module)(module.stand_in.in_features), state, prefix)


def _added_later(module: Any, state: Tensors, prefix: str) -> None:
    """A module that earlier versions lacked is left as it is made."""
    if not any(key.startswith(prefix) for key in state):
        _fill_in(type(module)(), state, prefix)


def _fill_in(fresh: Any, state: Tensors, prefix: str) -> None:
    for key, tensor in fresh.state_dict(prefix=prefix).items():
        state.setdefault(key, tensor)


_STEPS: dict[str, Callable[[Any, Tensors, str], None]] = {
    **dict.fromkeys(("Model", "EpisodicLearner", "AttributeLearner"), _owner_of_an_estimator),
    **dict.fromkeys(("DomainShift", "NearDuplicates", "PrototypeCalibration"), _added_later),
    "Detector": _detector,
    "FeatureTransform": _feature_transform,
    "FittedState": lambda _, state, prefix: released_density(state, prefix),
    "HyperbolicClassifier": lambda _, state, prefix: separate_densities(state, prefix),
    "Hyperparameters": _hyperparameters,
    "ThresholdModel": _added_later,
}
