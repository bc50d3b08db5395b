"""Named sets of constants. A dictionary says where one departs from the defaults of `Settings`."""

import math
from typing import Any, NamedTuple

# Chosen on the validation classes of CIFAR-FS and FC100.
EPISODIC: dict[str, Any] = {
    "whiten": True,
    "scale": 8.0,
    "inner_steps": 3,
    "step_size": 0.2,
    "meta_batch": 8,
    "meta_lr": 3e-4,
    "flow_width": 64,
}

FINE_TUNING_STEPS = 48  # for a backbone that is to be tuned, where `meta_steps` is left at 0

# On top of EPISODIC. Chosen on held-out seen classes of CUB.
ZERO_SHOT: dict[str, Any] = {"meta_batch": 2, "readout": "distance"}

# The paper's class-incremental settings, where it states them.
PAPER: dict[str, Any] = {
    "estimator": "local",
    "pairs": 16,
    "rank": 64,
    "inner_steps": 20,
    "step_size": 1.0,
    "loss": "paper",
    "readout": "distance",
    "curvature": -1.0,
    "scale": 1.0,
    "calibrate": False,
    "meta_steps": 100,
    "meta_lr": 0.01,
    "hierarchy_weight": 10.0,
    "hierarchy_hinge": 1.0,
    "augmentation_weight": 10.0,
    "estimate_from": 5,
    "refit": False,
}

# HDFA's ancestors are settings of the same path.
METHODS: dict[str, dict[str, Any]] = {
    "hdfa": {},
    "hfa": {"pairs": 0},
    "no-aug": {"pairs": 0, "flows": False, "augment": False},
}


class Constants(NamedTuple):
    """Where a task starts the knobs that `Settings` has no field for. `Knobs` explains each."""

    damping: float
    evidence: float
    ridge: float
    log_det_weight: float
    first_scale: float  # The starting weights are shortened to give logits of at most this scale.
    allowance: float = 0.0  # for classes of few samples beside classes of many
    own_odds: float = 9.0
    prior_count: float = 40.0
    strength: float = 1.0
    readout_odds: float = 0.4


# Chosen on held-out training data of CIFAR-100.
INCREMENTAL_CONSTANTS = Constants(
    damping=0.3, evidence=0.22, ridge=0.12, log_det_weight=0.1, first_scale=10.0, allowance=2.0
)
# Chosen with EPISODIC.
EPISODIC_CONSTANTS = Constants(
    damping=1.0, evidence=0.04, ridge=4.0, log_det_weight=0.5, first_scale=math.inf
)
