"""The steps between the versions of each kind of file. Each changes its arguments in place."""

from importlib.resources import files
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor
from torch.nn.functional import pad

from hdfa_plugins._migrations.state_dicts import (
    KNOBS_V1,
    Tensors,
    name_knobs,
    released_density,
    rename,
    separate_densities,
)

Metadata = dict[str, Any]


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
    """Version 2 took the mean of any model's tokens."""
    metadata["takes_pooled"] = False


def learner_3_to_4(tensors: Tensors, metadata: Metadata) -> None:
    """Version 3 flattened maps and tokens that a backbone gave as one bare tensor.

    It read no earlier layers.
    """
    metadata |= {"pools_bare": False, "layers": []}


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
    if last is not None and tensors[f"{last}/exp_avg"].shape == (len(KNOBS_V1),):
        for field in ("step", "exp_avg", "exp_avg_sq"):
            values = tensors[f"{last}/{field}"].expand(len(KNOBS_V1))
            tensors |= {f"{last + k}/{field}": value.clone() for k, value in enumerate(values)}


def classifier_2_to_3(tensors: Tensors, metadata: Metadata) -> None:
    """It held no readout of the shipped flows. The reader derives one, from the file's flows.

    The local estimator took its unknown score from the flows that shipped with that release.
    """
    separate_densities(tensors, "classifier.")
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


def classifier_3_to_4(tensors: Tensors, metadata: Metadata) -> None:
    """Version 3 had other names. Those inside its modules are left to `state_dicts`."""
    statistics = {"mass": "weight", "remainder": "residual", "cut": "pooled_residual"}
    statistics |= {"probes": "calibration", "probe_classes": "calibration_classes"}
    statistics |= {f"part_{n}": f"subcluster_{n}" for n in ("share", "offset", "factor", "spread")}
    rename(tensors, "statistics.", statistics)
    rename(tensors, "", {"judge": "scorer"})
    for owner in ("classifier.", "scorer.classifier."):
        rename(tensors, owner, {"embedding": "transform"})
        released_density(tensors, f"{owner}fit.")


def meta_checkpoint_3_to_4(tensors: Tensors, metadata: Metadata) -> None:
    """Version 3 differs only inside its state dicts, which `state_dicts` reads."""


CLASSIFIER_STEPS = classifier_1_to_2, classifier_2_to_3, classifier_3_to_4
LEARNER_STEPS = learner_1_to_2, learner_2_to_3, learner_3_to_4
META_CHECKPOINT_STEPS = meta_checkpoint_1_to_2, meta_checkpoint_2_to_3, meta_checkpoint_3_to_4
TRAINING_CHECKPOINT_STEPS = (training_checkpoint_1_to_2,)
PREDICTOR_STEPS = (predictor_1_to_2,)
