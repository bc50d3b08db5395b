import pytest

from hdfa_plugins.data import read_attributes

TABLE = "class,size,wings\nbee,0.5,1\nred_ant,2.25,0\n"


@pytest.fixture
def read(tmp_path):
    def read(text, names=("red_ant", "bee")):
        path = tmp_path / ("a.json" if text.startswith("{") else "a.csv")
        path.write_text(text, encoding="utf-8-sig")
        return read_attributes(path, names).tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE + "wasp,9,9\n",
        TABLE.removeprefix("class,size,wings\n"),
        "Insects\n\n" + TABLE.replace("\n", ",,\r\n").replace("red_ant", "Red Ant"),
        TABLE.replace(",", ";").replace(".", ","),
        ",class,size,wings\n0,bee,0.5,TRUE\n1,red_ant,2.25,FALSE",
        "size,wings,class\n0.5,1,bee\n2.25,0,red_ant",
        ",bee,red_ant\nsize,0.5,2.25\nwings,1,0",
        '{"bee": [0.5, 1], "red_ant": [2.25, 0]}',
        '{"bee": {"size": 0.5, "wings": true}, "red_ant": {"wings": false, "size": 2.25}}',
    ],
)
def test_layouts_give_the_same_matrix(read, text):
    assert read(text) == [[2.25, 0], [0.5, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("bee", "bea"), "only 1 of the data's 2 classes.*'bee'.*'bea'"),
        (TABLE + "bee,1,1", "'bee' has more than one row"),
        (TABLE.replace("0.5", ""), "attribute 1 of class 'bee' is ''"),
        (TABLE.replace("0.5", "NaN"), "attribute 1 of class 'bee' is 'NaN'"),
        ("bee;1,234\nred_ant;2", "'1,234'"),
        ('{"bee": [1], "red_ant": [2, 0]}', "'bee' has 1 attributes.* 2"),
    ],
)
def test_faults_are_named(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("large", "small"),
    [("1,500.25", "0.5"), ("1.500,25", "0,5"), ("1\N{NO-BREAK SPACE}500,25", "5E-1")],
)
def test_grouped_thousands(read, large, small):
    assert read(f"name;a;Notes\nbee;{small};\nred_ant;{large};checked") == [[1500.25], [0.5]]


def test_numbered_columns_do_not_stand_in_for_a_missing_class(read):
    with pytest.raises(ValueError, match="only 2 of the data's 3 classes"):
        read(",0,1,2\n0,.5,.5,.5\n1,.5,.5,.5", names="012")
