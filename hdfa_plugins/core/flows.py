"""A neural ODE over a set of classes."""

import torch
from torch import Tensor, nn
from torchdiffeq import odeint


class Flow(nn.Module):
    """dz/dt = linear(attention(linear([z, context]))), solved from t = 0 to 1 by Runge-Kutta 4.

    The last layer starts at zero, so an untrained flow returns its starting state.
    """

    def __init__(self, state_dim: int, context_dim: int, width: int, steps: int) -> None:
        super().__init__()
        self.read_state = nn.Linear(state_dim, width, bias=False)
        self.read_context = nn.Linear(context_dim, width)
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.write = nn.Linear(width, state_dim)
        # Features have about unit norm, not unit entries.
        nn.init.normal_(self.read_context.weight)
        nn.init.zeros_(self.write.weight)
        nn.init.zeros_(self.write.bias)
        self.steps = steps

    def forward(self, start: Tensor, context: Tensor) -> Tensor:
        """(..., C, state_dim), (..., C, context_dim) -> (..., C, state_dim).

        A state with one row is shared by the classes, and moves by the mean of their fields.

        The state only ever moves by `write` of something `width` wide, so the solver integrates
        that instead: the same solution, without a state-sized product at each stage.
        """
        drive = self.read_context(context) + self.read_state(start)
        feedback = self.read_state.weight @ self.write.weight
        drift = self.read_state.weight @ self.write.bias
        shared = start.shape[-2] != context.shape[-2]

        def field(time: Tensor, moved: Tensor) -> Tensor:
            hidden = torch.tanh(drive + moved @ feedback.mT + time * drift)
            query, key, value = self.attend(hidden).chunk(3, -1)
            # Written out: the fused attention kernels have no second derivative.
            hidden = hidden + (query @ key.mT / key.shape[-1] ** 0.5).softmax(-1) @ value
            return hidden.mean(-2, keepdim=True) if shared else hidden

        origin = drive.new_zeros(*drive.shape[:-2], start.shape[-2], drive.shape[-1])
        # The grid is the solver's steps: fixed-step solvers ignore tolerances.
        grid = torch.linspace(0, 1, self.steps + 1, dtype=drive.dtype, device=drive.device)
        return start + self.write(odeint(field, origin, grid, method="rk4")[-1])


def to_fixed_axes(vectors: Tensor, basis: Tensor | None) -> Tensor:
    """Principal axes turn as classes arrive, so flows work on the features' own axes."""
    return vectors if basis is None else vectors @ basis.mT


def flow_vector(flow: Flow, start: Tensor, context: Tensor, basis: Tensor | None) -> Tensor:
    """Flow a vector that is given on the principal axes."""
    fixed = to_fixed_axes(start, basis)
    # Each entry of a unit vector is about 1/√d, and the move is measured on that scale.
    move = (flow(fixed, context) - fixed) * (_VECTOR_GAIN / start.shape[-1] ** 0.5)
    return start + (move if basis is None else move @ basis)


def bounded_exp(log_gain: Tensor, limit: float = 4.0) -> Tensor:
    """A gain that is exp near 1, and that no flow can push beyond e^±limit."""
    return (limit * torch.tanh(log_gain / limit)).exp()


_VECTOR_GAIN = 1.0
