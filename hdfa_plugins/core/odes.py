"""Neural ODEs over a set of classes (Chen et al., "Neural Ordinary Differential Equations", 2018).

Each field is linear → attention among the classes → linear, as in the paper. The last layer starts
at zero, so an untrained ODE returns its starting state.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hdfa_plugins._support.modules import StoredModule
from hdfa_plugins.geometry.kernels import dispatch

Named = dict[str, Tensor]  # numbers of each class, (..., C, 1), or of the task, (..., 1, 1)
_LIMIT = 6.0  # No input or state of a `SetODE` leaves ± this, however strange the data.


def runge_kutta(field: Callable[[float, Tensor], Tensor], z: Tensor, steps: int) -> Tensor:
    """The state at t = 1 of dz/dt = field(t, z), after so many steps of Kutta's 3/8 rule.

    These are the steps of torchdiffeq's "rk4". That keeps its time on the state's device and
    branches on it, which makes a GPU wait for the host and cannot be recorded in a CUDA graph.
    """
    dt = 1 / steps
    for time in (step * dt for step in range(steps)):
        k1 = field(time, z)
        k2 = field(time + dt / 3, z.add(k1, alpha=dt / 3))
        k3 = field(time + 2 * dt / 3, z.add(k2.add(k1, alpha=-1 / 3), alpha=dt))
        k4 = field(time + dt, z.add(k1 - k2 + k3, alpha=dt))
        z = z.add((k1 + k4).add(k2 + k3, alpha=3), alpha=dt / 8)
    return z


class FeatureODE(nn.Module):
    """The paper's kind of ODE. It reads feature vectors, so it is trained for one backbone."""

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

        def field(time: float, moved: Tensor) -> Tensor:
            flat = torch.addmm(drive + drift * time, moved, feedback).tanh()
            hidden = flat.view(sets)
            # Written out: the fused attention kernels have no second derivative.
            attention = (flat @ affinity).view(sets).bmm(hidden.mT).softmax(-1)
            hidden = hidden.baddbmm(attention, (flat @ value).view(sets))
            if shared:
                hidden = hidden.mean(-2, keepdim=True).expand(sets)
            return hidden.reshape(-1, width)

        moved = runge_kutta(field, torch.zeros_like(drive), self.steps).view(shape)
        return start + self.write(moved[..., :1, :] if shared else moved)

    def move(self, vectors: Tensor, context: Tensor, basis: Tensor | None) -> Tensor:
        """Solve for a state of vectors (..., C, d) that are given on the principal axes `basis`."""
        start = on_feature_axes(vectors, basis)
        # Each entry of a unit vector is about 1/√d, and the move is measured on that scale.
        move = (self(start, context) - start) * (1 / vectors.shape[-1] ** 0.5)
        return vectors + (move if basis is None else move @ basis)


def on_feature_axes(vectors: Tensor, basis: Tensor | None) -> Tensor:
    """Principal axes turn as classes arrive, so a `FeatureODE` works on the features' own axes."""
    return vectors if basis is None else vectors @ basis.mT


class Neighbours(NamedTuple):
    """Each class's most similar other classes, with attention weights that sum to 1."""

    rows: Tensor  # (..., C, k)
    weights: Tensor  # (..., C, k)

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean of the neighbours' values: (..., C, n) -> (..., C, n)."""
        rows = self.rows.flatten(-2).unsqueeze(-1)
        theirs = values.gather(-2, rows.expand(*rows.shape[:-1], values.shape[-1]))
        return (self.weights.unsqueeze(-2) @ theirs.unflatten(-2, self.rows.shape[-2:])).squeeze(-2)


class Scaling(NamedTuple):
    """How an input x is brought near zero and unit size: gain · x + shift.

    With `log`, x is first replaced by log(x + plus), and x + plus is held from `least` to `most`.
    """

    gain: float = 1.0
    shift: float = 0.0
    log: bool = False
    plus: float = 0.0
    least: float = 0.0
    most: float = float("inf")


class SetODE(StoredModule):
    """An ODE that suits any backbone: its inputs and state are a few named numbers a class.

    A class attends to its neighbours, and to the mean of all classes, as in Deep Sets (Zaheer et
    al., 2017). `start` holds the best constant state, without and with the augmentation loss.
    """

    def __init__(self, inputs: Mapping[str, Scaling], state: Sequence[str], width: int) -> None:
        super().__init__()
        self.inputs, self.state = tuple(inputs), tuple(state)
        # Where `log` is off, the logarithm is held at log 1, so that one formula serves all inputs.
        rows = [s if s.log else s._replace(least=1, most=1) for s in inputs.values()]
        table = torch.tensor(rows, dtype=torch.get_default_dtype(), device="cpu")
        self.scalings = nn.Buffer(table.T.contiguous(), persistent=False)
        self.start = nn.Parameter(torch.zeros(2, len(state)))
        self.read_inputs = nn.Linear(len(inputs), width)
        self.read_state = nn.Linear(len(state), width, bias=False)
        self.attend = nn.Linear(3 * width, width)
        self.write = nn.Linear(width, len(state))
        nn.init.zeros_(self.write.weight)
        nn.init.zeros_(self.write.bias)

    def forward(
        self, inputs: Named, neighbours: Neighbours | None, solve: bool, augmented: bool
    ) -> Named:
        """The final state, or the starting one without `solve`."""
        x = torch.cat(torch.broadcast_tensors(*(inputs[name] for name in self.inputs)), -1)
        gain, shift, log, plus, least, most = self.scalings
        x = shift.addcmul(gain, x.lerp((x + plus).clamp(least, most).log(), log))
        state = self.start[int(augmented)].expand(*x.shape[:-1], -1)
        if solve:
            layers = self.attend.weight, self.attend.bias, self.write.weight, self.write.bias
            fixed = self.read_inputs(_limited(x)), self.read_state.weight, *layers
            fixed += tuple(neighbours or ())  # type: ignore[assignment]
            state = dispatch("ode_step", _solved, state, *fixed)
        return dict(zip(self.state, _limited(state).split(1, -1), strict=True))


def _solved(state: Tensor, *fixed: Tensor) -> Tensor:
    return runge_kutta(lambda _, z: _field(z, *fixed), state, 1)


def _field(z: Tensor, drive: Tensor, read: Tensor, *others: Tensor) -> Tensor:
    """`others` are the weights and biases of `attend` and `write`, and then any neighbours."""
    hidden = nn.functional.silu(drive + nn.functional.linear(z, read))
    near = Neighbours(*others[4:]).mean(hidden) if others[4:] else hidden
    everyone = hidden.mean(-2, keepdim=True).expand_as(hidden) if hidden.shape[-2] > 1 else hidden
    attended = nn.functional.linear(torch.cat([hidden, near, everyone], -1), *others[:2])
    return nn.functional.linear(hidden + attended.tanh(), *others[2:4])


def _limited(values: Tensor) -> Tensor:
    return _LIMIT * (values / _LIMIT).tanh()
