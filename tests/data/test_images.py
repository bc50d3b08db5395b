import pytest
import torch
from PIL import Image

from hdfa_plugins.data import ImageSet, list_images, read_images
from tests.data.layouts import save


def make(root, *folders):
    for index, folder in enumerate(folders):
        save(root / folder / "0.png", index, 8)
    return root


def test_stray_files_and_folders_are_ignored(tmp_path):
    make(tmp_path, "dog", "cat", ".ipynb_checkpoints", "__MACOSX/cat", "cat/.thumbs", "")
    save(tmp_path / "cat" / "1.JPG")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    for stray in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
        (tmp_path / "cat" / stray).write_text("stray")
    images = read_images(tmp_path)
    assert (images.class_names, images.labels.tolist()) == (("cat", "dog"), [0, 0, 1])
    assert images.is_train is None and images.split is None


@pytest.mark.parametrize(
    ("folders", "names", "is_train"),
    [
        ("latin/a latin/b greek/a", ("greek/a", "latin/a", "latin/b"), None),
        ("archive/a/images archive/b/images", ("a", "b"), None),
        ("bus train", ("bus", "train"), None),
        ("Train/a Train/b Test/b", ("a", "b"), [True, True, False]),
        ("train/a valid/a", ("a",), [True, False]),
        ("train/a val/a test/a", ("a",), [True, True, False]),
    ],
)
def test_layouts(tmp_path, folders, names, is_train):
    images = read_images(make(tmp_path, *folders.split()))
    assert images.class_names == names
    assert (None if images.is_train is None else images.is_train.tolist()) == is_train


def test_disjoint_parts_are_a_class_split(tmp_path):
    images = read_images(make(tmp_path, "train/b", "train/d", "val/a", "test/c"))
    assert images.split == ([1, 3], [0], [2])
    assert images.decode(2)[:, 0, 0, 0].tolist() == [2, 0, 3, 1]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("", "no images"),
        (".", "not in class folders"),
        ("cat cat/more dog", "'cat' holds both"),
        ("train/a test", "'test' has images outside"),
        ("train/a train/b val/c test/b", "lacks the classes 'c'.*share 'b'"),
        ("train/a test/a old/a", "'old'"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, folders, message):
    with pytest.raises(ValueError, match=message):
        read_images(make(tmp_path, *folders.split()))


@pytest.mark.parametrize(
    ("mode", "colour", "file", "rgb"),
    [
        ("L", 100, "a.PNG", [100] * 3),
        ("1", 1, "a.bmp", [255] * 3),
        ("I;16", 25700, "a.png", [100] * 3),
        ("RGBA", (10, 20, 30, 255), "a.png", [10, 20, 30]),
        ("RGBA", (10, 20, 30, 0), "a.png", [255] * 3),
        ("CMYK", (0, 255, 255, 0), "a.JPEG", [255, 0, 0]),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, colour, file, rgb):
    Image.new(mode, (9, 5), colour).save(tmp_path / file)
    pixels = ImageSet.unlabelled(list_images(tmp_path)).decode(4)
    assert (pixels.shape, pixels.dtype) == ((1, 3, 4, 4), torch.uint8)
    assert pixels[0, :, 2, 2].tolist() == rgb


def test_a_photo_is_turned_upright(tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (9, 5)).save(tmp_path / "a.jpg", exif=exif)
    assert ImageSet.unlabelled(list_images(tmp_path / "a.jpg")).image(0).size == (5, 9)


@pytest.mark.parametrize("length", [0, 100])
def test_a_corrupt_image_is_named(tmp_path, length):
    path = make(tmp_path, "cat", "dog") / "dog" / "0.png"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"dog.0\.png cannot be read"):
        read_images(tmp_path).decode(8)


def test_a_size_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"3,000,000\.0 GB, and .* GB of memory"):
        ImageSet.unlabelled([tmp_path] * 1000).decode(10**6)
