"""Every kind of safetensors file that the package writes, with its chain of migrations.

A migration describes a past format, so it spells out its names and never imports today's.
"""

import torch

from hdfa_plugins._support.storage import Format, Metadata, Tensors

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


def _learner_1_to_2(tensors: Tensors, metadata: Metadata) -> None:
    """Version 1 had only the estimator that is meta-trained on the user's data."""
    name_knobs(tensors)
    metadata["settings"] |= {"estimator": "local"}


def _classifier_1_to_2(tensors: Tensors, metadata: Metadata) -> None:
    _learner_1_to_2(tensors, metadata)
    for key in list(tensors):
        tensors[key.removeprefix("learner.")] = tensors.pop(key)
    factor, pooled = tensors["statistics.factor"], tensors["statistics.pooled"]
    tensors["statistics.filled"] = torch.ones(factor.shape[:2], dtype=torch.bool)
    tensors["statistics.factor"] = factor.flatten(0, 1)
    tensors["statistics.pooled"] = pooled[torch.ones_like(pooled, dtype=torch.bool).tril()]
    tensors["statistics.probes"] = torch.zeros(0, len(pooled))
    tensors["statistics.probe_classes"] = torch.zeros(0, dtype=torch.long)
    metadata["columns"] = None


def _meta_checkpoint_1_to_2(tensors: Tensors, metadata: Metadata) -> None:
    """Adam's state stands under each parameter's number, so the knobs' is split as they are."""
    name_knobs(tensors)
    numbered = {key: key.split("/") for key in tensors if key.split("/")[0].isdigit()}
    # The knobs follow the flows. The experiments, which write these files, train no backbone.
    last = max((int(number) for number, _ in numbered.values()), default=None)
    if last is not None and tensors[f"{last}/exp_avg"].shape == (len(_KNOBS_V1),):
        for field in ("step", "exp_avg", "exp_avg_sq"):
            values = tensors[f"{last}/{field}"].expand(len(_KNOBS_V1))
            tensors |= {f"{last + k}/{field}": value.clone() for k, value in enumerate(values)}


CLASSIFIER = Format("HDFA classifier", (_classifier_1_to_2,))
FEW_SHOT_LEARNER = Format("few-shot learner", (_learner_1_to_2,))
ZERO_SHOT_LEARNER = Format("zero-shot learner", (_learner_1_to_2,))
META_CHECKPOINT = Format("meta-training checkpoint", (_meta_checkpoint_1_to_2,))
TRAINING_CHECKPOINT = Format("training checkpoint")
