import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from sklearn.metrics import roc_auc_score
from torch.nn.functional import normalize

from hdfa_plugins.core.settings import Settings
from hdfa_plugins.episodic.base_classes import BaseMetric, PrototypeCalibration, ascend
from hdfa_plugins.episodic.learner import Batch, EpisodicLearner
from hdfa_plugins.episodic.rejection import Rejector, auroc

ROWS = torch.arange(6).repeat_interleave(20)


def base():
    return torch.randn(6, 10)[ROWS] + torch.randn(120, 10) @ torch.randn(10, 10)


def cosines(x):
    return normalize(x, dim=-1) @ normalize(x, dim=-1).T


def learner(**changes):
    model = EpisodicLearner(10, Settings.episodic(flow_width=8, **changes))
    model.metric.fit(base(), ROWS)
    return model


def batch(scale=1.0):
    labels = torch.tensor([0, 1, 2, -1, -1]).expand(2, -1)
    kept = torch.rand(2, 6) > 0.3
    return Batch(scale * torch.randn(2, 3, 2, 10), scale * torch.randn(2, 5, 10), labels, kept)


def test_without_a_boost_the_metric_is_shrunken_whitening():
    metric, features = BaseMetric(10), base()
    metric.fit(features, ROWS)
    metric.adjust(2.0, 0.0)
    x = metric.transform(features).numpy()
    within = np.mean([np.cov(x[row == ROWS].T) for row in range(6)], 0)
    whiten = fractional_matrix_power(within + 2 * np.trace(within) / 10 * np.eye(10), -0.5)
    expected = cosines(torch.tensor(x @ whiten).float())
    torch.testing.assert_close(cosines(metric(features)), expected, atol=1e-3, rtol=0)


def test_the_boost_stretches_only_the_span_of_the_kept_means():
    metric, features = BaseMetric(10), base()
    metric.fit(features, ROWS)
    metric.adjust(2.0, 0.0)
    plain, direction = normalize(metric(features)), metric.base_directions()[0]
    metric.adjust(2.0, 1.0)
    boosted = normalize(metric(features, kept=torch.arange(6) == 0))
    along = [z @ direction for z in (plain, boosted)]
    across = [
        normalize(z - a[:, None] * direction) for z, a in zip((plain, boosted), along, strict=True)
    ]
    assert (along[1].abs() > along[0].abs()).all()
    torch.testing.assert_close(*across, atol=1e-4, rtol=0)


def test_prototype_calibration_turns_a_mean_toward_the_kept_classes_that_it_resembles():
    calibration, mean, bases = (
        PrototypeCalibration(),
        torch.tensor([[1.2, 0.0, 1.6, 0.0]]),
        torch.eye(4)[[0, 1]],
    )
    one = torch.ones(1, 1)
    torch.testing.assert_close(calibration(mean, one, bases), mean)
    calibration.weight.fill_(0.5)
    for kept, nearer in ((None, 0), (torch.tensor([False, True]), 1)):
        expected = 2 * normalize(mean / 2 + 0.5 * bases[nearer])
        torch.testing.assert_close(calibration(mean, one, bases, kept), expected, atol=0.02, rtol=0)
    torch.testing.assert_close(
        calibration(mean, one, bases, torch.zeros(2, dtype=torch.bool)), mean
    )


def test_prototype_calibration_fades_as_a_class_has_more_samples():
    calibration, mean, bases = PrototypeCalibration(), torch.eye(2)[[0, 0]], torch.eye(2)[[1]]
    calibration.weight.fill_(0.5)
    calibrated = calibration(mean, torch.tensor([[1.0], [50.0]]), bases)
    torch.testing.assert_close(calibrated[:, 1] / calibrated[:, 0], torch.tensor([0.5, 0.01]))


@torch.no_grad()
def test_prototype_calibration_helps_classes_that_have_relatives_among_the_base_classes():
    families, rows = torch.randn(20, 64), torch.arange(40).repeat(30)
    relatives = families.repeat(2, 1) + 0.4 * torch.randn(40, 64)
    model = EpisodicLearner(64, Settings.episodic())
    model.metric.fit(relatives[rows] + 2 * torch.randn(1200, 64), rows)
    means = families[torch.rand(200, 20).argsort()[:, :5]] + 0.4 * torch.randn(200, 5, 64)
    x = means[:, :, None] + 2 * torch.randn(200, 5, 4, 64)
    labels = torch.arange(5).repeat_interleave(3).expand(200, -1)
    episodes = [Batch(x[:, :, :1], x[:, :, 1:].flatten(1, 2), labels)]
    model.choose_metric(episodes, boost=True)
    calibrated = model.validate(episodes)
    model.prototype_calibration.weight.zero_()
    assert calibrated > model.validate(episodes) + 0.02


def test_features_of_norm_4_and_8_keep_different_radii():
    near, far = BaseMetric(3)(torch.tensor([[4.0, 0, 0], [8.0, 0, 0]])).norm(dim=-1)
    assert near < far - 1e-4


def test_ascend_returns_to_a_grid_that_it_has_left():
    grid = range(5)
    assert ascend(lambda a, b: 3 * b - (a - b) ** 2, grid, grid) == (4, 4)


def test_auroc_agrees_with_scikit_learn_on_ties():
    score, unknown = torch.randint(5, (3, 40)).float(), torch.rand(3, 40) > 0.6
    expected = [roc_auc_score(u, s) for u, s in zip(unknown, score, strict=True)]
    assert auroc(score, unknown).tolist() == pytest.approx(expected)


def test_the_rejector_learns_which_ood_feature_tells_unknown_queries_apart():
    unknown, rejector = torch.rand(40, 30) > 0.5, Rejector()
    features = torch.randn(40, 30, len(rejector.weights)) / 20
    features[..., 3] -= 0.1 * unknown
    assert auroc(rejector(features), unknown).mean() < 0.6
    rejector.fit([features], [unknown], 0.1)
    assert auroc(rejector(features), unknown).mean() > 0.88
    assert (rejector(features)[~unknown] > rejector.threshold).float().mean() == pytest.approx(
        0.1, abs=0.01
    )


@pytest.mark.parametrize("loss", ["geodesic", "paper", "sampled"])
def test_the_loss_reaches_all_six_odes_from_long_features_at_curvature_one(loss):
    model = learner(loss=loss, curvature=-1.0, hierarchy_weight=0.0, estimator="local", pairs=10)
    model.loss(batch(scale=10.0)).backward()
    writes = [p.grad for name, p in model.named_parameters() if name.endswith("write.weight")]
    assert len(writes) == 6
    assert all(0 < gradient.abs().sum() < torch.inf for gradient in writes)


@torch.no_grad()
def test_batching_and_padding_change_nothing():
    model, (support, query, *_) = learner(), batch()
    padded = torch.cat([support[1], 9 * torch.randn(3, 1, 10)], 1)
    alone = model.score(model.fit(padded, (torch.arange(3) < 2).expand(3, 3)), query[1])
    for together, single in zip(model(support, query), alone, strict=True):
        torch.testing.assert_close(together[1], single, atol=5e-3, rtol=0)
