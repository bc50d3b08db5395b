"""Images stay bytes, on their device, until a whole batch is scaled and augmented at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hdfa_plugins._support.torch_internals import teach_default_collate


def to_float(pixels: Tensor) -> Tensor:
    return (pixels.float() - 120) / 64


def augment(pixels: Tensor, mirror: bool = True) -> Tensor:
    """(N, 3, H, W) images, each shifted by up to an eighth and mirrored at random, as floats."""
    (count, _, height, width), margin = pixels.shape, pixels.shape[-2] // 8
    # The host draws, so that every device sees the same crops.
    choices = torch.tensor([2 * margin + 1, 2 * margin + 1, 1 + mirror], device="cpu")
    drawn = (torch.rand(count, 3, device="cpu") * choices).long()
    top, left, flip = drawn.to(pixels.device, non_blocking=True)[..., None, None].unbind(1)
    images, rows, columns = (torch.arange(n, device=top.device) for n in (count, height, width))
    columns = left + columns.flip(0).where(flip > 0, columns)
    padded = nn.functional.pad(to_float(pixels), (margin,) * 4).permute(0, 2, 3, 1)
    return padded[images[:, None, None], top + rows[:, None], columns].permute(0, 3, 1, 2)


def distort(images: Tensor) -> Tensor:
    """Jitter the colours of (N, 3, H, W) float images, and cover a square of each with grey.

    Brightness, saturation and contrast are each multiplied by 0.7 to 1.3. The square has 3/8 of
    the side (Cutout: DeVries and Taylor, 2017).
    """
    count, _, height, width = images.shape
    drawn = torch.rand(5, count, 1, 1, 1, device="cpu").to(images.device, non_blocking=True)
    (brightness, saturation, contrast), (top, left) = 0.7 + 0.6 * drawn[:3], drawn[3:]
    black, white = (to_float(images.new_full((), level)) for level in (0, 255))
    images = black.lerp(images, brightness)
    images = images.mean(1, keepdim=True).lerp(images, saturation)
    images = images.mean((1, 2, 3), keepdim=True).lerp(images, contrast).clamp(black, white)

    def covered(length: int, start: Tensor) -> Tensor:
        side = 3 * length // 8
        offsets = torch.arange(length, device=start.device) - (start * (length - side + 1)).floor()
        return (offsets >= 0) & (offsets < side)

    return images.masked_fill(covered(height, top).mT & covered(width, left), 0)


class Still(Tensor):
    """`Still.mark` is a data set's transform. Any loader then makes its batches by `finish`."""

    @classmethod
    def mark(cls, pixels: Tensor) -> Tensor:
        return pixels.as_subclass(cls)

    @staticmethod
    def finish(batch: Tensor) -> Tensor:
        return to_float(batch)


class Shifted(Still):
    @staticmethod
    def finish(batch: Tensor) -> Tensor:
        return augment(batch, mirror=False)


class Mirrored(Still):
    """Shifted too."""

    @staticmethod
    def finish(batch: Tensor) -> Tensor:
        return augment(batch)


class Distorted(Still):
    """Shifted and mirrored too."""

    @staticmethod
    def finish(batch: Tensor) -> Tensor:
        return distort(augment(batch))


def _collate(images: Sequence[Still], **_: Any) -> Tensor:
    return images[0].finish(torch.stack([image.as_subclass(Tensor) for image in images]))


for _kind in (Still, Shifted, Mirrored, Distorted):
    teach_default_collate(_kind, _collate)
