"""Extremes, derivatives, shapes, precision and bad input."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

from hdfa_plugins import geometry
from hdfa_plugins.geometry import distance, expmap0, pairwise_distance

# Each public function, on two tangent vectors.
FUNCTIONS = {
    "expmap0": lambda u, v, c: expmap0(u + v, c),
    "logmap0": lambda u, v, c: geometry.logmap0(expmap0(u + v, c), c),
    "mobius_add": lambda u, v, c: geometry.mobius_add(-expmap0(u, c), expmap0(v, c), c),
    "expmap": lambda u, v, c: geometry.expmap(expmap0(u, c), v, c),
    "logmap": lambda u, v, c: geometry.logmap(expmap0(u, c), expmap0(v, c), c),
    "transport": lambda u, v, c: geometry.transport(expmap0(u, c), expmap0(v, c), v, c),
    "distance": distance,
    "pairwise_distance": pairwise_distance,
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@each_function
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_two_derivatives_are_finite_in_the_extremes(function, dtype):
    norms = torch.tensor([0, 1e-20, 1e-8, 1e-3, 1, 3, 10, 50, 1e4])[:, None]
    points = (normalize(torch.randn(len(norms), 6), dim=-1) * norms).to(dtype)
    others = torch.cat([points, -points, points * 1.001, points.roll(1, 1)])
    u, v = points.repeat_interleave(len(others), 0), others.repeat(len(points), 1)
    if function is pairwise_distance:
        u, v = points, others
    for c in (-1e-8, -1e-3, -1.0, -10.0):
        inputs = [t.clone().requires_grad_() for t in (u, v, torch.tensor(c, dtype=dtype))]
        value = function(*inputs)
        plain = torch.autograd.grad(value.sum(), inputs, retain_graph=True)
        first = torch.autograd.grad(value.sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(g.sum() for g in first), inputs)
        for order, result in enumerate([value, *plain, *first, *second]):
            assert result.isfinite().all(), (c, order)


@each_function
@pytest.mark.parametrize("size", [0.01, 0.5])
def test_two_derivatives_match_finite_differences(function, size):
    u, v = size * torch.randn(2, 3, 4).double()
    inputs = [t.clone().requires_grad_() for t in (u, v, torch.tensor(-0.7).double())]
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs, fast_mode=True)


def test_pairwise_derivatives_for_zero_near_and_far_vectors_with_broadcast_batches():
    x = torch.randn(2, 1, 4, 3).double() * torch.tensor([0, 0.5, 3, 30])[:, None]
    w = torch.cat([x[0, :, 1:2].expand(3, 1, 3) + 0.01, 9 * torch.randn(3, 2, 3)], 1)
    c = -0.5 - torch.rand(3, 1, 1).double()
    inputs = [t.clone().requires_grad_() for t in (x, w, c)]
    assert gradcheck(pairwise_distance, inputs, atol=1e-4)
    assert gradgradcheck(pairwise_distance, inputs, fast_mode=True)


@pytest.mark.parametrize("function", [distance, pairwise_distance])
def test_the_gradient_at_the_origin_points_away_from_the_other_point(function):
    x, w = torch.zeros(1, 4, requires_grad=True), torch.randn(1, 4)
    function(x, w).sum().backward()
    assert_close(x.grad, -2 * normalize(w))


def test_equal_points_are_at_distance_zero():
    x = torch.randn(6, 8) * torch.tensor([0, 1e-3, 1, 10, 100, 1e4])[:, None]
    assert pairwise_distance(x, x).diagonal().max() < 1e-9


@each_function
def test_batches_broadcast_and_may_each_have_a_curvature(function):
    u, v, c = torch.randn(2, 1, 5, 4) / 3, torch.randn(3, 5, 4) / 3, -0.1 - torch.rand(2, 3, 1, 1)
    together = function(u, v, c)
    for i, j in [(0, 0), (1, 2)]:
        assert_close(together[i, j], function(u[i, 0], v[j], c[i, j].item()))


def test_empty_input_gives_empty_output():
    x = torch.randn(3, 4, requires_grad=True)
    assert pairwise_distance(x[:0], x).shape == (0, 3)
    pairwise_distance(x, x[:0]).sum().backward()
    assert not x.grad.any()


@each_function
def test_autocast_and_half_precision_compute_in_float32(function):
    u, v = (torch.randn(2, 5, 16) / 4).bfloat16()
    expected = function(u.float(), v.float(), -1.0)
    leaves = [u.float().requires_grad_() for _ in range(2)]
    function(leaves[0], v.float(), -1.0).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        result = function(leaves[1], v, -1.0)
    result.sum().backward()
    assert_close(result, expected)
    assert_close(leaves[1].grad, leaves[0].grad)
    assert function(u, v, -1.0).dtype == torch.float32


def test_a_float32_feature_of_norm_10_gives_a_finite_loss_and_a_gradient():
    x = (10 * normalize(torch.randn(8, 32))).requires_grad_()
    loss = cross_entropy(-pairwise_distance(x, torch.randn(8, 32)), torch.arange(8))
    loss.backward()
    assert loss.isfinite() and x.grad.isfinite().all() and (x.grad.norm(dim=-1) > 0).all()


def test_features_of_norm_4_and_8_stay_at_different_radii():
    x = normalize(torch.randn(2, 32)) * torch.tensor([[4.0], [8.0]])
    assert_close(pairwise_distance(x, torch.zeros(1, 32)), torch.tensor([[8.0], [16.0]]))
    inner, outer = geometry.logmap0(expmap0(x)).norm(dim=-1)
    assert inner == pytest.approx(4, abs=1e-3) and outer > 7


@each_function
def test_backward_uses_the_curvature_as_it_was_changed(function):
    (u, v), c = torch.randn(2, 3, 4) / 2, torch.nn.Parameter(torch.tensor(-1.0))
    before = torch.autograd.grad(function(u.requires_grad_(), v, c).sum(), u)
    c.data.fill_(-0.2)
    after = torch.autograd.grad(function(u, v, c).sum(), u)
    assert_close(after, torch.autograd.grad(function(u, v, -0.2).sum(), u))
    assert function is FUNCTIONS["logmap0"] or not torch.allclose(before[0], after[0])


@each_function
@pytest.mark.parametrize("c", [1.0, 0.0, float("nan"), torch.tensor(0.5)])
def test_a_curvature_that_is_not_negative_is_refused(function, c):
    with pytest.raises(ValueError, match="must be negative"):
        function(torch.ones(2, 3), torch.ones(2, 3), c)


def test_mismatched_dimensions_are_named():
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 4\)"):
        pairwise_distance(torch.ones(2, 3), torch.ones(2, 4))


def test_nan_stays_in_its_own_row():
    x = torch.randn(3, 4)
    x[1, 0] = torch.nan
    result = pairwise_distance(x, x[[0, 2]])
    assert result.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]
    assert result[0, 0] < 1e-9


def test_the_hand_written_gradient_equals_autograds_at_every_radius():
    radii = torch.logspace(-3, 2, 40).double()[:, None]
    x, w = ((normalize(torch.randn(40, 5).double()) * radii).requires_grad_() for _ in range(2))
    inputs, incoming = [x, w, torch.tensor(-0.8).double().requires_grad_()], torch.rand(40, 40)
    by_hand, by_autograd = (
        torch.autograd.grad(pairwise_distance(*inputs), inputs, incoming, create_graph=through)
        for through in (False, True)
    )
    assert_close(by_hand, by_autograd, rtol=1e-9, atol=1e-10)


def test_past_the_limit_on_near_pairs_the_nearest_are_measured_again(monkeypatch):
    monkeypatch.setattr("hdfa_plugins.geometry.distances._MAX_NEAR_ELEMENTS", 4 * 8)
    x = torch.randn(4, 8) / 3
    w = torch.cat([x * 1.01, x])
    result = pairwise_distance(x, w)
    assert not result[:, 4:].diagonal().any()
    assert_close(result, distance(x[:, None], w), rtol=0.02, atol=0)
