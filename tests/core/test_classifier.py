import geoopt
import pytest
import torch

from hdfa_plugins import HyperbolicClassifier, Settings


def classifier(**options):
    layer = HyperbolicClassifier(5, 3, **options)
    torch.nn.init.normal_(layer.weight, std=0.3)
    return layer


def test_it_is_the_softmax_of_geodesic_distances():
    layer, x = classifier(curvature=-0.7, scale=2.0).double(), 30 * torch.randn(9, 5).double()
    probabilities = layer(x).softmax(1)
    ball = geoopt.PoincareBall(torch.tensor(-layer.curvature, dtype=torch.float64))
    distances = ball.dist(ball.expmap0(layer.transform(x))[:, None], ball.expmap0(layer.weight))
    torch.testing.assert_close(probabilities, (-2 * distances).softmax(1))


def test_growing_keeps_the_old_logits_and_loads_into_a_fresh_layer():
    layer, x = classifier().eval(), torch.randn(4, 5)
    before = layer(x)
    layer.add_classes([6, 1])
    assert layer(x).shape == (4, 7)
    torch.testing.assert_close(layer(x)[:, :3], before)
    assert layer(x).softmax(1)[:, 3:6].max() < 1e-8
    fresh = HyperbolicClassifier(5).eval()
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(x), layer(x))
    with pytest.raises(ValueError, match="count from 0"):
        layer.add_classes([-1])


def test_backward_uses_a_curvature_set_later():
    changed, made, x = classifier(curvature=-0.1), classifier(curvature=-2.0), torch.randn(4, 5)
    made.weight.data = changed.weight.data.clone()
    changed.curvature = -2.0
    for layer in (changed, made):
        layer(x)[:, 0].sum().backward()
    torch.testing.assert_close(changed.weight.grad, made.weight.grad)


@pytest.mark.parametrize("size", [0.0, 10.0, 1e4])
def test_any_feature_size_gives_finite_gradients(size):
    layer, x = classifier(curvature=-1.0), (size * torch.randn(4, 5)).requires_grad_()
    with torch.autocast("cpu"):
        logits = layer(x)
    assert logits.dtype == torch.float32
    logits.logsumexp(1).sum().backward()
    assert x.grad.isfinite().all()
    assert layer.weight.grad.isfinite().all()


@pytest.mark.parametrize(
    "change",
    [
        {"curvature": 0.5},
        {"loss": "bound"},
        {"rank": 0},
        {"pairs": 1.5},
        {"flows": 1},
        {"scale": float("nan")},
    ],
)
def test_impossible_settings_are_named(change):
    with pytest.raises(ValueError, match=f"setting {next(iter(change))} must be"):
        Settings(**change)


def test_nan_features_do_not_reach_the_centre():
    layer = classifier()
    with pytest.raises(ValueError, match="NaN"):
        layer(torch.full((2, 5), torch.nan))
    assert layer(torch.randn(2, 5)).isfinite().all()
