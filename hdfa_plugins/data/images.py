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

_RANGES = tuple(2**bits - 1 for bits in (8, 12, 16, 31, 32))
_SAMPLE_FORMAT = 339  # a TIFF tag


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
                # Pillow reads a TIFF's 32-bit unsigned integers as signed.
                unsigned = getattr(file, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,)) == (1,)
                image = (
                    file.crop(self.boxes[index]) if self.boxes else ImageOps.exif_transpose(file)
                )
                return _rgb(image, unsigned and file.format == "TIFF")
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


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Deep grey levels, which Pillow would clip, by the first usual range that holds them.

    No file says which range it means: 12-bit scans come in 16 bits, and floats run to 1 or to 255.
    Where the range would leave next to no contrast, the image's own extremes serve.
    """
    finite = pixels[np.isfinite(pixels)].astype(np.float64)
    least, most = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    ranges = (1, *_RANGES) if pixels.dtype.kind == "f" else _RANGES
    high = next((top for top in ranges if max(most, -least) <= top), np.inf)
    low = -high if least < 0 else 0
    if 0 < most - least < (high - low) / 32 or np.isinf(high):
        low, high = least, most if most > least else least + 1
    shares = (np.nan_to_num(pixels.astype(np.float64), nan=low) - low) / (high - low)
    return (256 * shares.clip(0, 1)).clip(0, 255).astype(np.uint8)


def _rgb(image: Image.Image, unsigned: bool) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = np.asarray(image)
        unsigned &= image.mode == "I"
        image = Image.fromarray(_eight_bits(pixels.view(np.uint32) if unsigned else pixels))
    if image.has_transparency_data:
        # The colour under a transparent pixel is arbitrary, so show what a viewer would.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
