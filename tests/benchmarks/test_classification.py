import pytest
import torch
from torch.nn.functional import cross_entropy

from benchmarks.studies.classification import ISDA, Recipe, run_classification
from hdfa_plugins.experiments.training import Schedule


def test_isda_is_the_log_of_the_expectation_under_each_class_s_covariance():
    labels = torch.arange(60) % 3
    features = torch.randn(60, 4) * torch.tensor([0.3, 1.0, 1.5])[labels, None]
    loss = ISDA(4, 3, samples=120, strength=2.0)  # Half-way, so λ = 1.
    loss(features[:50], labels[:50])
    ours, expected = loss(features[50:], labels[50:]), []
    for feature, label in zip(features[50:], labels[50:], strict=True):
        covariance = features[labels == label].T.cov(correction=0)
        draws = torch.distributions.MultivariateNormal(feature, covariance).sample([50_000])
        each = cross_entropy(loss.classifier(draws), label.expand(len(draws)), reduction="none")
        expected.append(each.exp().mean().log())
    torch.testing.assert_close(ours, torch.stack(expected).mean(), atol=0.01, rtol=0)


@pytest.mark.parametrize("method", ["hdfa", "isda"])
def test_each_loss_learns_colours(method):
    labels = torch.arange(36) % 3
    pixels = torch.randint(100, (36, 3, 8, 8), dtype=torch.uint8)
    pixels[torch.arange(36), labels] += 150
    train, recipe = torch.arange(36) < 24, Recipe("small", Schedule(12, 0.01, batch_size=6))
    [result] = run_classification(pixels, labels, train, ~train, recipe, [method])
    assert result.scores["accuracy"] > 90
