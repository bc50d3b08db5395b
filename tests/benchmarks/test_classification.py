import pytest
import torch
from torch.nn.functional import cross_entropy

from benchmarks.elsewhere.classification_run import ISDA, Recipe, run_classification
from hdfa_plugins.core.distributions import ClassNormals
from hdfa_plugins.core.losses import augmentation_loss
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


@pytest.mark.parametrize("method", ["paper", "isda"])
def test_each_loss_learns_colours(method):
    labels = torch.arange(36) % 3
    pixels = torch.randint(100, (36, 3, 8, 8), dtype=torch.uint8)
    pixels[torch.arange(36), labels] += 150
    train, recipe = torch.arange(36) < 24, Recipe("small", Schedule(12, 0.01, batch_size=6))
    [result] = run_classification(pixels, labels, train, ~train, recipe, [method])
    assert result.scores["accuracy"] > 90


@pytest.mark.parametrize("loss", ["paper", "geodesic"])
def test_in_flat_space_with_a_linear_head_the_loss_is_isdas(loss):
    """A weight far from all samples makes its distance linear, with its direction as the slope."""
    features, labels = torch.randn(90, 6).double(), torch.arange(90) % 3
    isda = ISDA(6, 3, samples=90, strength=2.0)
    weight = 0.7 * torch.nn.functional.normalize(isda.classifier.weight.detach().double())
    isda.classifier.weight.data, isda.classifier.bias.data = weight.float(), torch.zeros(3)
    expected, layers = isda(features, labels).double(), features.view(30, 3, 6)
    factor, zero = (layers - layers.mean(0)).transpose(0, 1) * (2.0 / 30) ** 0.5, 0 * layers[0]
    classes, kappa = ClassNormals(layers, zero, zero, factor), torch.full((1, 1), 1e-9).double()
    weights, scale = (weight, 1.0) if loss == "paper" else (1e5 * weight, 0.35)
    found = augmentation_loss(loss, classes, kappa, scale)(weights).mean()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
