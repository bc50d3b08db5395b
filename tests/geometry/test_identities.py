"""Identities of the ball, on inputs that Hypothesis chooses."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hdfa_plugins.geometry import (
    distance,
    expmap,
    expmap0,
    logmap,
    logmap0,
    mobius_add,
    pairwise_distance,
    transport,
)

vectors = st.tuples(*[st.floats(-1, 1)] * 3).map(lambda v: torch.tensor(v, dtype=torch.float64))
curvatures = st.floats(-3, -1e-8)


def for_any_triple(test):
    checked = given(vectors, vectors, vectors, curvatures)(test)
    return settings(max_examples=40, deadline=None, derandomize=True, database=None)(checked)


def assert_close(a, b):
    torch.testing.assert_close(a, b, rtol=1e-6, atol=1e-7)


@for_any_triple
def test_logarithms_undo_exponentials(u, v, w, c):
    x, y = expmap0(u, c), expmap0(v, c)
    assert_close(logmap0(expmap0(w, c), c), w)
    assert_close(expmap(x, logmap(x, y, c), c), y)


@for_any_triple
def test_mobius_addition_cancels_on_the_left_and_keeps_distances(u, v, w, c):
    x, y, z = (expmap0(t, c) for t in (u, v, w))
    assert_close(mobius_add(-x, mobius_add(x, y, c), c), y)
    assert_close(distance(*(logmap0(mobius_add(x, t, c), c) for t in (y, z)), c), distance(v, w, c))


@for_any_triple
def test_transport_keeps_lengths_and_the_direction_of_its_geodesic(u, v, w, c):
    x, y = expmap0(u, c), expmap0(v, c)
    assert_close(transport(x, y, w, c).norm() / (1 + c * y @ y), w.norm() / (1 + c * x @ x))
    assert_close(transport(x, y, logmap(x, y, c), c), -logmap(y, x, c))


@for_any_triple
def test_distance_is_a_metric(u, v, w, c):
    points = torch.stack([u, v, w])
    d = pairwise_distance(points, points, c)
    assert_close(d, d.mT)
    assert_close(d, distance(points[:, None], points, c))
    assert (d[:, None, :] <= d[:, :, None] + d[None] + 1e-7).all()
