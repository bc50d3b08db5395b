"""All that reads what earlier releases stored: steps between versions, and state dicts' hooks.

A migration describes a past format, so it spells out its names and never imports today's.
"""

from typing import Any

import torch

from hdfa_plugins._support.storage import Metadata, Tensors

_KNOBS_V1 = (
    *("curvature", "own_odds", "prior_count", "strength", "scale", "step_size", "damping"),
    *("start_gain", "readout_scale", "evidence", "readout_odds", "ridge", "log_det_weight"),
)


def name_knobs(tensors: Tensors) -> None:
    """Version 1 held the estimator's knobs as two vectors. Give each entry its name."""
    for old, new in (("starting_knobs", "knobs.start"), ("log_knobs", "knobs.log_gain")):
        for key in [key for key in tensors if key.endswith(f"estimator.{old}")]:
            for name, value in zip(_KNOBS_V1, tensors.pop(key), strict=True):
                tensors[f"{key.removesuffix(old)}{new}.{name}"] = value


def learner_1_to_2(tensors: Tensors, metadata: Metadata) -> None:
    """Version 1 had only the estimator that is meta-trained on the user's data."""
    name_knobs(tensors)
    metadata["settings"] |= {"estimator": "local"}


def classifier_1_to_2(tensors: Tensors, metadata: Metadata) -> None:
    learner_1_to_2(tensors, metadata)
    for key in list(tensors):
        tensors[key.removeprefix("learner.")] = tensors.pop(key)
    factor, pooled = tensors["statistics.factor"], tensors["statistics.pooled"]
    tensors["statistics.filled"] = torch.ones(factor.shape[:2], dtype=torch.bool)
    tensors["statistics.factor"] = factor.flatten(0, 1)
    tensors["statistics.pooled"] = pooled[torch.ones_like(pooled, dtype=torch.bool).tril()]
    tensors["statistics.probes"] = torch.zeros(0, len(pooled))
    tensors["statistics.probe_classes"] = torch.zeros(0, dtype=torch.long)
    metadata["columns"] = None


def meta_checkpoint_1_to_2(tensors: Tensors, metadata: Metadata) -> None:
    """Adam's state stands under each parameter's number, so the knobs' is split as they are."""
    name_knobs(tensors)
    numbered = {key: key.split("/") for key in tensors if key.split("/")[0].isdigit()}
    # The knobs follow the flows. The experiments, which write these files, train no backbone.
    last = max((int(number) for number, _ in numbered.values()), default=None)
    if last is not None and tensors[f"{last}/exp_avg"].shape == (len(_KNOBS_V1),):
        for field in ("step", "exp_avg", "exp_avg_sq"):
            values = tensors[f"{last}/{field}"].expand(len(_KNOBS_V1))
            tensors |= {f"{last + k}/{field}": value.clone() for k, value in enumerate(values)}


def classifier_2_to_3(tensors: Tensors, metadata: Metadata) -> None:
    classifier_hook(None, tensors, "classifier.")


def name_knobs_hook(module: Any, state: Tensors, *_: Any) -> None:
    name_knobs(state)


def classifier_hook(module: Any, state: Tensors, prefix: str, *_: Any) -> None:
    """Up to version 2, a classifier had room for both engines' densities, and filled one."""
    if f"{prefix}density.rows" not in state:
        return
    for name in ("rows", "basis"):
        state[f"{prefix}fit.{name}"] = state.pop(f"{prefix}density.{name}")
    for old, new in ((f"{prefix}density.", "local"), (f"{prefix}student.", "shipped")):
        held = {key.removeprefix(old): state.pop(key) for key in list(state) if key.startswith(old)}
        if len(held.get("downdate", ())):
            state.update({f"{prefix}fit.{new}.{name}": tensor for name, tensor in held.items()})


def embedding_hook(module: Any, state: Tensors, prefix: str, *_: Any) -> None:
    """Version 1 only centred and bounded."""
    if f"{prefix}centre" in state and f"{prefix}shift" not in state:
        zeros = torch.zeros_like(state[f"{prefix}centre"])
        identity = {"rooted": zeros[0].bool(), "softness": zeros[0], "unit": zeros[0] + 1}
        identity |= {"shift": zeros, "gain": zeros + 1}
        state.update({prefix + name: tensor for name, tensor in identity.items()})


def detector_hook(module: Any, state: Tensors, prefix: str, *_: Any) -> None:
    """Version 1 had no detector."""
    if not any(key.startswith(prefix) for key in state):
        state.update(type(module)(module.stand_in.in_features).state_dict(prefix=prefix))
        module.held_out, module.shares = module.held_out[:0].clone(), module.shares[:0].clone()
