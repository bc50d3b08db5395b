"""All that reads what earlier releases stored: steps between versions, and state dicts' hooks.

A migration describes a past format, so it spells out its names and never imports today's.
"""

import math
from importlib.resources import files
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor
from torch.nn.functional import pad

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


def training_checkpoint_1_to_2(tensors: Tensors, metadata: Metadata) -> None:
    """Version 1 could hold only the state of SGD, as `momentum.INDEX`."""
    for key in [key for key in tensors if key.startswith("momentum.")]:
        tensors[f"optimizer/{key.removeprefix('momentum.')}/momentum_buffer"] = tensors.pop(key)


def predictor_1_to_2(tensors: Tensors, metadata: Metadata) -> None:
    """Version 1 did not hold the attributes in which the first network differs from the last."""
    metadata["first"] = {}


def learner_1_to_2(tensors: Tensors, metadata: Metadata) -> None:
    """Version 1 had only the estimator that is meta-trained on the user's data."""
    name_knobs(tensors)
    metadata["settings"] |= {"estimator": "local"}


def learner_2_to_3(tensors: Tensors, metadata: Metadata) -> None:
    """Version 2 took the mean of any model's tokens. It had no law of scores: see `absent_hook`."""
    metadata["takes_pooled"] = False


def learner_3_to_4(tensors: Tensors, metadata: Metadata) -> None:
    """Version 3 flattened maps and tokens that a backbone gave as one bare tensor."""
    metadata["pools_bare"] = False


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
    """It held no readout of the shipped flows. The reader derives one, from the file's flows.

    The local estimator took its unknown score from the flows that shipped with that release.
    """
    classifier_hook(None, tensors, "classifier.")
    if metadata["settings"]["estimator"] == "local":
        flows = load((files(__package__) / "flows-v2.safetensors").read_bytes())
        tensors |= {f"judge.estimator.shared.{name}": t.clone() for name, t in flows.items()}
    metadata["priors"] = "equal"
    old = {key: tensors.pop(f"statistics.{key}") for key in ("pooled", "factor", "filled")}
    count, probes = tensors["statistics.count"], tensors["statistics.probes"]
    new = _statistics_2_to_3(count, **old) | {"probes": pad(probes.float(), (1, 0), value=1.0)}
    tensors |= {f"statistics.{name}": tensor for name, tensor in new.items()}


def _statistics_2_to_3(count: Tensor, pooled: Tensor, factor: Tensor, filled: Tensor) -> Tensors:
    """Version 2 held the whole pooled scatter, and no weights, parts or scores."""
    classes, dim, held = len(count), factor.shape[1], factor.double().mT @ factor.double()
    leading = filled[:, : 8 if dim <= 48 else 0]
    shapes = factor.new_zeros(*leading.shape, dim)
    shapes[leading] = factor[filled.nonzero()[:, 1] < leading.shape[1]]
    new = {"cut": (pooled - held[torch.ones_like(held, dtype=torch.bool).tril()]).to(factor)}
    new |= {"mass": count.to(factor), "size": count.to(factor)}
    new |= {"part_share": torch.ones(classes, 1), "part_spread": torch.ones(classes, 1)}
    new |= {"sketch": torch.full((classes, 32), 2**30), "scores": torch.zeros(0, 2)}
    new |= {"part_factor": shapes[:, None] / new["size"].sqrt().view(-1, 1, 1, 1)}
    packed = {"factor": (filled, factor), "part_offset": (filled[:, :0].any(1, True), factor[:0])}
    for name, (kept, rows) in packed.items():
        new |= {f"{name}.exact": rows, f"{name}.rounded": rows[:0], f"{name}.kinds": 2 * kept}
    return new | {"score_classes": count[:0]}


def meta_checkpoint_2_to_3(tensors: Tensors, metadata: Metadata) -> None:
    """The shipped flows gained 16 parameters before the knobs, and lost the last four knobs."""
    if "now/estimator.shared.task.start" not in tensors:
        return
    numbered = {key: int(key.split("/")[0]) for key in tensors if key.split("/")[0].isdigit()}
    knobs = sorted(
        {n for key, n in numbered.items() if "step" not in key and not tensors[key].ndim}
    )
    moved = {key: tensors.pop(key) for key, number in numbered.items() if number in knobs}
    for key, tensor in moved.items():
        if numbered[key] not in knobs[-4:]:
            tensors[f"{numbered[key] + 16 * (knobs[0] > 0)}/{key.split('/')[1]}"] = tensor


