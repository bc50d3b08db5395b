"""Networks that map images (N, 3, H, W) to pooled features (N, out_features)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hdfa_plugins.data.known import import_learn2learn


class Backbone(nn.Module):
    """Convolutional `layers` and a global average, run channels-last, which is faster."""

    def __init__(self, layers: nn.Module, out_features: int) -> None:
        super().__init__()
        self.layers = layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.out_features = out_features

    def forward(self, images: Tensor) -> Tensor:
        maps = self.layers(images.contiguous(memory_format=torch.channels_last))
        return nn.functional.adaptive_avg_pool2d(maps, 1).flatten(1)


def make_backbone(name: str, *, size: int = 32, pretrained: bool = False) -> Backbone:
    """Build a backbone for images of `size` px, with ImageNet-1k weights if `pretrained`.

    Up to 64 px, a ResNet18 or ResNet101 trained from scratch starts with a 3×3 convolution and no
    pooling, because the usual stem would discard most of so small an image.
    """
    if name not in BACKBONES:
        raise ValueError(f"There is no backbone {name!r}. Choose from {', '.join(BACKBONES)}.")
    if name not in _FROM_SCRATCH:
        return _resnet(name, size, pretrained)
    if pretrained:
        raise ValueError(f"{name} has no pretrained weights. Use resnet18 or resnet101.")
    return _FROM_SCRATCH[name]()


def _small() -> Backbone:
    layers: list[nn.Module] = []
    channels = 3
    for width, pool in ((32, 1), (64, 1), (128, 0), (128, 1), (256, 0), (512, 0)):
        layers.append(nn.Conv2d(channels, width, 3, padding=1, bias=False))
        # Pooling first leaves the normalisation and the activation a quarter of the work.
        layers += [nn.MaxPool2d(2)] if pool else []
        layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        channels = width
    return Backbone(nn.Sequential(*layers), channels)


def _resnet(name: str, size: int, pretrained: bool) -> Backbone:
    from torchvision.models import get_model

    model = get_model(name, weights="IMAGENET1K_V1" if pretrained else None)
    if size <= 64 and not pretrained:
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    *layers, _, head = model.children()
    return Backbone(nn.Sequential(*layers), head.in_features)


def _resnet12() -> Backbone:
    # DropBlock's 5×5 blocks do not fit the last feature maps of a 32 px image.
    model = import_learn2learn("vision.models", "resnet12").ResNet12Backbone(dropblock_dropout=0.0)
    return Backbone(nn.Sequential(model.layer1, model.layer2, model.layer3, model.layer4), 640)


def _wide_resnet() -> Backbone:
    # Avalanche's model zoo. learn2learn's version is an optional install, and only takes 84 px.
    from pytorchcv.models.wrn_cifar import wrn28_10_cifar10

    *layers, _ = wrn28_10_cifar10().features
    return Backbone(nn.Sequential(*layers), 640)


_FROM_SCRATCH: dict[str, Callable[[], Backbone]] = {
    "small": _small,
    "resnet12": _resnet12,
    "wrn-28-10": _wide_resnet,
}
BACKBONES = (*_FROM_SCRATCH, "resnet18", "resnet101")
