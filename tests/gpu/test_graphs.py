"""Replayed work gives the eager results: on a GPU, and under a recorder of operations on a CPU."""

import copy

import pytest
import torch
from torch.testing import assert_close

from benchmarks.cost import jobs
from hdfa_plugins import HDFA, HyperbolicClassifier, Settings
from hdfa_plugins._support import graph_cache
from hdfa_plugins.avalanche import HDFAPlugin
from hdfa_plugins.learn2learn import FewShotLearner, HDFAHead, OpenSetTasks
from tests.avalanche.support import classic, mlp, naive
from tests.learn2learn.support import three
from tests.support import recorded_graphs

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
pytestmark = pytest.mark.filterwarnings("error:HDFA could not capture")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Also fails a test in which nothing was replayed."""
    if request.param == "cpu":
        recorded_graphs.install(monkeypatch)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    yield request.param
    graph_cache._cache.cache_clear()
    assert replays


def episodes(device, count=7):
    return [torch.randn(10, 12, device=device, requires_grad=True) for _ in range(count)]


def loss_of(head, x, labels=(0, 1, 2, 0, 1, 2)):
    head.fit_(x[:6], labels)
    return head(x[6:]).log_softmax(-1)[:, 0].sum()


@pytest.mark.parametrize("changes", [{}, {"transductive": True, "pairs": 2}], ids=str)
def test_episodes_that_wait_for_one_backward_pass_keep_their_own_gradients(changes, device):
    xs, found = episodes(device), []
    for graph in (True, False):
        head = HDFAHead(cuda_graph=graph, **changes)
        losses = torch.stack([loss_of(head, x) for x in xs])
        found.append((losses, torch.autograd.grad(losses.sum(), xs)))
    assert_close(*found, **CLOSE)


def test_second_derivatives_unequal_shots_and_another_heads_weights(device):
    head, xs = HDFAHead(cuda_graph=True), episodes(device)
    for x in xs:
        loss_of(head, x, [0, 0, 0, 1, 1, 2])
    other, found = copy.deepcopy(head), []
    other.core.estimator.odes.classes.start.add_(0.5)
    eager = HDFAHead(cuda_graph=False).to(device)
    loss_of(eager, xs[0])
    eager.load_state_dict(other.state_dict())
    for own in (other, eager, head):
        loss = loss_of(own, xs[0], [0, 1, 1, 1, 2, 2])
        (gradient,) = torch.autograd.grad(loss, xs[0], create_graph=True)
        found.append((loss, torch.autograd.grad(gradient.square().sum(), xs[0])))
    assert_close(found[0], found[1], **CLOSE)
    assert (found[0][0] - found[2][0]).abs() > 1e-2


def test_the_inner_loops_of_fits_of_one_shape(device):
    for _ in range(5):
        x, y = torch.randn(48, 6, device=device), torch.arange(48) % 12
        graphed, eager = (HDFA(inner_steps=2, cuda_graph=own).fit(x, y) for own in (True, False))
        assert_close(graphed.predict_proba(x), eager.predict_proba(x), **CLOSE)


def test_a_meta_training_step_of_the_default_engine(device):
    found = []
    for graph in (True, False):
        torch.manual_seed(0)
        step = jobs.meta_step(device, cuda_graph=graph)
        found.append([step() for _ in range(5)][-1])
    assert_close(*found, **CLOSE)


@pytest.mark.parametrize("preset", [Settings.episodic, Settings.paper_open_set])
def test_a_learners_meta_training(preset, device, monkeypatch):
    monkeypatch.setattr("hdfa_plugins.learn2learn._few_shot.VALIDATION_EPISODES", 4)
    losses = []
    for graph in (True, False):
        settings = preset(meta_steps=5, meta_batch=1, inner_steps=1, cuda_graph=graph)
        learner = FewShotLearner(settings=settings, device=device)
        losses.append(learner.fit(*three(OpenSetTasks, 2, episodes=4)[:2]).history.losses[:4])
    assert_close(*losses, **CLOSE)


@pytest.mark.parametrize("preset", [Settings, Settings.paper])
def test_a_classifiers_meta_training(preset, device, monkeypatch):
    monkeypatch.setattr("hdfa_plugins.core.meta_training._CHECKS", 1)
    x, y = torch.randn(80, 6, device=device), torch.arange(80) % 10
    settings = (preset(meta_steps=5, inner_steps=1, cuda_graph=own) for own in (True, False))
    assert_close(*(HDFA(own).fit(x, y).predict_proba(x) for own in settings), **CLOSE)


@pytest.mark.parametrize("paper", [False, True])
def test_the_plugins_loss_terms(paper, device, monkeypatch):
    if device == "cpu":  # Only the steps are captured, and the fits between them stay as they are.
        monkeypatch.setattr("hdfa_plugins.core.inner_loop.replayed", lambda _, f, *given: f(*given))
    weights = []
    for graph in (True, False):
        torch.manual_seed(0)
        preset = Settings.paper(meta_steps=0, inner_steps=2) if paper else Settings(inner_steps=2)
        model = mlp(HyperbolicClassifier(16) if paper else None)
        plugin = HDFAPlugin(preset, cuda_graph=graph)
        naive(model, plugin, device=device, train_epochs=6).train(classic().train_stream[:2])
        weights.append(list(model.parameters()))
    assert_close(*weights, **CLOSE)
