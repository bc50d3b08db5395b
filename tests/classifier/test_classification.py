import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

from hdfa_plugins import WrappedNormal
from hdfa_plugins.classifier.loss import HDFALoss
from hdfa_plugins.geometry import expmap0, logmap0, mobius_add, pairwise_distance

DIM = 24


def batch(count=40, classes=(0, 2, 3)):
    labels = torch.tensor(classes)[torch.randint(len(classes), (count,))]
    return torch.randn(count, DIM) + 3 * torch.eye(DIM)[labels], labels


def random_loss(**options):
    loss = HDFALoss(DIM, 5, **{"synthetic": False, "strength": 1.0} | options)
    for parameter in loss.parameters():
        torch.nn.init.normal_(parameter, std=0.15)
    return loss


@pytest.mark.parametrize("curvature", [-1e-8, -1.0])
@pytest.mark.parametrize("strength", [0.0, 1e-12])
def test_without_strength_it_is_cross_entropy(curvature, strength):
    loss, (features, labels) = random_loss(strength=strength, curvature=curvature), batch()
    features.requires_grad_()
    ours = loss(features, labels)
    plain = cross_entropy(loss.eval().classifier(features), labels)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(value, features)[0] for value in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_it_is_the_log_of_the_expectation_over_sampled_features():
    c, loss, (features, labels) = -0.3, random_loss(curvature=-0.3, scale=2.0), batch(60)
    loss.classifier.weight.data = torch.eye(5, DIM)
    ours, head = loss(features, labels).item(), loss.classifier
    points, losses = expmap0(head.transform(features), c), []
    for point, label in zip(points, labels, strict=True):
        centre = expmap0(logmap0(points[labels == label], c).mean(0), c)
        spread = logmap0(mobius_add(-centre, points[labels == label], c), c).T.cov()
        normal = WrappedNormal(point, 0 * point, shared=spread + 1e-6 * torch.eye(DIM), c=c)
        distances = pairwise_distance(logmap0(normal.sample([500]), c), head.weight.detach(), c=c)
        sampled = cross_entropy(-2.0 * distances, label.expand(500), reduction="none")
        losses.append(sampled.exp().mean().log())
    sampled, unaugmented = torch.stack(losses).mean().item(), loss.eval()(features, labels).item()
    assert abs(ours - sampled) < 0.1 * abs(unaugmented - sampled)


@pytest.mark.parametrize("size", [7, 400])
def test_statistics_hold_an_even_sample_of_each_class_s_whole_history(size):
    loss, (features, labels) = random_loss(), batch(1600, (1, 1, 1, 4))
    loss.classifier.settled.fill_(True)
    state = torch.get_rng_state()
    for part in zip(features.split(size), labels.split(size), strict=True):
        loss(*part)
    assert torch.equal(torch.get_rng_state(), state)
    for label in (1, 4):
        history = loss.classifier.transform(features[labels == label])
        gaps, rows = (loss.recent[label, :, None] - history).abs().amax(-1).min(1)
        assert gaps.max() < 1e-6 and len(rows.unique()) == 32
        assert (4 * rows // len(history)).bincount(minlength=4).min() >= 3


def test_midpoints_of_features_belong_to_the_midpoints_of_weights():
    loss, (features, labels) = random_loss(synthetic=True, strength=0.0, scale=2.0), batch()
    ours, head = loss(features, labels), loss.classifier
    pairs = [{j, k} for j in range(5) for k in range(j + 1)]
    weights = torch.stack([head.weight[list(pair)].mean(0) for pair in pairs])
    groups = [[n] for n in range(40)] + [
        [n - 1, n] for n in range(40) if labels[n - 1] != labels[n]
    ]
    x = head.transform(torch.stack([features[rows].mean(0) for rows in groups]))
    targets = torch.tensor([pairs.index(set(labels[rows].tolist())) for rows in groups])
    expected = cross_entropy(-2.0 * pairwise_distance(x, weights, c=head.curvature), targets)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_synthetic_classes_are_never_predicted():
    loss, (features, labels) = HDFALoss(DIM, 4, synthetic=True), batch(300, (0, 1, 2, 3))
    optimizer = torch.optim.SGD(loss.parameters(), 0.5, momentum=0.9)
    for _ in range(30):
        optimizer.zero_grad()
        loss(features, labels).backward()
        optimizer.step()
    logits = loss.eval().classifier(features)
    assert logits.shape == (300, 4)
    assert (logits.argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize(("count", "classes"), [(1, (2,)), (50, (1,)), (3, (0, 1, 4))])
def test_odd_batches_under_autocast(count, classes):
    loss, (features, labels) = random_loss(synthetic=True), batch(count, classes)
    features = features.bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        value = loss(features, labels.int())
    value.backward()
    assert value.dtype == torch.float32
    assert all(t.isfinite().all() for t in (value, features.grad, loss.classifier.weight.grad))


def test_evaluation_and_refused_batches_change_nothing():
    loss, (features, labels) = random_loss(), batch()
    loss(features, labels)
    before = copy.deepcopy(loss.state_dict())
    for arguments, message in [
        ((features[:, :5], labels), "not the logits"),
        ((features, labels + 2), "from 0 to 4"),
        ((features, labels.float()), "integers"),
        ((features / 0, labels), "NaN or infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            loss(*arguments)
    loss.eval()(*batch())
    torch.testing.assert_close(loss.state_dict(), before, atol=0, rtol=0)


def test_bad_settings():
    with pytest.raises(ValueError, match="at most 200 classes"):
        HDFALoss(8, 1000, synthetic=True)
    with pytest.raises(ValueError, match="strength"):
        HDFALoss(8, 3, strength=-1)
    with pytest.raises(ValueError, match="curvature"):
        HDFALoss(8, 3, curvature=1.0)


def test_it_warns_when_its_weights_are_not_optimised():
    loss, data = HDFALoss(DIM, 5), batch(4)
    with pytest.warns(UserWarning, match="to the optimiser"):
        for _ in range(100):
            loss(*data)
