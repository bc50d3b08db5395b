"""The first stage of every estimate: the task's flow, and what the later flows are told."""

from typing import NamedTuple

from torch import Tensor

from hdfa_plugins.core.estimators.cues import class_cues, task_cues
from hdfa_plugins.core.estimators.flows import SharedFlows, State
from hdfa_plugins.core.estimators.layout import Layout, Spread
from hdfa_plugins.core.moments import Moments


class Survey(NamedTuple):
    """What is known of a task before any weight is fitted."""

    spread: Spread
    state: State  # of the task's flow
    layout: Layout
    cues: dict[str, Tensor]


def survey(flows: SharedFlows, moments: Moments, *, on: bool, augmented: bool) -> Survey:
    """Without `on`, no flow moves."""
    cues = task_cues(moments, spread := Spread.of(moments), augmented)
    state = flows.task(cues, None, on, augmented)
    layout = Layout.of(moments, spread, state)
    return Survey(spread, state, layout, cues | class_cues(moments.count, layout))
