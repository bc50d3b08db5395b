"""Named sets of constants. A dictionary says where one departs from the defaults of `Settings`."""

import math
from typing import Any, NamedTuple

# Chosen on the validation classes of CIFAR-FS and FC100.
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


class Constants(NamedTuple):
    """Where a task starts the knobs that `Settings` has no field for."""

    damping: float  # of the inner loop's preconditioner, in mean eigenvalues
    first_scale: float  # The starting weights are shortened to give logits of at most this scale.
    # Of the densities that the paper's engine can add to its distances:
    evidence: float  # their weight in the logit
    ridge: float  # in mean eigenvalues
    log_det_weight: float
    allowance: float = 0.0  # for classes of few samples beside classes of many


# Chosen on held-out training data of CIFAR-100.
INCREMENTAL_CONSTANTS = Constants(
    damping=0.3, evidence=0.22, ridge=0.12, log_det_weight=0.1, first_scale=10.0, allowance=2.0
)
# Chosen with EPISODIC.
EPISODIC_CONSTANTS = Constants(
    damping=1.0, evidence=0.04, ridge=4.0, log_det_weight=0.5, first_scale=math.inf
)
