import pytest
import torch
from sklearn.kernel_ridge import KernelRidge

from hdfa_plugins.episodic.attributes import (
    AttributeRegression,
    Samples,
    class_accuracies,
    regress,
)
from hdfa_plugins.episodic.zero_shot import AttributeLearner, zero_shot_settings


def test_the_regression_and_its_leave_one_out_errors_agree_with_scikit_learn():
    attributes, means = torch.rand(12, 5).double(), torch.randn(9, 4).double()
    predict, leave_out = regress(attributes[:9], attributes[9:], 0.3, 0.5)
    centred = attributes.sqrt() - attributes[:9].sqrt().mean(0)
    x = centred / centred[:9].square().sum(1).mean().sqrt()
    reference = KernelRidge(alpha=0.3, kernel="poly", degree=1, gamma=1, coef0=1)
    assert (predict @ means).numpy() == pytest.approx(reference.fit(x[:9], means).predict(x[9:]))
    error = means[0].numpy() - reference.fit(x[1:9], means[1:]).predict(x[:1])[0]
    assert (leave_out @ means)[0].numpy() == pytest.approx(error)


def test_accuracies_are_by_class_and_the_penalty_moves_them():
    logits = torch.tensor([[3.0, 0, 1], [1.5, 1, 0], [0, 1, 0], [0, 0, 1], [0, 1, 0]])
    rows = torch.tensor([0, 1, 1, 1, 2])
    scores = class_accuracies(logits, rows, 1, torch.tensor([[0.0], [1.0], [3.0]]))
    assert scores.t1.tolist() == pytest.approx([2 / 3, 0])
    assert scores.unseen[:, 0].tolist() == pytest.approx([1 / 3, 2 / 3, 2 / 3])
    assert scores.harmonic().tolist() == pytest.approx([2 / 7, 1 / 2, 0])


def classes(count, mixing):
    """Attributes decide half of the axes; on the others a class's mean is a large surprise."""
    attributes, rows = torch.randn(count, 4), torch.arange(count).repeat_interleave(15)
    means = torch.cat([attributes @ mixing, 3 * torch.randn(count, 8)], 1)
    return Samples(means[rows] + 0.5 * torch.randn(len(rows), 16), rows, attributes)


@torch.no_grad()
def test_damping_what_attributes_cannot_predict_beats_whitening():
    mixing = torch.randn(4, 8) / 2
    train, val, test = (classes(count, mixing) for count in (40, 15, 30))
    t1 = []
    for model in (AttributeRegression(16, True), AttributeLearner(16, zero_shot_settings())):
        model.choose(model.fit_most(train), val)
        logits = model(test.features, test.attributes)
        t1.append(class_accuracies(logits, test.rows + 40, 40).t1.mean())
    assert t1[1] > t1[0] + 0.1


def test_a_held_out_classs_mean_does_not_reach_the_loss():
    train = classes(12, torch.randn(4, 8))
    model = AttributeLearner(16, zero_shot_settings())
    model.fit(train)
    episode = train.features[:30], train.rows[:30], torch.tensor([0, 1])
    before = model.loss(*episode)
    model.metric.class_means[:2] += 1
    assert model.loss(*episode) == before
    model.metric.class_means[2] += 1
    assert model.loss(*episode) != before
