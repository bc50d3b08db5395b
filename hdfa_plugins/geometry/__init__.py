"""The Poincaré ball of curvature c < 0.

Features are tangent vectors at the origin, and `pairwise_distance` and `distance` take them as
they are: that stays exact where ball points would round to the boundary. `ball_distance` takes
ball points, as the maps do where their names say so. Everything broadcasts over leading
dimensions, accepts a learnable `c`, is twice differentiable, and computes in at least float32,
under autocast too. `c` may also be geoopt's `PoincareBall`, whose own attribute `c` has the
opposite sign. `use_backend` chooses between PyTorch and the Triton kernels.

In float32 our points reach to within 5e-7 of the boundary, where geoopt stops at 4e-3 and would
move them inward. So use float64 to pass far points between the two. `pairwise_distance`
synchronises with a GPU once, to measure nearly equal points again.
"""

from hdfa_plugins.geometry.distances import ball_distance, distance, pairwise_distance
from hdfa_plugins.geometry.kernels import use_backend
from hdfa_plugins.geometry.maps import expmap, expmap0, logmap, logmap0, mobius_add, transport

__all__ = [
    "ball_distance",
    "distance",
    "expmap",
    "expmap0",
    "logmap",
    "logmap0",
    "mobius_add",
    "pairwise_distance",
    "transport",
    "use_backend",
]
