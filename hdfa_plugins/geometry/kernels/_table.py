"""Every Triton operation, by the name that it is dispatched under."""

from functools import partial
from typing import Any

import triton

from hdfa_plugins.geometry.kernels import (
    HandWritten,
    _distance,
    _losses,
    _maps,
    _ode,
    _readout,
    _step,
)

INTERPRETED: bool = triton.knobs.runtime.interpret


def _variant(forward: Any, backward: Any, **constants: bool) -> HandWritten:
    return HandWritten(*(partial(f, **constants) for f in (forward, backward)))


OPERATIONS = {
    "pairwise_distance": HandWritten(_distance.forward, _distance.backward),
    "expmap0": _variant(_maps.radial_forward, _maps.radial_backward, inverse=False),
    "logmap0": _variant(_maps.radial_forward, _maps.radial_backward, inverse=True),
    "lift": HandWritten(_maps.lift_forward, _maps.lift_backward),
    "mobius_add": _variant(_maps.sum_forward, _maps.sum_backward, tangent=False),
    "translate": _variant(_maps.sum_forward, _maps.sum_backward, tangent=True),
    "geodesic_loss": _variant(_losses.forward, _losses.backward, geodesic=True),
    "paper_loss": _variant(_losses.forward, _losses.backward, geodesic=False),
    "riemannian_gradient": HandWritten(_step.riemannian_gradient),
    "inner_step": HandWritten(_step.step),
    "energies": HandWritten(_readout.energies),
    "ode_step": HandWritten(_ode.forward, _ode.backward, _ode.takes),
}
