"""Labelled images, decoded when they are asked for."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from hdfa_plugins._support.limits import require_memory
from hdfa_plugins._support.progress import progress
from hdfa_plugins.data.splits import ClassSplit

# A file, the content of one, or pixels (H, W, 3) uint8.
Source = Path | bytes | np.ndarray
Transform = Callable[[Image.Image], Any]
Indices = Sequence[int] | Tensor


@dataclass(frozen=True)
class ImageSet:
    """N images with `labels` (N,) int64 in 0..C-1, and `is_train` (N,) bool or None.

    `split` is the class split that the data set itself prescribes, if any. Where there are
    `boxes` (left, top, right, bottom), each image is cropped to its own.
    """

    sources: Sequence[Source] = field(repr=False)
    labels: Tensor
    class_names: tuple[str, ...]
    is_train: Tensor | None = None
    split: ClassSplit | None = None
    boxes: Sequence[tuple[int, int, int, int]] | None = field(default=None, repr=False)

    @classmethod
    def unlabelled(cls, paths: Sequence[Path]) -> Self:
        """Put images whose classes are not known in a single class."""
        return cls(paths, torch.zeros(len(paths), dtype=torch.int64), ("unlabelled",))

    def __len__(self) -> int:
        return len(self.sources)

    def image(self, index: int) -> Image.Image:
        """Decode one image as RGB."""
        source = self.sources[index]
        if isinstance(source, np.ndarray) and source.ndim == 3:
            return Image.fromarray(source)
        content = source if isinstance(source, Path) else io.BytesIO(bytes(source))
        try:
            with Image.open(content) as file:
                return _rgb(
                    file.crop(self.boxes[index]) if self.boxes else ImageOps.exif_transpose(file)
                )
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            name = source if isinstance(source, Path) else f"Image {index}"
            raise ValueError(
                f"{name} cannot be read as an image ({error}). Save it again as PNG or JPEG, or "
                "remove it."
            ) from error

    def dataset(self, transform: Transform, indices: Indices | None = None) -> "ImageDataset":
        """Give (transform(PIL image), label) pairs, of all images or of those at `indices`."""
        return ImageDataset(self, transform, self._rows(indices))

    def decode(self, size: int, indices: Indices | None = None) -> Tensor:
        """Decode to (N, 3, size, size) uint8: the central square of each image, scaled."""
        if size < 1:
            raise ValueError(f"The image size must be at least 1 px, not {size}.")
        rows = self._rows(indices)
        require_memory(
            len(rows) * 3 * size * size,
            f"{len(rows):,} images at {size} px",
            "Use a smaller size or fewer images, or extract features first.",
        )
        pixels = np.empty((len(rows), 3, size, size), dtype=np.uint8)
        for place, row in progress(enumerate(rows), "Reading images", len(rows)):
            square = ImageOps.fit(self.image(row), (size, size), Image.Resampling.BILINEAR)
            pixels[place] = np.asarray(square).transpose(2, 0, 1)
        return torch.from_numpy(pixels)

    def _rows(self, indices: Indices | None) -> list[int]:
        """Indices may be numbers or a mask."""
        rows = torch.arange(len(self))
        return (rows if indices is None else rows[indices]).tolist()


class ImageDataset(Dataset):
    """Some of an ImageSet's images, with the `targets` that Avalanche looks for."""

    def __init__(self, images: ImageSet, transform: Transform, rows: list[int]) -> None:
        self.images, self.transform, self.rows = images, transform, rows
        self.targets: list[int] = images.labels[rows].tolist()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(self.images.image(self.rows[index])), self.targets[index]


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips 16-bit grey at 255, which leaves it nearly all white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        # The colour under a transparent pixel is arbitrary, so show what a viewer would.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
