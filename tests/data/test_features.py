import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from hdfa_plugins.data import ClassSplit, FeatureSet, read_features, write_features

X = np.arange(8).reshape(4, 2)


@pytest.fixture
def read(tmp_path):
    def read(**changes):
        arrays = {"features": X, "labels": [0, 1, 1, 0], **changes}
        np.savez(tmp_path / "f.npz", **{k: v for k, v in arrays.items() if v is not None})
        return read_features(tmp_path / "f.npz")

    return read


@pytest.mark.parametrize("dtype", ["f2", "f8", ">f4", "u1", "i8"])
def test_any_numeric_dtype(read, dtype):
    data = read(features=np.asfortranarray(X.astype(dtype)))
    assert data.features.dtype == torch.float32
    assert data.features.tolist() == X.tolist()
    assert data.is_train is None


@pytest.mark.parametrize(
    ("labels", "given", "names"),
    [
        (["ant", "bee", "bee", "ant"], None, ("ant", "bee")),
        (["é".encode(), "ü".encode(), "ü".encode(), "é".encode()], None, ("é", "ü")),
        (["z", "a", "a", "z"], ["z", "unused", "a"], ("z", "a")),
        ([[1], [2], [2], [1]], ["a", "b"], ("a", "b")),
        ([[1.0, 3.0, 3.0, 1.0]], ["a", "b", "c"], ("a", "c")),
        ([0, 2, 2, 0], ["a", "b", "c"], ("a", "c")),
        ([9, 100, 100, 9], None, ("9", "100")),
        ([9, 100, 100, 9], ["a", "b"], ("a", "b")),
        ([10, 9, 9, 10], ["10", "9"], ("10", "9")),
    ],
)
def test_labels_in_any_form(read, labels, given, names):
    data = read(labels=labels, class_names=given)
    assert data.labels.dtype == torch.int64
    assert (data.labels.tolist(), data.class_names) == ([0, 1, 1, 0], names)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": None, "y": [0]}, "no array 'labels'.*'features', 'y'"),
        ({"labels": [0, 1]}, r"shape \(2,\).*4 rows"),
        ({"labels": np.eye(4)}, "one-hot"),
        ({"labels": [0, 1, np.nan, 0.5]}, "row 2, 3"),
        ({"labels": np.array([0, 1, 1, 0], object)}, "could run code"),
        ({"features": np.where(X == 5, np.nan, X)}, "NaN.* row 2 "),
        ({"features": np.where(X == 7, 1e300, X)}, "overflowing.* row 3 "),
        ({"features": np.zeros((4, 3, 3))}, r"shape \(4, 3, 3\)"),
        ({"features": np.zeros((0, 3))}, r"shape \(0, 3\)"),
        ({"features": X.astype(str)}, "real numbers"),
        ({"is_train": [0, 1, 2, 1]}, "True or False"),
        ({"class_names": ["a"]}, "1 names.*2 classes"),
        ({"class_names": ["a", "a"]}, "repeats 'a'"),
        ({"format_version": 2}, "version 2.*Upgrade"),
    ],
)
def test_bad_arrays_are_named(read, changes, message):
    with pytest.raises(ValueError, match=rf"f\.npz: .*{message}"):
        read(**changes)


def test_round_trip_and_truncation(tmp_path):
    split = ClassSplit([2], [0], [1])
    data = FeatureSet(
        torch.randn(3, 4), torch.arange(3), ("c", "b", "a"), torch.rand(3) < 0.5, split
    )
    write_features(path := tmp_path / "features", data)
    back = read_features(path)
    for field in ("features", "labels", "is_train"):
        assert torch.equal(getattr(back, field), getattr(data, field))
    assert (back.class_names, back.split) == (data.class_names, split)
    whole = path.read_bytes()
    for length in (0, 3, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            read_features(path)


def test_an_interrupted_write_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupt(file, **arrays):
        file.write(b"half")
        raise KeyboardInterrupt

    (path := tmp_path / "f.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_features(path, FeatureSet(torch.eye(1), torch.arange(1), ("a",)))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_file_too_large_is_refused_from_its_header(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**10, 1000)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "f.npz", "w") as archive:
        archive.writestr("features.npy", buffer.getvalue())
    with pytest.raises(ValueError, match=r"40,000\.0 GB, and .* GB of memory"):
        read_features(tmp_path / "f.npz")


def test_a_stored_file_of_version_1():
    data = read_features(Path(__file__).with_name("features-v1.npz"))
    assert data.features.tolist() == X.tolist()
    assert [data.class_names[label] for label in data.labels] == ["cat", "dog", "émeu", "cat"]
    assert data.is_train.tolist() == [True, True, True, False]
    assert data.split == ([0], [1], [2])
