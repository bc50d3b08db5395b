"""Neural ODEs whose inputs and states do not depend on the feature axes."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import torch
from safetensors.torch import load
from torch import Tensor, nn

from hdfa_plugins._migrations.tensors import flows_hook
from hdfa_plugins.core.estimators.scales import scale_table, scaled
from hdfa_plugins.core.flows import three_eighths_rule
from hdfa_plugins.geometry.kernels import dispatch

WEIGHTS = files(__package__) / "weights.safetensors"
State = dict[str, Tensor]
_WIDTH = 48
_REACH = 6.0  # No cue and no state leaves ± this, however strange the data.

TASK_CUES = (
    *("dimensions", "classes", "freedom", "no_freedom", "freedom_per_dimension", "mean_count"),
    *("from_base", "from_nothing", "augmented", "within_share", "effective_dimensions"),
    *("flatness", "alignment", "origin_distance"),
)
LAYOUT_CUES = (
    *TASK_CUES,
    *("log_count", "inverse_count", "relative_log_count", "relative_inverse_count"),
    *("white_dimensions", "separation", "norm", "nearest", "second_nearest", "gap", "in_span"),
    *("spread", "cut_off"),
)
CLASS_CUES = (*LAYOUT_CUES, "weight_norm")
SHAPE_CUES = (*LAYOUT_CUES, "predicted", "any_predicted")
PART_CUES = (*LAYOUT_CUES, "parts", "part_size", "part_spread", "own_dimensions", "shaped")
SHAPE_STATE = (
    *("own_mean", "span_mean", "neighbour_mean"),  # F2
    *("shared", "own", "floor", "tilt"),  # F3
)
PART_STATE = (
    *("ridge", "power", "tail", "slope", "trust", "keep"),  # of the task: their means over classes
    *("shrink", "own_shape", "doubt", "spread", "size", "log_det", "volume", "share", "bias"),
)
TASK_STATE = ("ridge", "power", "noise", "attention", "tail", "sharpness")
CLASS_STATE = (
    *("own_mean", "span_mean", "neighbour_mean"),  # F2
    *("own_shape", "borrowed_shape", "doubt", "spread", "size"),  # F3
    *("sharpness", "log_det", "volume", "cosine", "span_cosine", "origin", "distance", "bias"),
)
SIGNS = (
    *("own", "shared", "cosine", "origin", "distance", "norm", "background", "origin_norm"),
    *("excess", "confidence", "constant"),
)


class Neighbours(NamedTuple):
    """The flows' attention: each class's most alike others, with weights that sum to 1."""

    rows: Tensor  # (..., C, k)
    weights: Tensor  # (..., C, k)

    def mean(self, values: Tensor) -> Tensor:
        """(..., C, n) -> (..., C, n)."""
        rows = self.rows.flatten(-2).unsqueeze(-1)
        theirs = values.gather(-2, rows.expand(*rows.shape[:-1], values.shape[-1]))
        return (self.weights.unsqueeze(-2) @ theirs.unflatten(-2, self.rows.shape[-2:])).squeeze(-2)


class SetFlow(nn.Module):
    """dz/dt = linear(attention(linear([z, cues]))), for a few named numbers z of each class.

    A class attends to its neighbours and to the mean of all. `start` has the best constant state,
    without and with the augmentation loss, and is all that is left when the flows are off.
    """

    def __init__(self, cues: Sequence[str], state: Sequence[str]) -> None:
        super().__init__()
        self.cues, self.state = cues, state
        self.scales = nn.Buffer(scale_table(cues), persistent=False)
        self.start = nn.Parameter(torch.zeros(2, len(state)))
        self.read_cues = nn.Linear(len(cues), _WIDTH)
        self.read_state = nn.Linear(len(state), _WIDTH, bias=False)
        self.attend = nn.Linear(3 * _WIDTH, _WIDTH)
        self.write = nn.Linear(_WIDTH, len(state))
        nn.init.zeros_(self.write.weight)
        nn.init.zeros_(self.write.bias)

    def forward(
        self, cues: Mapping[str, Tensor], neighbours: Neighbours | None, on: bool, augmented: bool
    ) -> State:
        """Cues and states are (..., C, 1) each; a cue may broadcast."""
        inputs = torch.cat(torch.broadcast_tensors(*(cues[name] for name in self.cues)), -1)
        drive = self.read_cues(_limited(scaled(inputs, self.scales)))
        state = self.start[int(augmented)].expand(*inputs.shape[:-1], -1)
        layers = self.attend.weight, self.attend.bias, self.write.weight, self.write.bias
        given = drive, self.read_state.weight, *layers, *(neighbours or ())

        def field(time: Tensor | float, z: Tensor) -> Tensor:
            return dispatch("flow_field", _field, z, *given)

        # For one step of so small a field, odeint would double the time.
        state = _limited(three_eighths_rule(field, state, 1) if on else state)
        return dict(zip(self.state, state.split(1, -1), strict=True))


def _field(z: Tensor, drive: Tensor, read: Tensor, *others: Tensor) -> Tensor:
    """`others` are the weights and biases of `attend` and `write`, and then any neighbours."""
    own = nn.functional.silu(drive + nn.functional.linear(z, read))
    near = Neighbours(*others[4:]).mean(own) if others[4:] else own
    everyone = own.mean(-2, keepdim=True).expand_as(own) if own.shape[-2] > 1 else own
    attended = nn.functional.linear(torch.cat([own, near, everyone], -1), *others[:2])
    return nn.functional.linear(own + attended.tanh(), *others[2:4])


class SharedFlows(nn.Module):
    """In the order in which they run: `task` sets the whitening, and `shapes` the distributions
    that are augmented. Then `classes` and `parts` weigh the terms of the logits, `unknown` those of
    the unknown score, and `threshold` says where that score lies for known classes.
    """

    hollow: Tensor  # the unknown score's slope, for a feature that is far shorter than its class's

    def __init__(self) -> None:
        super().__init__()
        self.task = SetFlow(TASK_CUES, TASK_STATE)
        self.classes = SetFlow(CLASS_CUES, CLASS_STATE)
        self.unknown = SetFlow(CLASS_CUES, SIGNS)
        self.threshold = SetFlow(CLASS_CUES, ("location", "width"))
        self.shapes = SetFlow(SHAPE_CUES, SHAPE_STATE)
        self.parts = SetFlow(PART_CUES, PART_STATE)
        self.register_buffer("hollow", torch.tensor(30.0))
        self.register_load_state_dict_pre_hook(flows_hook)


def shipped_flows() -> SharedFlows:
    with torch.device("meta"):
        flows = SharedFlows()
    flows.load_state_dict({name: t.clone() for name, t in shipped_weights().items()}, assign=True)
    return flows.to(torch.get_default_dtype())


@cache
def shipped_weights() -> dict[str, Tensor]:
    return load(WEIGHTS.read_bytes())


def _limited(values: Tensor) -> Tensor:
    return _REACH * (values / _REACH).tanh()
