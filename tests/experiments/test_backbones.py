import pytest
import timm
import torch

from hdfa_plugins.experiments.backbones import Adapted, make_backbone


@pytest.mark.parametrize(
    ("name", "size", "width", "millions"),
    [
        ("small", 32, 512, 1.7),
        ("multiscale", 32, 1024, 1.1),
        ("resnet12", 32, 640, 12.4),
        ("resnet12", 84, 640, 12.4),
        ("resnet18", 32, 512, 11.2),
        ("resnet101", 96, 2048, 42.5),
        ("wrn-28-10", 16, 640, 36.5),
    ],
)
def test_backbones_train_and_pool(name, size, width, millions):
    model = make_backbone(name, size=size)
    features = model(torch.randn(2, 3, size, size))
    assert features.shape == (2, model.out_features) == (2, width)
    features.square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6, 1) == millions


@pytest.mark.parametrize(("size", "side"), [(32, 4), (64, 8), (224, 7)])
def test_resnet18_keeps_the_detail_of_small_images(size, side):
    maps = make_backbone("resnet18", size=size).layers(torch.randn(1, 3, size, size))
    assert maps.shape[-1] == side


def test_impossible_requests_name_the_choices():
    with pytest.raises(ValueError, match="small, multiscale, resnet12"):
        make_backbone("vgg")
    with pytest.raises(ValueError, match="no pretrained weights"):
        make_backbone("small", pretrained=True)


def test_only_the_last_blocks_of_a_pretrained_backbone_train(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    backbone = Adapted(f"local-dir:{tmp_path}", 32).train()
    before = {name: t.clone() for name, t in backbone.network.state_dict().items()}
    backbone(torch.randn(4, 3, 32, 32)).square().sum().backward()
    torch.optim.SGD(backbone.parameters(), 0.1).step()
    moved = {n for n, t in backbone.network.state_dict().items() if not torch.equal(t, before[n])}
    assert {name.split(".")[0] for name in moved} == {"layer4"}
    assert moved.isdisjoint(dict(backbone.network.named_buffers()))
