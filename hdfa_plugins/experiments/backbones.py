"""Networks that map images (N, 3, H, W) to pooled features (N, out_features)."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from hdfa_plugins._support.messages import import_learn2learn
from hdfa_plugins.service import extraction


class Backbone(nn.Module):
    """Convolutional `layers` and a global average, run channels-last, which is faster.

    Each of the `aliases` lists what another library calls the layers, in their order.
    """

    def __init__(
        self, layers: nn.Module, out_features: int, aliases: Sequence[Sequence[str]] = ()
    ) -> None:
        super().__init__()
        self.aliases = aliases
        self.layers = layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.out_features = out_features

    def forward(self, images: Tensor) -> Tensor:
        maps = self.layers(images.contiguous(memory_format=torch.channels_last))
        return nn.functional.adaptive_avg_pool2d(maps, 1).flatten(1)


class Multiscale(Backbone):
    """Pools each of six convolutions but the first, where other backbones pool the last alone.

    The last layer keeps what tells the training classes apart. Classes that arrive later need what
    the earlier layers saw too.
    """

    def __init__(self) -> None:
        super().__init__(_convolutions(256), 1024)

    def forward(self, images: Tensor) -> Tensor:
        first, *blocks = self.layers.children()
        maps, levels = first(images.contiguous(memory_format=torch.channels_last)), []
        for block, bands in zip(blocks, (2, 1, 2, 1, 1), strict=True):
            maps = block(maps)
            pooled = nn.functional.adaptive_avg_pool2d(maps, (bands, 1)).flatten(1)
            pooled = pooled.to(images.dtype)  # A CPU's autocast would normalise in bfloat16.
            # The root is Tukey's transform, and the norm gives the levels one scale.
            levels.append(nn.functional.layer_norm((pooled + 0.01).sqrt(), pooled.shape[1:]))
        return torch.cat(levels, 1) / 2


class Adapted(nn.Module):
    """A pretrained timm model whose last quarter of blocks trains.

    All of it stays in eval mode. Batch statistics of a few classes would replace the pretrained
    ones, and leave it several points worse than frozen.
    """

    def __init__(self, name: str, size: int) -> None:
        from timm.models import group_parameters

        super().__init__()
        self.network: Any
        self.network, config = extraction.load_backbone(name, size)
        mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
        # From the scale of `pixels.to_float` to the one that the weights expect.
        self.gain, self.offset = nn.Buffer(64 / 255 / std), nn.Buffer((120 / 255 - mean) / std)
        matcher = self.network.group_matcher(coarse=False)
        blocks = list(group_parameters(self.network, matcher, True).values())
        self.network.requires_grad_(False)
        for block in blocks[-max(1, round(len(blocks) / 4)) :]:
            for parameter in block:
                parameter.requires_grad_(True)
        with torch.no_grad():
            self.out_features = self(torch.zeros(1, 3, size, size)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        images = images * self.gain + self.offset
        return self.network(images.contiguous(memory_format=torch.channels_last))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.eval()
        return self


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


def _convolutions(last_width: int) -> nn.Sequential:
    blocks, channels = nn.Sequential(), 3
    for width, pool in ((32, 1), (64, 1), (128, 0), (128, 1), (256, 0), (last_width, 0)):
        layers: list[nn.Module] = [nn.Conv2d(channels, width, 3, padding=1, bias=False)]
        # Pooling first leaves the normalisation and the activation a quarter of the work.
        layers += [nn.MaxPool2d(2)] if pool else []
        blocks.append(nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(inplace=True)))
        channels = width
    return blocks


def _small() -> Backbone:
    layers = [layer for block in _convolutions(512) for layer in block.children()]
    return Backbone(nn.Sequential(*layers), 512)


def _resnet(name: str, size: int, pretrained: bool) -> Backbone:
    from torchvision.models import get_model

    model = get_model(name, weights="IMAGENET1K_V1" if pretrained else None)
    if size <= 64 and not pretrained:
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    *layers, _, head = model.children()
    torchvision = [name for name, _ in model.named_children()][: len(layers)]
    pycil = [*(f"conv1.{index}" for index in range(4)), *torchvision[4:]]
    return Backbone(nn.Sequential(*layers), head.in_features, [torchvision, pycil])


def _resnet12() -> Backbone:
    # DropBlock's 5×5 blocks do not fit the last feature maps of a 32 px image.
    model = import_learn2learn("vision.models", "resnet12").ResNet12Backbone(dropblock_dropout=0.0)
    names = [f"layer{stage}" for stage in range(1, 5)]
    return Backbone(nn.Sequential(*map(model.get_submodule, names)), 640, [names])


def _wide_resnet() -> Backbone:
    # Avalanche's model zoo. learn2learn's version is an optional install, and only takes 84 px.
    from pytorchcv.models.wrn_cifar import wrn28_10_cifar10

    *layers, _ = wrn28_10_cifar10().features
    return Backbone(nn.Sequential(*layers), 640)


_FROM_SCRATCH: dict[str, Callable[[], Backbone]] = {
    "small": _small,
    "multiscale": Multiscale,
    "resnet12": _resnet12,
    "wrn-28-10": _wide_resnet,
}
BACKBONES = (*_FROM_SCRATCH, "resnet18", "resnet101")
