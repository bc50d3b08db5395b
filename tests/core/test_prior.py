import pytest
import torch
from torch.distributions import MultivariateNormal

from hdfa_plugins.episodic.base_classes import ClassPrior

DIM = 5


def base(classes=30, shots=20):
    means = torch.randn(classes, 1, DIM) * torch.linspace(0.2, 3, DIM)
    features = (means + torch.randn(classes, shots, DIM)).flatten(0, 1) @ torch.randn(DIM, DIM)
    return features.double() + 7, torch.arange(classes).repeat_interleave(shots)


def probabilities(prior, support, mask, query):
    return prior.logits(query, *prior.expect(support, mask)).log_softmax(-1)


def test_logits_are_the_predictive_density_of_the_two_level_gaussian():
    (features, rows), prior = base(), ClassPrior(DIM).double()
    prior.fit(features, rows)
    groups = features.view(30, 20, DIM)
    within = torch.stack([own.T.cov() for own in groups]).mean(0)
    within += 0.5 * within.trace() / DIM * torch.eye(DIM)
    centre, between = features.mean(0), groups.mean(1).T.cov(correction=0)
    counts, support, query = [1, 2, 4], groups[:3, :4], groups[:6, -1]
    expected = []
    for own, count in zip(support, counts, strict=True):
        doubt = (between.inverse() + count * within.inverse()).inverse()
        mean = centre + doubt @ within.inverse() @ (own[:count] - centre).sum(0)
        expected.append(MultivariateNormal(mean, within + doubt).log_prob(query))
    mask = torch.arange(4) < torch.tensor(counts)[:, None]
    found = probabilities(prior, support, mask, query)
    torch.testing.assert_close(found, torch.stack(expected, 1).log_softmax(1), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_features_unit_does_not_matter(unit):
    features, rows = base()
    found = []
    for x in (features.float(), features.float() * unit):
        (prior := ClassPrior(DIM)).fit(x, rows)
        found.append(probabilities(prior, x.view(30, 20, DIM)[:3, :2], None, x[:60:7]).exp())
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)
