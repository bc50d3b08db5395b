"""Each task's default goes from statistics through the flows to the loss, and into the ball."""

import pytest
import torch
from torch import nn

from hdfa_plugins import HDFA, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.core.estimators import flows
from hdfa_plugins.core.losses import Geodesic
from hdfa_plugins.episodic.zero_shot import zero_shot_settings
from hdfa_plugins.geometry import use_backend
from hdfa_plugins.learn2learn import (
    FewShotLearner,
    FewShotTasks,
    OpenSetTasks,
    ZeroShotLearner,
    ZeroShotTasks,
)
from tests.avalanche.support import DIM, blobs, classic, naive
from tests.learn2learn.support import ATTRIBUTES, three


def classifier(**changes):
    x, y = blobs(per_class=4).tensors
    HDFA(**changes).fit(x, y).module()(x)


def plugin(**changes):
    torch.manual_seed(0)
    naive(nn.Linear(DIM, 10), own := HDFAPlugin(**changes)).train(classic(per_class=4).train_stream)
    own.predictor()(torch.zeros(1, DIM))


def episodes(wrapper, learner, preset, given):
    def run(**changes):
        train, validation, test = three(wrapper, given, episodes=4)
        learner(settings=preset(**changes) if changes else None).fit(train, validation).evaluate(
            test
        )

    return run


TASKS = {
    "classifier": classifier,
    "plugin": plugin,
    "few-shot": episodes(FewShotTasks, FewShotLearner, Settings.episodic, 2),
    "open-set": episodes(OpenSetTasks, FewShotLearner, Settings.episodic, 2),
    "zero-shot": episodes(ZeroShotTasks, ZeroShotLearner, zero_shot_settings, ATTRIBUTES),
}


@pytest.mark.parametrize("task", TASKS)
def test_the_flows_shape_what_is_augmented(task, monkeypatch):
    def augmented(**changes):
        """The first distributions that the loss is given, and whether an ODE was solved before."""
        seen, solved = [], []
        monkeypatch.setattr(flows, "three_eighths_rule", lambda *a: solved.append(1) or solve(*a))
        monkeypatch.setattr(
            Geodesic, "written_out", lambda c, *a: seen.append((c, bool(solved))) or bind(c, *a)
        )
        with use_backend("torch") as ran:
            TASKS[task](**changes)
        assert {"inner_step", "translate", "pairwise_distance"} <= ran.keys()
        return seen[0]

    solve, bind = flows.three_eighths_rule, Geodesic.written_out
    (on, solved), (off, unsolved) = augmented(), augmented(flows=False)
    assert solved and not unsolved
    assert (on.prototype - off.prototype).norm() > 1e-3 * off.prototype.norm()
    assert (on.variance() - off.variance()).norm() > 0.02 * off.variance().norm()
