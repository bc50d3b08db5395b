import io

import pytest
import torch
from torch import nn

from hdfa_plugins import HDFA, Settings, plots


@pytest.fixture
def world():
    """Six pixels, of which the backbone sees the first four."""
    labels = torch.arange(3).repeat_interleave(20)
    images = torch.eye(6)[labels] + 0.1 * torch.randn(60, 6)

    def backbone(x):
        return x[:, :4]

    model = HDFA(Settings(meta_steps=0)).fit(backbone(images), labels)
    return model, plots.augment(model, draws=4), backbone


def test_images_come_back_as_their_class_and_the_generator_is_untouched(world):
    model, drawn, backbone = world
    generator = nn.Sequential(nn.Linear(12, 6), nn.BatchNorm1d(6), nn.Dropout())
    latents = torch.zeros(12, 12)
    found = plots.reverse_map(drawn.augmented.flatten(0, 1), drawn, backbone, generator, latents)
    assert model.predict(backbone(found.images)).tolist() == [0] * 4 + [1] * 4 + [2] * 4
    assert found.distances.median() < 0.1
    assert generator.training and not generator[1].running_mean.any() and not latents.any()
    assert torch.is_grad_enabled()
    assert all(parameter.grad is None for parameter in generator.parameters())


def test_start_images_set_what_the_features_leave_open(world):
    _, drawn, backbone = world
    parent = torch.eye(4)[drawn.pairs[0][0]]
    start = torch.cat([parent, torch.tensor([0.5, -0.5])]).expand(4, -1)
    arguments = drawn.synthetic[0], drawn, backbone, nn.Identity(), torch.zeros(4, 6)
    found = plots.reverse_map(*arguments, start_images=start, prior_weight=0)
    torch.testing.assert_close(found.images[:, 4:], start[:, 4:], atol=0.02, rtol=0)
    assert found.distances.max() < 0.2


@pytest.mark.parametrize(
    ("generator", "count", "message"),
    [
        (nn.Identity(), 3, "one for each latent"),
        (lambda z: z[:, :2], 4, "The backbone gives"),
        (torch.Tensor.detach, 4, "No gradient"),
    ],
)
def test_bad_input_names_its_cause(world, generator, count, message):
    _, drawn, backbone = world
    with pytest.raises(ValueError, match=message):
        plots.reverse_map(drawn.augmented[0], drawn, backbone, generator, torch.zeros(count, 6))


def test_a_generator_that_detaches_before_its_own_weights_is_refused(world):
    _, drawn, backbone = world
    layer = nn.Linear(6, 6)
    with pytest.raises(ValueError, match="No gradient"):
        plots.reverse_map(
            drawn.augmented[0], drawn, backbone, lambda z: layer(z.detach()), torch.zeros(4, 6)
        )


def test_the_grid_shows_grey_and_colour_under_any_name():
    colour = torch.rand(1, 3, 4, 4)
    figure = plots.image_grid({"$^$": torch.rand(2, 4, 4), "b": colour}, ["$_$"])
    figure.savefig(io.BytesIO())
    assert len(figure.axes) == 3
    assert (figure.axes[2].images[0].get_array() == colour[0].permute(1, 2, 0).numpy()).all()
