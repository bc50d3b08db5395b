"""The heads of the baselines on a frozen network, against their definitions."""

import pytest
import torch
from sklearn.linear_model import Ridge
from torch.nn.functional import normalize, one_hot

from hdfa_plugins.experiments.incremental.baselines import (
    CalibratedMeans,
    ClassMoments,
    GaussianClassifier,
    NearestMean,
    RandomRidge,
    RowwiseFeCAM,
)
from hdfa_plugins.experiments.incremental.slca import align


def test_ridge_in_steps_equals_ridge_on_all_data():
    x, y = torch.randn(60, 5), torch.arange(60) // 15
    head = RandomRidge(5, 4, ridge=0.1, balance=0.0, width=32)
    head.learn(x[:30], y[:30])
    assert (head(x).argmax(1) < 2).all()
    head.learn(x[30:], y[30:])
    hidden = (x @ head.projection).relu()
    joint = Ridge(0.1 * float(hidden.square().sum(0).mean()), fit_intercept=False).fit(
        hidden, one_hot(y)
    )
    torch.testing.assert_close(head.weight, torch.tensor(joint.coef_.T).float(), atol=1e-4, rtol=0)


def test_ranpac_chooses_more_ridge_for_noisier_labels():
    def chosen(signal):
        head, y = RandomRidge(5, 4, ridge=None, balance=1.0), torch.arange(200) % 4
        head.learn(torch.randn(200, 5) + signal * one_hot(y, 5), y)
        return head.ridge

    assert chosen(0.0) > chosen(20.0)


def test_ranpac_chooses_its_ridge_again_in_each_experience():
    head, y = RandomRidge(5, 4, ridge=None, balance=1.0), torch.arange(200) % 2
    head.learn(torch.randn(200, 5) + 3 * one_hot(y, 5), y)
    first = head.ridge
    head.learn(3 * torch.randn(200, 5), y + 2)
    assert head.ridge > 2 * first


def test_teen_moves_a_mean_as_far_toward_several_base_classes_as_toward_one():
    head = CalibratedMeans(3, 3, own=0.5, sharpness=1.0)
    head.learn(torch.eye(3)[:2], torch.arange(2))
    head.learn(torch.eye(3)[2:], torch.tensor([2]))
    torch.testing.assert_close(head.means[2], torch.tensor([0.5, 0.5, 0.5**0.5]))


def test_teen_draws_a_new_mean_toward_the_base_class_it_resembles():
    head, new = (
        CalibratedMeans(3, 3, own=0.5, sharpness=100.0),
        normalize(torch.tensor([[1.0, 0.2, 1.0]])),
    )
    head.learn(torch.eye(3)[:2], torch.arange(2))
    head.learn(new, torch.tensor([2]))
    torch.testing.assert_close(
        head.means, normalize(torch.cat([torch.eye(3)[:2], new + torch.eye(3)[0]]))
    )


@pytest.mark.parametrize(
    "make",
    [
        NearestMean,
        lambda: RowwiseFeCAM(tukey=False),
        lambda: GaussianClassifier(4),
        lambda: CalibratedMeans(5, 4, 0.7, 16.0),
    ],
    ids=["ncm", "fecam", "gaussian", "teen"],
)
def test_a_class_that_comes_in_two_parts_is_learned_as_from_one(make):
    x, y = torch.randn(80, 5), torch.arange(80) // 20
    parts, whole = make(), make()
    for head, later in ((whole, [range(40, 80)]), (parts, [range(40, 78), range(78, 80)])):
        for rows in map(list, [range(40), *later]):
            head.learn(x[rows], y[rows])
    torch.testing.assert_close(parts(x), whole(x), atol=1e-4, rtol=1e-4)


def test_alignment_teaches_a_head_the_classes_that_it_has_forgotten():
    labels, moments, head = torch.arange(6).repeat(40), ClassMoments(), torch.nn.Linear(8, 7)
    x = 3 * torch.randn(6, 8)[labels] + 0.5 * torch.randn(240, 8)
    moments.add(x, labels)
    assert (head(x).argmax(1) == labels).float().mean() < 0.6
    align(head, moments)
    assert (head(x)[:, :6].argmax(1) == labels).float().mean() > 0.95
