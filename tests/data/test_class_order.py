import pytest

from hdfa_plugins.data import read_class_order

NAMES = ("ant", "sea_lion", "7")


def read(text, folder, names=NAMES):
    (path := folder / "order.txt").write_bytes(text.encode())
    return read_class_order(path, names)


@pytest.mark.parametrize(
    "text",
    [
        "7\nant\nsea_lion\n",
        "\ufeff7\r\n\r\n  ANT \r\nSea lion",
        "Our order, of May\nclass\n7\nant\nsea_lion\n\n",
        "step;name\n0;007\n0;ant\n1;sea-lion\n",
        "7, ant, sea_lion\n",
    ],
)
def test_the_order_is_read_however_it_was_saved(text, tmp_path):
    assert read(text, tmp_path) == [2, 0, 1]


def test_names_may_hold_commas(tmp_path):
    assert read("hen, fowl\ncat, puss\n", tmp_path, ("cat, puss", "hen, fowl")) == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("7\nant\nseal\n", "no class 'seal'. Its 3 classes are"),
        ("0\n1\n2\n", "no class '0', '1', '2'"),
        ("8\nant\nsea_lion\n", "lacks '7'"),
        ("7\nant\nAnt\nsea_lion", "'ant' more than once"),
        ("\n", "empty"),
    ],
)
def test_a_wrong_list_is_refused(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"order.txt: .*{message}"):
        read(text, tmp_path)
