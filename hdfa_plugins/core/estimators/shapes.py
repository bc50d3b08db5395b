"""The distributions that are augmented, by the state that the flow `shapes` reaches."""

import torch

from hdfa_plugins.core.embedding import bound_gain
from hdfa_plugins.core.estimator import Start
from hdfa_plugins.core.estimators.flows import SharedFlows
from hdfa_plugins.core.estimators.survey import survey
from hdfa_plugins.core.moments import Moments
from hdfa_plugins.geometry.numerics import square_sum


def start(flows: SharedFlows, moments: Moments, *, on: bool, augmented: bool) -> Start:
    """Without `on`, they are the statistical estimates.

    Bounding scales a class's samples about as it does one of their typical norm.
    """
    spread, _, layout, cues = found = survey(flows, moments, on=on, augmented=augmented)
    predicted = 0 * moments.count if moments.predicted is None else moments.predicted
    cues = cues | {"predicted": predicted, "any_predicted": predicted.amax(-2, keepdim=True)}
    state = flows.shapes(cues, layout.neighbours, on, augmented)
    mean = moments.mean + (layout.moved(state, moments.count) - layout.means) / layout.gain
    # A tilt moves variance between the long and the short axes.
    variance = spread.within.sum(-1, keepdim=True)
    tilt = (spread.within / spread.level + 1e-3) ** (state["tilt"] / 8)
    tilt = tilt * variance / (tilt * spread.within).sum(-1, keepdim=True)
    shared, own, floor = (torch.exp(state[name] / 2) for name in ("shared", "own", "floor"))
    gain = bound_gain(square_sum(mean) + variance, 1.0)
    in_ball = moments._replace(mean=mean * gain, spectrum=spread.within)
    return Start(in_ball, gain, (shared * tilt, own, floor**2), found)
