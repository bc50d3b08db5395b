"""geoopt's manifolds and parameters, the boundary, and rounded matrix products."""

import geoopt
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hdfa_plugins import WrappedNormal
from hdfa_plugins import geometry as g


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


def test_distances_hold_under_tf32():
    x = torch.randn(200, 8) / 3
    w = x + 0.03 * torch.randn(200, 8)

    def error():
        with RoundedProducts():
            return (g.pairwise_distance(x, w) / g.distance(x[:, None], w) - 1).abs().max()

    assert error() > 0.02
    before, torch.backends.cuda.matmul.fp32_precision = (
        torch.backends.cuda.matmul.fp32_precision,
        "tf32",
    )
    try:
        assert error() < 1e-3
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
