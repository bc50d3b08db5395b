"""Each task's default goes from statistics through the ODEs to the loss, and into the ball."""

import pytest
import torch
from torch import nn

from hdfa_plugins import HDFA, Settings
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.classifier.hdfa import snapshot_of
from hdfa_plugins.core import inner_loop, odes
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
def test_the_odes_shape_what_is_augmented(task, monkeypatch):
    def augmented(**changes):
        """The first distributions that the loss is given, and whether an ODE was solved before."""
        seen, solved = [], []
        monkeypatch.setattr(odes, "runge_kutta", lambda *a: solved.append(1) or solve(*a))
        monkeypatch.setattr(
            inner_loop, "_descend", lambda *a: seen.append((a[2].real, bool(solved))) or descend(*a)
        )
        with use_backend("torch") as ran:
            TASKS[task](**changes)
        assert {"inner_step", "translate", "pairwise_distance"} <= ran.keys()
        return seen[0]

    solve, descend = odes.runge_kutta, inner_loop._descend
    (on, solved), (off, unsolved) = augmented(), augmented(flows=False)
    assert solved and not unsolved
    assert (on.prototype - off.prototype).norm() > 1e-3 * off.prototype.norm()
    assert (on.variance() - off.variance()).norm() > 0.02 * off.variance().norm()


def test_the_loss_the_logits_and_the_samples_read_one_distribution():
    x, y = torch.randn(200, 60) @ torch.randn(60, 60), torch.arange(200) % 40
    model = snapshot_of(fitted := HDFA().fit(x, y)).model
    moments = model.moments()
    distributions = model.estimator(moments)
    real, density = distributions.real, distributions.density
    torch.testing.assert_close(
        real.prototype[0] / distributions.gain[0],
        (density.centre + density.mean / density.classes.whiten)[0],
    )
    whiten, downdate = density.classes.whiten, density.classes.downdate[0]
    precision = whiten.mT * (torch.eye(60) - downdate.mT @ downdate) * whiten
    covariance = real.diagonal[0].diag() + real.factor[0].mT @ real.factor[0]
    product = covariance @ precision
    torch.testing.assert_close(product / product[0, 0], torch.eye(60), atol=0.02, rtol=0)
    drawn = model.standardise(model.embed(torch.from_numpy(fitted.sample(4000)[0][:4000])))
    expected = covariance / (distributions.gain[0] ** 2 * distributions.strength[0])
    assert ((drawn @ moments.basis).T.cov() - expected).norm() < 0.15 * expected.norm()