def name_knobs_hook(module: Any, state: Tensors, *_: Any) -> None:
    name_knobs(state)


def knobs_hook(module: Any, state: Tensors, prefix: str, *_: Any) -> None:
    """Up to version 2, every estimator held the local one's knobs."""
    for name in set(_KNOBS_V1) - set(module.names):
        for part in ("start", "log_gain"):
            state.pop(f"{prefix}{part}.{name}", None)


def flows_hook(module: Any, state: Tensors, prefix: str, *_: Any) -> None:
    """Version 2 augmented the statistical estimates, as a flow `shapes` of zeros does.

    Its classes have no parts until they are edited, so today's flow may serve for those.
    """
    if f"{prefix}task.start" in state and f"{prefix}shapes.start" not in state:
        for name, own in module.state_dict().items():
            state.setdefault(prefix + name, own if name.startswith("parts.") else 0 * own)


def classifier_hook(module: Any, state: Tensors, prefix: str, *_: Any) -> None:
    """Up to version 2, a classifier had room for both engines' densities, and filled one."""
    if f"{prefix}density.rows" not in state:
        return
    state[f"{prefix}temperature"], state[f"{prefix}log_priors"] = torch.ones(()), torch.zeros(0)
    if module is not None:
        module.log_priors = module.log_priors[:0].clone()
    for name in ("rows", "basis"):
        state[f"{prefix}fit.{name}"] = state.pop(f"{prefix}density.{name}")
    for old, new in ((f"{prefix}density.", "local"), (f"{prefix}student.", "shipped")):
        held = {key.removeprefix(old): state.pop(key) for key in list(state) if key.startswith(old)}
        if len(held.get("downdate", ())):
            if new == "shipped":  # Only a file's downdates are derived from these.
                held["odds"] = torch.zeros_like(held["bias"].mT)
                held["hollow"] = torch.zeros_like(held["width"])
            state.update({f"{prefix}fit.{new}.{name}": tensor for name, tensor in held.items()})


def embedding_hook(module: Any, state: Tensors, prefix: str, *_: Any) -> None:
    """Version 1 only centred and bounded, and version 2 tamed nothing."""
    if f"{prefix}centre" in state and f"{prefix}doublings" not in state:
        state[f"{prefix}doublings"] = module.doublings = module.doublings[:0].clone()
    if f"{prefix}centre" in state and f"{prefix}bends" not in state:
        state[f"{prefix}bends"] = module.bends = module.bends[:0].clone()
        state[f"{prefix}by_class"] = torch.tensor(False)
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


def absent_hook(module: Any, state: Tensors, prefix: str, *_: Any) -> None:
    """A module that earlier versions lacked is left as it is made."""
    if not any(key.startswith(prefix) for key in state):
        state.update(fresh := type(module)().state_dict(prefix=prefix))
        for key, tensor in fresh.items():
            name = key.removeprefix(prefix)
            setattr(module, name, tensor.to(getattr(module, name)))


def head_changes(state: Tensors, prefix: str, settings: Any) -> dict[str, Any]:
    """The settings that a head's state dict shows.

    Version 1 had ten synthetic classes. Up to version 2, the inner loop took three steps of 0.2.
    """
    start = f"{prefix}core.estimator."
    parts = {key.removeprefix(start).split(".")[0] for key in state if key.startswith(start)}
    flow = state.get(f"{start}mean_flow.write.weight")
    width = {} if flow is None else {"flow_width": flow.shape[1]}
    name_knobs(state)
    step = float(state.get(f"{start}knobs.start.step_size", settings.step_size))
    short = math.isclose(step, 0.2, rel_tol=0.01) and settings.step_size != 0.2
    steps = {"inner_steps": 3, "step_size": 0.2} if short else {}
    if "shared" in parts:
        return width | steps | {"estimator": "shipped", "meta_steps": len(width)}
    pairs = (settings.pairs or 10) * ("synthesiser" in parts)
    return width | steps | {"estimator": "local", "flows": bool(width), "pairs": pairs}
