import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from benchmarks.cost import straightforward
from benchmarks.cost.workloads import random_classes
from hdfa_plugins.core.distributions import WrappedNormal, wrap
from hdfa_plugins.core.estimators.wrapped_density import WrappedDensity
from hdfa_plugins.core.statistics import Moments
from hdfa_plugins.geometry import expmap0, logmap0


def normal_of(classes, c):
    p, mean, diagonal, factor = classes
    return WrappedNormal(expmap0(p, c), mean, factor=factor, diagonal=diagonal, c=c)


def covariance_of(samples):
    centred = samples - samples.mean(-2, keepdim=True)
    return centred.mT @ centred / (samples.shape[-2] - 1)


@pytest.mark.parametrize(("dim", "c"), [(1, -1.0), (2, -1.0), (2, -1e-8), (3, -0.4)])
def test_the_density_integrates_to_one_over_the_ball(dim, c):
    p, mean = expmap0(torch.full((dim,), 0.3).double(), c), torch.full((dim,), -0.1).double()
    shared, factor = 0.03 * torch.eye(dim).double(), 0.15 * torch.ones(1, dim).double()
    normal = WrappedNormal(p, mean, shared=shared, factor=factor, diagonal=mean**2, c=c)
    reach = min(2.0, (-c) ** -0.5)
    axis = torch.linspace(-reach, reach, 61 if dim == 3 else 300).double()
    x = torch.cartesian_prod(*[axis] * dim).view(-1, dim)
    x = x[-c * x.square().sum(-1) < 0.999]
    volume = (2 / (1 + c * x.square().sum(-1)) * (axis[1] - axis[0])) ** dim
    assert (normal.log_prob(x).exp() * volume).sum().item() == pytest.approx(1, abs=2e-3)


def test_both_samplers_give_the_stated_moments_as_seen_from_the_prototype():
    kappa = torch.full((1, 1), 0.8).double()
    classes = random_classes(2, 4, 2, kappa)
    drawn = logmap0(normal_of(classes, -0.64).sample((20000,)), -0.64).transpose(0, 1)
    for x in (drawn, classes.sample(20000, kappa)):
        v = straightforward.seen_from(classes.prototype[1:], x[1], kappa)[0]
        assert_close(v.mean(0), classes.mean[1], atol=0.015, rtol=0)
        assert_close(covariance_of(v), straightforward.covariance(classes)[1], atol=0.008, rtol=0)


def test_rsample_is_differentiable_in_every_parameter():
    def draw(p, mean, root, factor, diagonal, c):
        torch.manual_seed(0)
        parts = {"shared": root @ root.mT, "factor": factor, "diagonal": diagonal}
        return WrappedNormal(p, mean, **parts, c=c).rsample((2,))

    shapes = [(2, 3), (2, 3), (3, 3), (2, 1, 3), (2, 3)]
    inputs = [*(0.1 + 0.3 * torch.rand(s) for s in shapes), torch.tensor(-0.7)]
    inputs = [t.double().requires_grad_() for t in inputs]
    assert torch.autograd.gradcheck(draw, inputs, fast_mode=True)
    assert all(g.abs().sum() > 0 for g in torch.autograd.grad(draw(*inputs).sum(), inputs))


@pytest.mark.parametrize("c", [-0.5, torch.tensor([[-0.5], [-1.0]])])
def test_shapes_follow_torch_distributions(c):
    normal = WrappedNormal(torch.zeros(2, 3), torch.zeros(3), diagonal=torch.ones(3) / 9, c=c)
    assert (normal.batch_shape, normal.event_shape) == ((2,), (3,))
    assert normal.log_prob(normal.sample((4, 5))).shape == (4, 5, 2)


def test_bad_parameters_are_refused():
    zero = torch.zeros(3)
    with pytest.raises(ValueError, match="positive definite"):
        WrappedNormal(zero, zero, factor=torch.ones(1, 3))
    with pytest.raises(ValueError, match="must be negative"):
        WrappedNormal(zero, zero, diagonal=zero + 1, c=1.0)
    with pytest.raises(ValueError, match="outside the ball"):
        WrappedNormal(zero + 1, zero, diagonal=zero + 1)


@pytest.mark.parametrize(
    ("c", "tolerance"), [(-1e-8, 0.04), (-0.003, 0.04), (-0.3, 0.06), (-1, 0.15)]
)
def test_wrap_gives_the_moments_that_monte_carlo_finds(c, tolerance):
    flat = random_classes(1, 64, 16, torch.full((1, 1), 1e-6).double())
    kappa, sigma = torch.full((1, 1), (-c) ** 0.5).double(), straightforward.covariance(flat)[0]
    x = torch.distributions.MultivariateNormal(flat.prototype[0], sigma).sample((20000,))
    x = x * (x.square().sum(-1).mean() / x.square().sum(-1, keepdim=True)).sqrt()  # As embedded.
    mean, (values, axes) = x.mean(0, keepdim=True), torch.linalg.eigh(covariance_of(x))
    wrapped = wrap(mean, torch.zeros_like(mean), (axes * values.sqrt()).mT[None], kappa)
    v = straightforward.seen_from(mean, x, kappa)[0]
    assert (wrapped.mean - v.mean(0)).norm() <= tolerance * v.mean(0).norm() + 1e-7
    error = straightforward.covariance(wrapped)[0] - covariance_of(v)
    assert error.norm() < tolerance * covariance_of(v).norm()


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("c", [-1e-6, -0.7])
def test_the_readout_density_is_the_wrapped_normal_up_to_its_constant(rank, c):
    kappa = torch.full((1, 1), (-c) ** 0.5, dtype=torch.float64)
    classes = random_classes(4, 9, rank, kappa)
    x = torch.cat([classes.prototype, torch.randn(6, 9) / 3])
    expected = normal_of(classes, c).log_prob(expmap0(x, c)[:, None])
    constant = 9 * (math.log(2) + math.log(2 * math.pi) / 2)
    moments = Moments(torch.ones(4, 1), classes.mean, classes.factor, None, torch.ones(9))
    # These values leave each covariance as it is.
    values = SimpleNamespace(readout_odds=1e15, ridge=0, strength=1, log_det_weight=1, evidence=1)
    density = WrappedDensity.of(classes, moments, values, allowance=0)
    assert_close(density.log_likelihood(x, kappa) - constant, expected)


def test_changing_the_rank_keeps_the_variance():
    classes = random_classes(40, 512, 64, torch.ones(1, 1))
    expected = classes.diagonal + classes.factor.square().sum(-2)
    for rank in (0, 7, 64, 70):
        changed = classes.with_rank(rank)
        assert changed.factor.shape[-2] == rank
        assert_close(changed.variance(), expected)
    joined = classes.with_rank(2).join(classes.select(torch.tensor([3])))
    assert_close(joined.variance(), expected[[*range(40), 3]])
