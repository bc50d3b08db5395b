"""The threshold for any ways and shots, and queries that inform each other."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from hdfa_plugins.learn2learn import (
    FewShotLearner,
    FewShotTasks,
    HDFAHead,
    OpenSetTasks,
    ZeroShotLearner,
)

Y = torch.arange(120).repeat_interleave(40)
_generator = torch.Generator().manual_seed(0)
X = 0.7 * torch.randn(120, 32, generator=_generator)[Y] + torch.randn(
    4800, 32, generator=_generator
)
PARTS = [Subset(TensorDataset(X, Y), range(start, start + 1600)) for start in (0, 1600, 3200)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    train, validation = (OpenSetTasks(part, 5, queries=5, episodes=80) for part in PARTS[:2])
    path = tmp_path_factory.mktemp("learner") / "learner.safetensors"
    FewShotLearner().fit(train, validation).save(path)
    return path


@pytest.mark.parametrize(
    "shots", [[1, 1, 1, 1, 5], [1] * 5, [1, 1], [20, 20, 20], [2] * 30, [1, 25, 25, 3]], ids=str
)
def test_the_rate_of_rejections_holds_for_any_support(saved, shots):
    learner, random, rates = FewShotLearner.load(saved), np.random.default_rng(0), []
    labels = np.repeat(range(len(shots)), shots)
    for _ in range(200 // len(shots)):
        rows = [40 * k + random.permutation(40) for k in 80 + random.permutation(40)[: len(shots)]]
        support = np.concatenate([own[:n] for own, n in zip(rows, shots, strict=True)])
        query = np.concatenate([own[-10:] for own in rows])
        rates.append(learner.predict(X[support], labels, X[query]).rejected.float().mean())
    assert 0.02 < torch.stack(rates).mean() < 0.1


@pytest.mark.parametrize(
    ("kind", "skew", "gain"), [(FewShotTasks, None, 4), (FewShotTasks, 2, 3), (OpenSetTasks, 2, 0)]
)
def test_queries_that_inform_each_other_gain(saved, kind, skew, gain):
    tasks = kind(PARTS[2], episodes=60, skew=skew)
    alone, together = (
        FewShotLearner.load(saved, transductive=t).evaluate(tasks) for t in (False, True)
    )
    assert together.difference(alone).mean > gain
    assert torch.equal(together.unknown_scores, alone.unknown_scores)


def test_a_transductive_head_takes_unequal_shots_and_any_number_of_queries():
    rows, query = [0, 1, 2, 40, 80, 81], X[[*range(10, 30), *range(50, 70)]].requires_grad_()
    head = HDFAHead(X[rows], Y[rows], transductive=True)
    assert head(query[:0]).shape == (0, 3) and head(query[:1]).isfinite().all()
    (gradient,) = torch.autograd.grad(head(query)[0, 0], query)
    assert gradient.isfinite().all() and gradient[1:].any()
    order = torch.randperm(40)
    torch.testing.assert_close(head(query[order]), head(query)[order], atol=1e-4, rtol=0)


def test_settings_that_cannot_act_are_refused(saved):
    with pytest.raises(ValueError, match="only in few-shot"):
        ZeroShotLearner(transductive=True)
    with pytest.raises(ValueError, match="keeps its own curvature"):
        FewShotLearner.load(saved, curvature=-1.0)
    for kind in (FewShotLearner, ZeroShotLearner, HDFAHead):
        assert kind(curvature=-0.3).settings.curvature == -0.3
        with pytest.raises(ValueError, match="no use for the setting exemplars"):
            kind(exemplars=3)
    with pytest.raises(ValueError, match="cannot meta-train"):
        HDFAHead(meta_steps=3)


def test_skewed_queries_are_uneven_and_never_of_the_support():
    tasks, counts = OpenSetTasks(PARTS[0], 2, queries=3, episodes=60, skew=2), []
    for episode in tasks:
        assert torch.cdist(episode.support, episode.query).min() > 0.1
        assert episode.is_unknown.sum() == 15 and len(episode.query.unique(dim=0)) == 30
        nearest = torch.cdist(episode.query, X).argmin(1)
        assert Y[nearest].tolist() == episode.query_classes.tolist()
        counts.append(episode.query_labels[~episode.is_unknown].bincount(minlength=5))
    # A Dirichlet-multinomial's variance is n p (1 − p) (n + Σα) / (1 + Σα).
    assert torch.cat(counts).float().var() == pytest.approx(15 * 0.16 * 25 / 11, rel=0.25)
    with pytest.raises(ValueError, match="above zero"):
        FewShotTasks(PARTS[0], skew=0)


def test_evaluations_of_other_data_or_shots_do_not_pair(saved):
    learner, other = FewShotLearner.load(saved), TensorDataset(-X[3200:], Y[3200:])
    first, same, *others = (
        learner.evaluate(FewShotTasks(data, shots, episodes=4))
        for data, shots in ((PARTS[2], 1), (PARTS[2], 1), (PARTS[2], 2), (other, 1))
    )
    assert first.difference(same).mean == 0
    for evaluation in others:
        with pytest.raises(ValueError, match="same episodes"):
            first.difference(evaluation)
