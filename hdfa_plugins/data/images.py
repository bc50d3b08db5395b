"""Labelled images, decoded when they are asked for.

Grey, palette and CMYK images become RGB, transparent pixels become white, and EXIF rotation is
applied. A corrupt or HEIC image is refused by name.

Grey images of 16 or 32 bits do not say which range they use. Those of a folder are scaled together,
by the first of 1, 255, 4,095, 65,535 and the 32-bit ranges that holds their values, or by their
extremes if that would leave almost no contrast. A classifier keeps the scale of its first such
images.
"""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from hdfa_plugins._support.messages import progress, require_memory
from hdfa_plugins.data.splits import ClassSplit

# A file, the content of one, or pixels (H, W, 3) uint8.
Source = Path | bytes | np.ndarray

_RANGES = tuple(2**bits - 1 for bits in (8, 12, 16, 31, 32))
_SAMPLE_FORMAT = 339  # a TIFF tag


@dataclass(frozen=True)
class ImageSet:
    """N images with `labels` (N,) int64 in 0..C-1, and `is_train` (N,) bool or None.

    `split` is the class split that the data set itself prescribes, if any. Where there are
    `boxes` (left, top, right, bottom), each image is cropped to its own. `levels` are the grey
    levels of black and white in deep images, by the kind of their numbers, "f" or "i". Those that
    are left out come from all these images together, or with `each_alone` from each one.
    """

    sources: Sequence[Source] = field(repr=False)
    labels: Tensor
    class_names: tuple[str, ...]
    is_train: Tensor | None = None
    split: ClassSplit | None = None
    boxes: Sequence[tuple[int, int, int, int]] | None = field(default=None, repr=False)
    levels: dict[str, Sequence[float]] = field(default_factory=dict)
    each_alone: bool = False

    @classmethod
    def unlabelled(cls, paths: Sequence[Path]) -> Self:
        """Put images whose classes are not known in a single class."""
        return cls(paths, torch.zeros(len(paths), dtype=torch.int64), ("unlabelled",))

    def __len__(self) -> int:
        return len(self.sources)

    def image(self, index: int) -> Image.Image:
        """Decode one image as RGB."""
        image = self._open(index)
        if isinstance(image, np.ndarray):
            own = self.levels if _kind(image) in self.levels else None
            own = own or (_levels([image]) if self.each_alone else self.shared_levels)
            low, high = own[_kind(image)]
            if np.abs(_finite(image) - low).max() > 2 * (high - low):
                raise ValueError(
                    f"{self.sources[index]!s} has grey levels far outside the {low:g} to {high:g} "
                    "of the classifier's first images. Convert all images to 8 bits, in one way."
                )
            shares = (np.nan_to_num(image.astype(np.float64), nan=low) - low) / (high - low)
            image = Image.fromarray((256 * shares).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            # The colour under a transparent pixel is arbitrary, so show what a viewer would.
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")

    @cached_property
    def shared_levels(self) -> dict[str, Sequence[float]]:
        found = (self._open(index, deep_only=True) for index in range(len(self)))
        return _levels(pixels for pixels in found if isinstance(pixels, np.ndarray))

    def _open(self, index: int, deep_only: bool = False) -> Any:
        """An image, or the pixels of a grey one of more than 8 bits, which Pillow would clip."""
        source = self.sources[index]
        if isinstance(source, np.ndarray) and source.ndim == 3:
            return Image.fromarray(source)
        content, box = source if isinstance(source, Path) else io.BytesIO(bytes(source)), self.boxes
        try:
            with Image.open(content) as file:
                if not (file.mode == "F" or file.mode.startswith("I")):
                    return None if deep_only else _upright(file, box and box[index])
                pixels = np.asarray(_upright(file, box and box[index]))
                # Pillow reads a TIFF's 32-bit unsigned integers as signed.
                unsigned = getattr(file, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,)) == (1,)
                wrapped = unsigned and (file.mode, file.format) == ("I", "TIFF")
                return pixels.view(np.uint32) if wrapped else pixels
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            name = source if isinstance(source, Path) else f"Image {index}"
            raise ValueError(
                f"{name} cannot be read as an image ({error}). Save it again as PNG or JPEG, or "
                "remove it. A rare kind of TIFF may only need a newer Pillow."
            ) from error

    def decode(self, size: int, indices: Tensor | None = None) -> Tensor:
        """Decode to (N, 3, size, size) uint8: the central square of each image, scaled."""
        if size < 1:
            raise ValueError(f"The image size must be at least 1 px, not {size}.")
        rows = torch.arange(len(self))[slice(None) if indices is None else indices].tolist()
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


def _upright(file: Image.Image, box: Any) -> Image.Image:
    return file.crop(box) if box else ImageOps.exif_transpose(file)


def _levels(images: Iterable[np.ndarray]) -> dict[str, Sequence[float]]:
    """The first usual range that holds the grey levels, or their extremes if it is far too wide.

    No file says which range it means: 12-bit scans come in 16 bits, and floats run to 1 or to 255.
    """
    ends, found = [(_kind(x), *np.percentile(_finite(x), [0, 100])) for x in images], {}
    for kind in {kind for kind, *_ in ends}:
        values = [float(end) for own, *both in ends if own == kind for end in both]
        least, most, ranges = min(values), max(values), (1, *_RANGES) if kind == "f" else _RANGES
        high = next((top for top in ranges if max(most, -least) <= top), np.inf)
        low = -high if least < 0 else 0
        wide = 0 < most - least < (high - low) / 32 or np.isinf(high)
        found[kind] = (least, most if most > least else least + 1) if wide else (low, high)
    return dict(found)


def _kind(pixels: np.ndarray) -> str:
    return "f" if pixels.dtype.kind == "f" else "i"


def _finite(pixels: np.ndarray) -> np.ndarray:
    return found if (found := pixels[np.isfinite(pixels)].astype(np.float64)).size else np.zeros(1)
