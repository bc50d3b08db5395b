"""geoopt's manifolds and parameters, the boundary, and rounded matrix products."""

import geoopt
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hdfa_plugins import WrappedNormal
from hdfa_plugins import geometry as g
from hdfa_plugins.core.batched import woodbury
from hdfa_plugins.geometry.numerics import cholesky


def test_a_ball_stands_for_its_curvature_and_learns():
    ball = geoopt.PoincareBall(0.7, learnable=True)
    x, y = (geoopt.ManifoldParameter(ball.expmap0(torch.randn(4, 3) / 2), ball) for _ in range(2))
    torch.testing.assert_close(g.mobius_add(x, y, ball), ball.mobius_add(x, y))
    distances = g.pairwise_distance(g.logmap0(x, ball), g.logmap0(y, ball), ball)
    torch.testing.assert_close(distances, ball.dist(x[:, None], y), atol=1e-4, rtol=1e-4)
    distances.sum().backward()
    assert ball.isp_c.grad != 0
    with pytest.raises(ValueError, match=r"ball\.c has the other sign"):
        g.expmap0(x, ball.c)


@pytest.mark.parametrize("c", [0.003, 1.0, 5.0])
def test_the_distance_of_ball_points_is_geoopts(c):
    ball = geoopt.PoincareBall(torch.tensor(c).double())
    x, y = ball.expmap0(torch.randn(2, 6, 3).double() / c**0.5).requires_grad_()
    torch.testing.assert_close(g.ball_distance(x[:, None], y, ball), ball.dist(x[:, None], y))
    assert g.ball_distance(x.float(), x.float(), -c).abs().max() == 0
    assert torch.autograd.gradcheck(
        lambda x, y: g.ball_distance(x, y, ball), (x, y), fast_mode=True
    )


def test_other_manifolds_are_refused_with_advice_that_holds():
    ball, lorentz, v = geoopt.PoincareBall(), geoopt.Lorentz(2.0), torch.randn(2, 3)
    with pytest.raises(ValueError, match=r"not Scaled\. Pass its `base`"):
        g.expmap0(v, geoopt.Scaled(ball, 2))
    with pytest.raises(ValueError, match=r"not Lorentz\. Pass c=-1/k"):
        g.expmap0(v, lorentz)
    points = lorentz.expmap0(torch.nn.functional.pad(v, (1, 0)))
    ours = g.distance(*lorentz.logmap0(points)[..., 1:] / 2, -1 / 2)
    torch.testing.assert_close(ours, lorentz.dist(*points).float(), rtol=1e-4, atol=1e-4)


def test_a_riemannian_optimiser_fits_a_wrapped_normal():
    ball, target = geoopt.PoincareBall(), torch.tensor([0.6, -0.3])
    prototype, options = (
        geoopt.ManifoldParameter(torch.zeros(2), ball),
        {"diagonal": torch.full((2,), 0.01), "c": ball},
    )
    points = WrappedNormal(target, torch.zeros(2), **options).sample((200,))
    optimizer = geoopt.optim.RiemannianAdam([prototype], 0.05)
    for _ in range(120):
        optimizer.zero_grad()
        (-WrappedNormal(prototype, torch.zeros(2), **options).log_prob(points).mean()).backward()
        optimizer.step()
    assert (prototype - target).norm() < 0.03


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("c", [-0.003, -1.0, -10.0])
@pytest.mark.parametrize(("dim", "length"), [(2, 5), (16, 1e3), (1000, 1e3)])
def test_points_stay_strictly_inside(dtype, c, dim, length):
    v, w = length * torch.randn(2, 500, dim, dtype=dtype)
    a = chain = g.expmap0(v, c)
    for _ in range(5):
        chain = g.mobius_add(chain, a, c)
    for point in (a, chain, g.mobius_add(a, g.expmap0(w, c), c), g.expmap(a, w, c)):
        assert (point.double().norm(dim=-1) * (-c) ** 0.5 < 1).all()
        assert g.logmap0(point, c).isfinite().all()


class RoundedProducts(TorchDispatchMode):
    """Matrix products whose factors keep ten bits, as under TF32."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            args = [(x.contiguous().view(torch.int32) & -8192).view(torch.float32) for x in args]
        return function(*args, **(kwargs or {}))


@pytest.fixture
def allow_tf32():
    before = (matmul := torch.backends.cuda.matmul).fp32_precision
    yield lambda: setattr(matmul, "fp32_precision", "tf32")
    matmul.fp32_precision = before


def test_distances_hold_under_tf32(allow_tf32):
    x = torch.randn(200, 8) / 3
    w = x + 0.03 * torch.randn(200, 8)

    def error():
        with RoundedProducts():
            return (g.pairwise_distance(x, w) / g.distance(x[:, None], w) - 1).abs().max()

    assert error() > 0.02
    allow_tf32()
    assert error() < 1e-3


def test_a_covariance_of_few_directions_is_inverted_under_tf32(allow_tf32):
    factor, gain = 300 * torch.randn(4, 12, 2) @ torch.randn(4, 2, 30), torch.ones(4, 30)

    def largest_share_removed():
        with RoundedProducts():
            downdate, _ = woodbury(factor, gain)
        return torch.linalg.matrix_norm(downdate, 2).max()

    assert largest_share_removed() > 1.001  # Squared distances would be negative.
    allow_tf32()
    assert largest_share_removed() < 1.0001


def test_a_matrix_without_a_factor_is_not_passed_over():
    roots = cholesky(torch.stack([torch.eye(2), -torch.eye(2)]))
    assert torch.equal(roots[0], torch.eye(2)) and roots[1].isnan().all()
