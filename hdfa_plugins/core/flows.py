"""A neural ODE over a set of classes."""

from collections.abc import Callable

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
        *_, count, width = shape = drive.shape
        # Rows stay flat and constants are folded: at these sizes, each operation is all overhead.
        drive, sets = drive.reshape(-1, width), (-1, count, width)
        feedback = self.write.weight.mT @ self.read_state.weight.mT
        drift = self.read_state.weight @ self.write.bias
        query, key, value = self.attend.weight.chunk(3)
        affinity, value = query.mT @ key / width**0.5, value.mT
        shared = start.shape[-2] != count

        def field(time: Tensor | float, moved: Tensor) -> Tensor:
            flat = torch.addmm(drive + drift * time, moved, feedback).tanh()
            hidden = flat.view(sets)
            # Written out: the fused attention kernels have no second derivative.
            attention = (flat @ affinity).view(sets).bmm(hidden.mT).softmax(-1)
            hidden = hidden.baddbmm(attention, (flat @ value).view(sets))
            if shared:
                hidden = hidden.mean(-2, keepdim=True).expand(sets)
            return hidden.reshape(-1, width)

        moved = solve(field, torch.zeros_like(drive), self.steps).view(shape)
        return start + self.write(moved[..., :1, :] if shared else moved)


def solve(field: Callable[..., Tensor], state: Tensor, steps: int) -> Tensor:
    """The state at t = 1 of dz/dt = field(t, z), after `steps` steps of Runge-Kutta 4."""
    if state.is_cpu:
        return odeint(field, state, torch.linspace(0, 1, steps + 1).to(state), method="rk4")[-1]
    # odeint keeps its time grid on the state's device and branches on it, which makes a GPU wait
    # for the host and cannot be recorded in a CUDA graph.
    return three_eighths_rule(field, state, steps)


def three_eighths_rule(field: Callable[..., Tensor], z: Tensor, steps: int) -> Tensor:
    """The steps that odeint's "rk4" takes, with the time kept on the host."""
    dt = 1 / steps
    for time in (step * dt for step in range(steps)):
        k1 = field(time, z)
        k2 = field(time + dt / 3, z.add(k1, alpha=dt / 3))
        k3 = field(time + 2 * dt / 3, z.add(k2.add(k1, alpha=-1 / 3), alpha=dt))
        k4 = field(time + dt, z.add(k1 - k2 + k3, alpha=dt))
        z = z.add((k1 + k4).add(k2 + k3, alpha=3), alpha=dt / 8)
    return z


def to_fixed_axes(vectors: Tensor, basis: Tensor | None) -> Tensor:
    """Principal axes turn as classes arrive, so flows work on the features' own axes."""
    return vectors if basis is None else vectors @ basis.mT


def flow_vector(flow: Flow, start: Tensor, context: Tensor, basis: Tensor | None) -> Tensor:
    """Flow a vector that is given on the principal axes."""
    fixed = to_fixed_axes(start, basis)
    # Each entry of a unit vector is about 1/√d, and the move is measured on that scale.
    move = (flow(fixed, context) - fixed) * (1 / start.shape[-1] ** 0.5)
    return start + (move if basis is None else move @ basis)


def bounded_exp(log_gain: Tensor, limit: float = 4.0) -> Tensor:
    """A gain that is exp near 1, and that no flow can push beyond e^±limit."""
    return (limit * torch.tanh(log_gain / limit)).exp()
