import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torchdiffeq import odeint

from hdfa_plugins.core.estimators.paper import bounded_exp
from hdfa_plugins.core.odes import FeatureODE, runge_kutta


def trained(steps=1):
    ode = FeatureODE(6, 4, 8, steps).double()
    for parameter in ode.write.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return ode


def full_state(ode, start, context, **solver):
    def field(time, state):
        hidden = torch.tanh(ode.read_state(state) + ode.read_context(context))
        hidden = hidden + scaled_dot_product_attention(*ode.attend(hidden).chunk(3, -1))
        velocity = ode.write(hidden)
        return velocity.mean(-2, keepdim=True) if state.shape[-2] == 1 else velocity

    return odeint(field, start, torch.tensor([0.0, 1.0]).double(), **solver)[-1]


def test_an_untrained_ode_returns_its_start():
    start = torch.randn(2, 5, 6)
    assert torch.equal(FeatureODE(6, 4, 8, 2)(start, torch.randn(2, 5, 4)), start)


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(("batch", "rows"), [((), 5), ((2, 3), 5), ((), 1), ((2,), 1)])
def test_an_ode_and_its_gradients_equal_odeint_on_the_full_state(steps, batch, rows):
    ode = trained(steps)
    start, context = torch.randn(*batch, rows, 6).double(), torch.randn(*batch, 5, 4).double()
    leaves = [start.requires_grad_(), context.requires_grad_(), *ode.parameters()]
    ours = ode(start, context)
    theirs = full_state(ode, start, context, method="rk4", options={"step_size": 1 / steps})
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(end.square().sum(), leaves) for end in (ours, theirs)))


@torch.no_grad()
def test_the_error_falls_as_the_fourth_power_of_the_step():
    ode, start, context = trained(), torch.randn(5, 6).double(), torch.randn(5, 4).double()
    exact, errors = full_state(ode, start, context, rtol=1e-11, atol=1e-12), []
    for ode.steps in (8, 16, 32):
        errors.append((ode(start, context) - exact).norm())
    assert (-torch.stack(errors).log2().diff()).tolist() == pytest.approx([4, 4], abs=0.3)


def test_the_order_of_the_classes_does_not_matter():
    ode, start, context = trained(), torch.randn(5, 6).double(), torch.randn(5, 4).double()
    order = torch.randperm(5)
    assert_close(ode(start[order], context[order]), ode(start, context)[order])


def test_a_moved_vector_does_not_depend_on_the_principal_axes():
    ode, start, context = trained(), torch.randn(5, 6).double(), torch.randn(5, 4).double()
    basis = torch.linalg.qr(torch.randn(6, 6).double()).Q
    turned = ode.move(start @ basis, context, basis)
    assert_close(turned @ basis.mT, ode.move(start, context, None))


def test_a_gain_is_exponential_near_one_and_bounded():
    gains = bounded_exp(torch.tensor([-1e9, 0.01, 1e9]))
    assert_close(gains, torch.tensor([-4, 0.01, 4]).exp())


@pytest.mark.parametrize("steps", [1, 3])
def test_the_steps_are_those_of_torchdiffeq(steps):
    def field(time, state):
        return state.sin() + time

    start, times = torch.randn(5).double(), torch.linspace(0, 1, steps + 1).double()
    assert_close(runge_kutta(field, start, steps), odeint(field, start, times, method="rk4")[-1])
