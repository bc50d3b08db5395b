"""Deep images, tables without names, and a download with stray files."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from hdfa_plugins.data import ImageSet, load_known, read_attributes

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def decoded(image, path):
    image.save(path)
    return np.asarray(ImageSet.unlabelled([path]).image(0))[..., 0].astype(int)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix"),
    [
        *((0, top, np.float32, ".tif") for top in (1e-3, 1, 1.02, 255, 65535, 1e12)),
        (-1, 1, np.float32, ".tif"),
        *((0, top, np.uint16, ".png") for top in (255, 4095, 65535)),
        (0, 65535, np.uint16, ".pgm"),
        (0, 65535, ">u2", ".tif"),
        *((0, top, np.int32, ".tif") for top in (65535, 2**31 - 1)),
        (-4000, 4000, np.int32, ".tif"),
    ],
)
def test_every_depth_keeps_its_grey_levels(low, high, dtype, suffix, tmp_path):
    image = Image.fromarray((low + (high - low) * RAMP).astype(dtype))
    assert np.abs(decoded(image, tmp_path / f"a{suffix}") - 255 * RAMP).max() <= 5


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "YCbCr", "LAB"])
def test_every_mode_keeps_its_grey_levels(mode, tmp_path):
    image = Image.fromarray((255 * RAMP).astype(np.uint8))
    image = image.convert(mode) if mode != "LAB" else image.convert("RGB").convert(mode)
    try:
        found = decoded(image, tmp_path / "a.tif")
    except ValueError as error:
        assert (mode, Image.__version__[:3]) == ("YCbCr", "11.") and "newer Pillow" in str(error)
    else:
        assert np.abs(found - 255 * RAMP).max() <= 5


def test_a_dim_image_stays_dim_and_a_missing_pixel_spoils_no_other(tmp_path):
    pixels = (0.25 * RAMP).astype(np.float32)
    pixels[0, 0] = np.nan
    assert np.abs(decoded(Image.fromarray(pixels), tmp_path / "a.tif") - 64 * RAMP).max() <= 1


@pytest.mark.parametrize("shape", [(10, 12), (10, 10), (10, 4)])
def test_attributes_without_names_are_ambiguous_for_numbered_classes(shape, tmp_path):
    table, path = pd.DataFrame(np.random.default_rng(0).random(shape)), tmp_path / "a.csv"
    table.to_csv(path, index=False)
    with pytest.raises(ValueError, match="ambiguous"):
        read_attributes(path, list("0123456789"))
    table.rename_axis("class").to_csv(path)
    np.testing.assert_allclose(read_attributes(path, list("0123456789")), table, atol=1e-6)


def test_cub_loads_beside_stray_files(tmp_path):
    folder = tmp_path / "cubirds200" / "CUB_200_2011"
    for name in ("001.A", "002.B"):
        (folder / "images" / name).mkdir(parents=True)
        (folder / "images" / name / ".DS_Store").touch()
        Image.new("RGB", (9, 9)).save(folder / "images" / name / "1.jpg")
    (folder / "images.txt").write_bytes(b"1 001.A/1.jpg\r\n2 002.B/1.jpg\r\n")
    (folder / "bounding_boxes.txt").write_text("1 1.0 1.0 4.0 5.0\n2 0.0 0.0 2.0 3.0\n")
    images = load_known("cub", tmp_path, download=False)
    assert images.class_names == ("001.A", "002.B")
    assert [images.image(k).size for k in (0, 1)] == [(4, 5), (2, 3)]
