import numpy as np
import pytest
import torch
from scipy.io import loadmat, savemat

from hdfa_plugins.data import ClassSplit, FeatureSet, open_data, read_xlsa17
from hdfa_plugins.experiments.dividing import zero_shot_set


def write(folder, **changes):
    labels = np.array([[1], [1], [2], [2], [3], [3]], np.uint8)
    savemat(folder / "res101.mat", {"features": np.arange(12.0).reshape(2, 6), "labels": labels})
    splits = {
        "att": np.arange(12.0).reshape(4, 3),
        "allclasses_names": np.array([["ant"], ["bee"], ["cow"]], object),
        "trainval_loc": [1, 3],
        "train_loc": [1, 2],
        "val_loc": [3, 4],
        "test_seen_loc": [2, 4],
        "test_unseen_loc": [5, 6],
        **changes,
    }
    savemat(folder / "att_splits.mat", {k: v for k, v in splits.items() if v is not None})
    return folder


def test_xlsa17_is_transposed_counted_from_0_and_kept_clear_of_test_images(tmp_path):
    data = open_data(write(tmp_path), tmp_path)
    assert data.features[1].tolist() == [1, 7]
    assert data.attributes[1].tolist() == [1, 4, 7, 10]
    assert (data.labels.tolist(), data.class_names) == ([0, 0, 1, 1, 2, 2], ("ant", "bee", "cow"))
    rows = [part.tolist() for part in (data.train, data.val, data.test_seen, data.test_unseen)]
    assert rows == [[0], [2], [1, 3], [4, 5]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"att": np.ones((4, 2))}, "to 3, and there are 2 classes"),
        ({"att": np.ones((4, 5))}, r"\(5, 4\), and there are 3 classes"),
        ({"val_loc": None}, "lacks 'val_loc'"),
        ({"train_loc": [0, 1]}, "Count from 1"),
        ({"test_unseen_loc": [4, 5]}, "val and test_unseen overlap.*'bee'"),
        ({"test_seen_loc": [1, 4]}, "1 samples of test_seen are also training"),
    ],
)
def test_faults_are_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        read_xlsa17(write(tmp_path, **changes))


@pytest.mark.parametrize("length", [0, 10, 200])
def test_a_truncated_file_is_named(tmp_path, length):
    path = write(tmp_path) / "res101.mat"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"res101\.mat is truncated"):
        read_xlsa17(tmp_path)


@pytest.mark.parametrize("given", [False, True])
def test_from_a_feature_file(given):
    labels = torch.arange(4).repeat(10)
    # An unseen class needs no training samples.
    is_train = (torch.arange(40) < 32) & (labels != 1) if given else None
    features = FeatureSet(torch.randn(40, 2), labels, tuple("abcd"), is_train)
    data = zero_shot_set(features, torch.eye(4), ClassSplit([0, 3], [2], [1]), seed=0)
    parts = (data.train, data.val, data.test_seen, data.test_unseen)
    counts = [labels[rows].bincount(minlength=4).tolist() for rows in parts]
    assert counts == [[8, 0, 0, 8], [0, 0, 8, 0], [2, 0, 2, 2], [0, 10, 0, 0]]


def test_real_cub(shared_data):
    data = read_xlsa17(shared_data / "cub100-resnet50")
    parts = (data.train, data.val, data.test_seen, data.test_unseen)
    assert [len(data.labels[rows].unique()) for rows in parts] == [53, 20, 73, 27]
    assert data.attributes.shape == (100, 312)


def test_real_awa2_splits_lose_their_test_images(shared_data, tmp_path):
    (tmp_path / "att_splits.mat").symlink_to(shared_data / "xlsa17" / "AWA2" / "att_splits.mat")
    splits, labels = loadmat(tmp_path / "att_splits.mat"), np.zeros(37322)
    for label, part in enumerate(("train_loc", "val_loc", "test_unseen_loc"), 1):
        labels[splits[part].ravel() - 1] = label
    savemat(tmp_path / "res101.mat", {"features": np.ones((1, 37322)), "labels": labels})
    data = read_xlsa17(tmp_path)
    assert len(data.train) + len(data.val) == 23527
