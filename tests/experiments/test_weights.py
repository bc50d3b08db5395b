import pytest
import torch
from learn2learn.vision.models import ResNet12Backbone
from safetensors.torch import save_file
from torch import nn
from torchvision.models import resnet18, resnet34

from hdfa_plugins.experiments.backbones import make_backbone
from hdfa_plugins.experiments.weights import trained_backbone


def small_stem(model):
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return model


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def as_pycil_saves(state):
    renamed = {
        "conv1.0" + key[5:]
        if key.startswith("conv1")
        else "conv1.1" + key[3:]
        if key.startswith("bn1")
        else key: tensor
        for key, tensor in state.items()
    }
    return {"tasks": 0, "model_state_dict": prefixed("convnet.", renamed)}


@pytest.fixture(scope="module")
def resnet():
    model = small_stem(resnet18())
    model(torch.randn(4, 3, 8, 8))  # moves the batch statistics
    return model.eval()


@pytest.mark.parametrize(
    "saved",
    [
        dict,
        as_pycil_saves,
        lambda state: {"epoch": 3, "state_dict": prefixed("module.", state)},
        lambda state: {key: t for key, t in state.items() if "num_batches" not in key},
    ],
    ids=["torchvision", "pycil", "checkpoint", "no counters"],
)
def test_a_resnet_gives_the_features_that_it_gave(saved, resnet, tmp_path):
    torch.save(saved(resnet.state_dict()), path := tmp_path / "base.pkl")
    images, body = torch.randn(2, 3, 16, 16), nn.Sequential(*list(resnet.children())[:-1])
    found = trained_backbone(path, "resnet18", 32).eval()(images)
    torch.testing.assert_close(found, body(images).flatten(1), atol=1e-4, rtol=1e-4)


def test_learn2learns_resnet12(tmp_path):
    torch.save((model := ResNet12Backbone()).state_dict(), path := tmp_path / "base.pt")
    found = trained_backbone(path, "resnet12", 32)
    assert torch.equal(found.layers[3][0].conv3.weight, model.layer4[0].conv3.weight)


def ours():
    return {k: t.contiguous() for k, t in make_backbone("multiscale").state_dict().items()}


@pytest.mark.parametrize(
    ("name", "state", "message"),
    [
        ("resnet18", lambda: small_stem(resnet34()).state_dict(), "an extra layers.4.2"),
        ("resnet18", lambda: resnet18().state_dict(), r"\(64, 3, 7, 7\), not \(64, 3, 3, 3\)"),
        ("multiscale", lambda: {"weight": torch.ones(1)}, "no multiscale.*are 'weight'"),
        ("multiscale", lambda: dict(list(ours().items())[:-3]), "lacks layers.5.1.running_mean"),
        ("multiscale", lambda: prefixed("a.", ours()) | prefixed("b.", ours()), "2 networks"),
        ("multiscale", lambda: {k: t / 0 for k, t in ours().items()}, "NaN or infinity"),
    ],
)
def test_other_weights_are_refused_with_the_cause(name, state, message, tmp_path):
    save_file(state(), path := tmp_path / "base.safetensors")
    with pytest.raises(ValueError, match=message):
        trained_backbone(path, name, 32)


@pytest.mark.parametrize("name", ["model.pt", "empty.pt", "text.pt", "text.safetensors"])
def test_a_file_that_is_no_state_dict_is_refused_unrun(name, tmp_path):
    (path := tmp_path / name).write_text("some words" * name.startswith("text"))
    if name == "model.pt":
        torch.save(nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match=f"{name}: this is no state dict"):
        trained_backbone(path, "multiscale", 32)
