from functools import partial

import geoopt
import pytest
import torch
from torch.testing import assert_close

from benchmarks.cost import straightforward
from benchmarks.cost.workloads import Episodes, random_classes
from hdfa_plugins.core.distributions import ClassNormals
from hdfa_plugins.core.inner_loop import (
    WEIGHT_RADIUS,
    GeodesicGradient,
    by_autograd,
    descend_normalised,
    descend_plainly,
    in_blocks,
    on_sphere,
)
from hdfa_plugins.core.losses import augmentation_loss


def problem(c=-0.7):
    kappa = torch.full((1, 1), (-c) ** 0.5, dtype=torch.float64)
    classes = random_classes(4, 6, 2, kappa)
    return classes, kappa, augmentation_loss("geodesic", classes, kappa, 5.0)


@pytest.mark.parametrize("c", [-1e-4, -0.7, -3.0])
def test_one_step_is_geoopts_riemannian_sgd(c):
    classes, kappa, loss = problem(c)
    start = classes.prototype * torch.tensor([0.01, 0.5, 1, 2])[:, None]
    ball = geoopt.PoincareBallExact(torch.tensor(-c, dtype=torch.float64))
    point = geoopt.ManifoldParameter(ball.expmap0(start), manifold=ball)
    loss(ball.logmap0(point)).sum().backward()
    # Our step has a root mean square length of 0.1 in the tangent space, which is 0.2 on the ball.
    lengths = ball.norm(point, ball.egrad2rgrad(point, point.grad))
    geoopt.optim.RiemannianSGD([point], lr=0.2 / lengths.square().mean().sqrt().item()).step()
    stepped = descend_normalised(
        by_autograd(loss, kappa), start, kappa, 1, torch.tensor(0.1), torch.ones(6)
    )
    assert_close(stepped, ball.logmap0(point), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("c", [-1e-4, -0.7])
def test_a_plain_step_is_geoopts_riemannian_sgd_taken_back_to_the_sphere(c):
    classes, kappa, loss = problem(c)
    start, rate = on_sphere(classes.prototype), 1e-4
    ball = geoopt.PoincareBallExact(torch.tensor(-c, dtype=torch.float64))
    point = geoopt.ManifoldParameter(ball.expmap0(start), manifold=ball)
    loss(ball.logmap0(point)).sum().backward()
    # The metric at the origin is 4 times the Euclidean one, in which our rate is measured.
    geoopt.optim.RiemannianSGD([point], lr=4 * rate).step()
    stepped = descend_plainly(by_autograd(loss, kappa), start, kappa, 1, torch.tensor(rate))
    expected = on_sphere(ball.logmap0(point).detach())
    assert_close((stepped - start) / rate, (expected - start) / rate, rtol=0.02, atol=2e-3)


def test_plain_steps_lower_the_papers_loss_at_any_rate():
    classes, kappa, _ = problem()
    loss, start = augmentation_loss("paper", classes, kappa, 5.0), on_sphere(classes.mean)
    for rate in (0.01, 1e4):
        weights = descend_plainly(
            by_autograd(loss, kappa), start, kappa, 20, torch.tensor(rate)
        ).detach()
        assert loss(weights).mean() < 0.8 * loss(start).mean()
        assert_close(weights.norm(dim=-1), torch.full((4,), WEIGHT_RADIUS).double())


def test_steps_with_momentum_and_a_preconditioner_equal_the_same_on_ball_points():
    classes, kappa, loss = problem()
    inputs = (classes.prototype.requires_grad_(), kappa, 6, torch.tensor(0.1), torch.rand(6) + 0.5)
    assert_close(
        descend_normalised(by_autograd(loss, kappa), *inputs),
        straightforward.descend_normalised(loss, *inputs),
    )


def test_the_loss_falls_and_no_graph_is_kept_without_gradients():
    (classes, kappa, loss), trace = problem(), []
    start = torch.zeros_like(classes.prototype)
    with torch.no_grad():
        weights = descend_normalised(
            by_autograd(loss, kappa, trace), start, kappa, 20, torch.tensor(0.03), torch.ones(6)
        )
    assert len(trace) == 20 and loss(weights).mean() < 0.7 * trace[0]
    assert not weights.requires_grad


@pytest.mark.parametrize("kind", ["geodesic", "paper"])
def test_the_gradient_through_the_steps_matches_finite_differences(kind):
    classes, kappa, _ = problem()

    def fitted(kappa, step_size, preconditioner, *parts):
        loss = augmentation_loss(kind, ClassNormals(*parts), kappa, 5.0, hard_negatives=1)
        return descend_normalised(
            by_autograd(loss, kappa), parts[0], kappa, 3, step_size, preconditioner
        )

    inputs = [kappa, torch.tensor(0.1), torch.rand(6) + 0.5, *classes]
    inputs = [t.double().requires_grad_() for t in inputs]
    assert torch.autograd.gradcheck(fitted, inputs, fast_mode=True)


@pytest.mark.parametrize("shots", [1, 3])
def test_a_batch_of_episodes_equals_the_straightforward_method_one_at_a_time(shots):
    episodes = Episodes(shots, dim=16, meta_batch=2, curvature=-0.3)
    with torch.no_grad():
        for parameter in episodes.parameters:
            parameter.add_(0.02 * torch.randn_like(parameter))
    with straightforward.installed():
        expected = [(a + b) / 2 for a, b in zip(episodes.step(0), episodes.step(1), strict=True)]
    assert_close(list(episodes.step()), expected, rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("c", [-1e-6, -0.003, -3.0])
def test_the_written_out_gradient_and_its_derivatives_are_autograds(c, rank):
    kappa = torch.tensor([1.0, 0.5]).double().view(2, 1, 1) * (-c) ** 0.5
    parts = zip(*(random_classes(4, 6, rank, own) for own in kappa), strict=True)
    weights, scale = torch.randn(2, 4, 6).double() / 3, torch.tensor(5.0).double()
    inputs = [t.requires_grad_() for t in (weights, kappa, scale, *map(torch.stack, parts))]
    classes, direction = ClassNormals(*inputs[3:]), torch.randn_like(weights)
    loss = augmentation_loss("geodesic", classes, kappa, scale)
    found = [
        f(weights) for f in (GeodesicGradient(classes, kappa, scale), by_autograd(loss, kappa))
    ]
    assert_close(*found)
    pulled = (torch.autograd.grad(own, inputs, direction, materialize_grads=True) for own in found)
    assert_close(*pulled, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("count", [257, 683])
def test_blocks_give_each_class_its_own_loss(count):
    kappa = torch.full((1, 1), 0.1)
    classes = random_classes(count, 6, 2, kappa)
    bind = partial(augmentation_loss, "geodesic", kappa=kappa, scale=40.0)
    whole, blocked = (loss(classes.prototype) for loss in (bind(classes), in_blocks(bind, classes)))
    # A class can only lack negatives, and those are far ones.
    assert (blocked <= whole + 1e-3).all()
    assert torch.corrcoef(torch.stack([whole, blocked]))[0, 1] > 0.8  # Shuffled, it would be 0.
