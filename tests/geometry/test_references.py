"""Values against geoopt where it is exact, and against mpmath beyond."""

import mpmath
import pytest
import torch
from geoopt.manifolds.stereographic import math as ball
from torch.nn.functional import normalize
from torch.testing import assert_close

from hdfa_plugins import geometry
from hdfa_plugins.geometry import hyperboloid as _hyperboloid
from hdfa_plugins.geometry import numerics as _numerics

CURVATURES = [-1e-8, -1e-3, -1.0, -10.0]
# Flatter than this, geoopt's own guard on |c| shows, and at 1e-8 it switches to a short series.
GEOOPT_CURVATURES = [-1e-6, *CURVATURES[1:]]


def tangents(c, count=40, dim=7, reach=3.0):
    """Vectors with κ‖v‖ from 0.001 to `reach`."""
    radius = torch.logspace(-3, 0, count).double()[torch.randperm(count), None] * reach
    return normalize(torch.randn(count, dim).double(), dim=-1) * radius / (-c) ** 0.5


def exact_distance(x, w, c):
    with mpmath.workdps(80):
        x, w, kappa = mpmath.matrix(x.tolist()), mpmath.matrix(w.tolist()), mpmath.sqrt(-c)
        a, b = 2 * kappa * mpmath.norm(x), 2 * kappa * mpmath.norm(w)
        versine = 1 - (x.T * w)[0] / (mpmath.norm(x) * mpmath.norm(w)) if a and b else 0
        t = 2 * mpmath.sinh((a - b) / 2) ** 2 + mpmath.sinh(a) * mpmath.sinh(b) * versine
        return float(mpmath.acosh(1 + t) / kappa)


@pytest.mark.parametrize("c", GEOOPT_CURVATURES)
def test_maps_agree_with_geoopt(c):
    k, u, v = torch.tensor(c, dtype=torch.float64), tangents(c), tangents(c)
    x, y = ball.expmap0(u, k=k), ball.expmap0(v, k=k)
    short = ball.parallel_transport0(x, v, k=k)
    for ours, theirs in [
        (geometry.expmap0(u, c), x),
        (geometry.logmap0(x, c), ball.logmap0(x, k=k)),
        (geometry.mobius_add(x, y, c), ball.mobius_add(x, y, k=k, dim=-1)),
        (geometry.expmap(x, short / 2, c), ball.expmap(x, short / 2, k=k)),
        (geometry.logmap(x, y, c), ball.logmap(x, y, k=k)),
        (geometry.transport(x, y, short, c), ball.parallel_transport(x, y, short, k=k)),
        (geometry.distance(u, v, c), ball.dist(x, y, k=k)),
        (geometry.pairwise_distance(u, v, c), ball.dist(x[:, None], y[None], k=k)),
    ]:
        assert_close(ours, theirs, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("c", GEOOPT_CURVATURES)
def test_hyperboloid_coordinates_agree_with_geoopt(c):
    k, u, v = torch.tensor(c, dtype=torch.float64), tangents(c, reach=2), tangents(c, reach=2)
    kappa, x, y = (-k).sqrt(), ball.expmap0(u, k=k), ball.expmap0(v, k=k)
    moved = ball.logmap0(ball.mobius_add(x, y, k=k), k=k)
    assert_close(_hyperboloid.translate(u, v, kappa), moved, rtol=1e-5, atol=1e-9)
    distances = ball.dist(x[:, None], y[None], k=k)
    assert_close(_hyperboloid.gram_distance(u, v, kappa), distances, rtol=1e-5, atol=1e-9)
    _, norm2 = _hyperboloid.seen_from(*(_hyperboloid.lift(t, kappa) for t in (u, v)), kappa)
    assert_close((2 * kappa * norm2.sqrt()).asinh() / kappa, distances, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("c", CURVATURES)
def test_distances_agree_with_mpmath_out_to_norm_1e4(c, dtype, rtol):
    norms = torch.tensor([0, 1e-4, 0.3, 2, 4, 8.5, 9.5, 40, 1e4])[:, None]
    x = normalize(torch.randn(len(norms), 5), dim=-1) * norms
    close_by = [x + step * norms * torch.randn_like(x) for step in (1e-5, 1e-3, 0.1)]
    x, w = x.to(dtype), torch.cat([-x.roll(1, 0), *close_by]).to(dtype)
    exact = torch.tensor([[exact_distance(a, b, c) for b in w] for a in x], dtype=dtype)
    assert_close(geometry.pairwise_distance(x, w, c), exact, rtol=rtol, atol=1e-9)
    assert_close(geometry.distance(x[:, None], w, c), exact, rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("name", ["sinh", "asinh", "tanh", "atanh"])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float64, 1e-8), (torch.float32, 2e-3)])
def test_ratios_and_their_slopes_agree_with_mpmath(name, dtype, rtol):
    def exact(z2):
        return getattr(mpmath, name)(mpmath.sqrt(z2)) / mpmath.sqrt(z2)

    z2 = torch.tensor([1e-12, 1e-6, 9.9e-4, 1.1e-3, 0.02, 0.2, 0.9], dtype=dtype).requires_grad_()
    value = getattr(_numerics, name + "c")(z2)
    (slope,) = torch.autograd.grad(value.sum(), z2)
    with mpmath.workdps(50):
        values, slopes = (
            torch.tensor([float(mpmath.diff(exact, z, n)) for z in z2.tolist()], dtype=dtype)
            for n in (0, 1)
        )
    assert_close(value, values, rtol=rtol * 2e-4, atol=0)
    assert_close(slope, slopes, rtol=rtol, atol=0)


def test_nearly_flat_space_is_euclidean():
    x, w = torch.randn(6, 9), torch.randn(4, 9)
    assert_close(geometry.pairwise_distance(x, w, -1e-8), 2 * torch.cdist(x, w))


@pytest.mark.parametrize("c", [-0.01, -1.0])
def test_float32_gradients_agree_with_geoopt_at_near_pairs_too(c):
    x = tangents(c, 12, reach=2).float()
    w = torch.cat([x * (1 + 1e-3 * torch.randn_like(x)), tangents(c, 5, reach=2).float()])
    ours = [t.requires_grad_() for t in (x, w, torch.tensor(c))]
    u, v, k = theirs = [t.detach().double().requires_grad_() for t in ours]
    incoming = torch.rand(12, 17)
    geometry.pairwise_distance(*ours).backward(incoming)
    ball.dist(ball.expmap0(u, k=k)[:, None], ball.expmap0(v, k=k), k=k).backward(incoming.double())
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a.grad, b.grad.float(), rtol=1e-3, atol=1e-3)
