import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from hdfa_plugins.data import FeatureSet, load_known, open_data, write_features
from tests.data.layouts import save, write_layout


def load(name, root, monkeypatch):
    write_layout(name, root, monkeypatch, samples=1 if name in ("cub", "tiny-imagenet") else 2)
    return load_known(name, root, download=False)


def red(images):
    return images.decode(4)[:, 0, 0, 0].long()


@pytest.mark.parametrize(
    ("name", "classes", "train", "test"),
    [("cifar10", 10, 100, 20), ("cifar100", 2, 4, 4), ("tiny-imagenet", 200, 200, 200)],
)
def test_data_sets_with_test_images(name, classes, train, test, tmp_path, monkeypatch):
    images = load(name, tmp_path, monkeypatch)
    assert len(images.class_names) == classes
    assert images.is_train.tolist() == [True] * train + [False] * test
    assert torch.equal(red(images), images.labels)


@pytest.mark.parametrize("name", ["mini-imagenet", "tiered-imagenet", "cifar-fs", "fc100"])
def test_data_sets_with_a_class_split(name, tmp_path, monkeypatch):
    images = load(name, tmp_path, monkeypatch)
    written = [[red(images)[images.labels == y].tolist() for y in part] for part in images.split]
    assert written == [[[0, 0], [1, 1]], [[2, 2], [3, 3]], [[4, 4], [5, 5]]]


def test_cub_is_cropped_and_split_100_50_50(tmp_path, monkeypatch):
    images = load("cub", tmp_path, monkeypatch)
    assert [len(part) for part in images.split] == [100, 50, 50]
    assert images.image(0).size == (20, 24)
    assert torch.equal(red(images), images.labels)


@pytest.mark.parametrize("place", ["cub", "cub/CUB_200_2011", "cub/cubirds200/CUB_200_2011"])
def test_cub_is_cropped_wherever_it_is_unpacked(place, tmp_path, monkeypatch):
    write_layout("cub", tmp_path / "download", monkeypatch, samples=1)
    shutil.move(tmp_path / "download/cubirds200/CUB_200_2011", tmp_path / "data" / place)
    images = load_known("cub", tmp_path / "data", download=False)
    assert images.image(0).size == (20, 24) and len(images.split.test) == 50
    next(tmp_path.rglob("bounding_boxes.txt")).unlink()
    with pytest.warns(UserWarning, match="not cropped"):
        assert load_known("cub", tmp_path / "data", download=False).boxes is None


def test_published_files_are_found_in_the_folder_of_their_name(tmp_path, monkeypatch):
    write_layout("fc100", tmp_path / "fc100", monkeypatch)
    assert len(load_known("fc100", tmp_path, download=False).class_names) == 6


@pytest.mark.filterwarnings("ignore:.*not cropped")
def test_cubs_classes_are_feats(shared_data, tmp_path):
    lists = json.loads((shared_data / "splits" / "cub-feat.json").read_text())
    for name in lists["train"] + lists["val"] + lists["test"]:
        save(tmp_path / "cub" / name / "0.png")
    images = load_known("cub", tmp_path, download=False)
    for part, labels in images.split._asdict().items():
        assert [images.class_names[label] for label in labels] == sorted(lists[part])


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("fc100", "fc100"),
        ("cifar-fs", "cifarfs"),
        ("mini-imagenet", "mini_imagenet"),
        ("tiered-imagenet", "tiered_imagenet"),
        ("cub", "cu_birds200"),
    ],
)
def test_a_failed_download_gives_the_remedy_and_leaves_nothing(name, module, tmp_path, monkeypatch):
    def error_page(source, destination, **_):
        Path(destination).write_text("<html>Quota exceeded</html>")

    for function in ("download_file", "download_file_from_google_drive"):
        monkeypatch.setattr(f"learn2learn.vision.datasets.{module}.{function}", error_page)
    (tmp_path / "fc100.txt").write_text("mine")
    with pytest.raises(OSError, match=r"save these by hand:\n  https://zenodo.org/\S+ as "):
        load_known(name, tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "fc100.txt"]


def test_omniglot_tests_on_the_evaluation_alphabets(tmp_path, monkeypatch):
    images = load("omniglot", tmp_path, monkeypatch)
    assert images.split == ([2, 3], [0, 1], [4, 5])
    assert images.class_names[4] == "images_evaluation/C/character00"


def test_a_local_folder_stands_in(tmp_path):
    for path in ("train/a", "train/b", "test/a"):
        save(tmp_path / "cifar100" / path / "0.png")
    assert open_data("CIFAR-100", tmp_path, download=False).class_names == ("a", "b")


@pytest.mark.parametrize("name", ["cifar10", "fc100", "cub", "omniglot", "mini-imagenet"])
def test_absent_data_says_where_to_put_it(name, tmp_path):
    with pytest.raises(OSError, match=f"Or put class folders in .*{name}"):
        load_known(name, tmp_path, download=False)


def test_without_learn2learn_the_error_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "learn2learn.vision.datasets", None)
    with pytest.raises(ImportError, match=r"pip install --no-deps learn2learn==0\.2\.0"):
        load_known("fc100", tmp_path, download=False)


def test_open_data_tells_the_kinds_apart(tmp_path):
    write_features(tmp_path / "f.npz", FeatureSet(torch.eye(2), torch.arange(2), ("a", "b")))
    save(tmp_path / "photos" / "cat" / "0.png")
    assert open_data(str(tmp_path / "f.npz"), tmp_path).features.shape == (2, 2)
    assert open_data(str(tmp_path / "photos"), tmp_path).class_names == ("cat",)
    with pytest.raises(FileNotFoundError, match=r"cifar1000 does not exist.*tiny-imagenet"):
        open_data("cifar1000", tmp_path)
