import pytest
import torch

from hdfa_plugins.data import read_split
from hdfa_plugins.experiments.dividing import random_split, train_test_mask

NAMES = ("maple_tree", "bee", "café", "dog", "eel")
COLUMNS = "train,val,test\nmaple_tree,café,dog\nbee,,eel\n"
ROWS = "class,split\nmaple_tree,train\nbee,train\ncafé,val\ndog,test\neel,test\n"
JSON = '{"train": ["bee", "maple_tree"], "val": ["café"], "test": ["dog", "eel"]}'


@pytest.fixture
def read(tmp_path):
    def read(text, names=NAMES, encoding="utf-8"):
        path = tmp_path / ("split.JSON" if text.startswith("{") else "split.csv")
        path.write_bytes(text.encode(encoding))
        return read_split(path, names)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text",
    [
        JSON,
        JSON.replace("val", "Validation").replace("maple_tree", "Maple tree"),
        COLUMNS,
        "My split, 2024\n\n" + COLUMNS.upper().replace(",", ";").replace("\n", "\r\n;;\r\n"),
        ROWS,
        ROWS.removeprefix("class,split\n").replace(",", "\t"),
        ROWS.replace(",", " , ").replace("é", "e\N{COMBINING ACUTE ACCENT}"),
        "train,maple_tree,bee\nval,café\ntest,dog,eel",
    ],
)
def test_layouts_give_the_same_split(read, text, encoding):
    assert read(text, encoding=encoding) == ([0, 1], [2], [3, 4])


def test_numbered_classes_are_not_confused_with_row_numbers(read):
    assert read(",class,split\n0,2.0,train\n1,0.0,val\n2,1.0,test", "012") == ([2], [0], [1])
    assert read('{"train": [2], "val": [0], "test": [1]}', "012") == ([2], [0], [1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JSON.replace("eel", "bee"), "train and test overlap in 1 .*'bee'"),
        (JSON.replace("eel", "eal"), "no class 'eal'"),
        (JSON.replace("val", "dev"), "no class is listed under 'val'"),
        (JSON.replace("]}", "],}"), "line 1 is not valid JSON"),
        (JSON.replace("val", "test"), "'test' appears twice"),
        (JSON.replace('["café"]', '"café"'), "Give a list"),
        (ROWS.replace("dog,test", "dog,tset"), "line 5 puts class 'dog' in 'tset'"),
        (ROWS.replace("dog", "dgo"), "no class 'dgo'"),
        ("bee\ndog", "no cell says train"),
        ("\n", "empty"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_other_encodings_are_told_the_remedy(read):
    with pytest.raises(ValueError, match="CSV UTF-8"):
        read(ROWS, encoding="cp1252")


def test_a_folder_of_image_lists(tmp_path):
    for part, name in (("train", "eel"), ("val", "bee"), ("test", "dog")):
        (tmp_path / f"{part}.csv").write_text(f"filename,label\n1.jpg,{name}\n2.jpg,{name}\n")
    assert read_split(tmp_path, NAMES) == ([4], [1], [3])


def test_the_real_mini_imagenet_lists(shared_data):
    folder = shared_data / "splits" / "mini-imagenet"
    names = {line[:9] for file in folder.iterdir() for line in file.read_text().split()[1:]}
    assert [len(part) for part in read_split(folder, sorted(names))] == [64, 16, 20]


@pytest.mark.parametrize(("count", "sizes"), [(100, [64, 16, 20]), (3, [1, 1, 1])])
def test_random_split(count, sizes):
    split = random_split(count, seed=1)
    assert [len(part) for part in split] == sizes
    assert sorted(split.train + split.val + split.test) == list(range(count))
    assert split == random_split(count, seed=1)


def test_a_fifth_of_each_class_is_held_out_by_the_seed_alone():
    labels = torch.tensor([0] * 50 + [1] * 2 + [2])
    state = torch.get_rng_state()
    mask = train_test_mask(labels, None, 0)
    assert labels[mask].bincount().tolist() == [40, 1, 1]
    assert torch.equal(mask, train_test_mask(labels, torch.ones(53, dtype=torch.bool), 0))
    assert not torch.equal(mask, train_test_mask(labels, None, 1))
    assert torch.equal(state, torch.get_rng_state())


def test_a_given_mask_is_kept_and_checked():
    labels, mask = torch.tensor([0, 0, 1]), torch.tensor([True, False, True])
    assert train_test_mask(labels, mask, 0) is mask
    with pytest.raises(ValueError, match="'bee' has test samples but no training"):
        train_test_mask(labels, ~mask, 0, NAMES)


@pytest.mark.parametrize(
    ("text", "split"),
    [
        ("train,val,test\ntrain,bee,dog\neel", ([0, 3], [1], [2])),
        ("train,val\nbee,train\ndog,test\neel,test", ([1], [0], [2, 3])),
        ("class,split\nbee,val\ntrain,test\ndog,train\neel,train", ([2, 3], [1], [0])),
        ("val,train\ntrain,bee\ntest,dog,eel", ([1], [0], [2, 3])),
    ],
)
def test_a_class_may_be_called_train(read, text, split):
    assert read(text, ("train", "bee", "dog", "eel")) == split
