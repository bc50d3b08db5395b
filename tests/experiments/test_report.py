import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image

from hdfa_plugins.data import FeatureSet
from hdfa_plugins.experiments.report import disk_figure, figures, save_figure, write_report
from hdfa_plugins.experiments.results import Result

MARKUP = '<script>alert("$^$")</script> & é'
OPEN_SET = {"unknown_scores": np.arange(4.0), "is_unknown": np.arange(4) > 1}
HFA = {"inner_losses": np.array([2, 1.0]), "real_radii": np.ones(3), "synthetic_radii": np.ones(0)}
NO_AUG = HFA | {"inner_losses": np.ones(0)}
HDFA = HFA | {"synthetic_radii": np.full(2, 0.5)}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("scores", "extras", "expected"),
    [
        ({"accuracy": 1.0}, NO_AUG, []),
        ({"accuracies": [2.0, 1.0]}, {"classes": [2, 4]}, ["accuracy"]),
        ({}, HFA, ["inner-loss"]),
        ({}, HDFA | OPEN_SET, ["inner-loss", "roc", "scores", "radii"]),
    ],
)
def test_the_plots_are_those_that_the_results_allow(scores, extras, expected):
    assert list(figures([Result("other", 1.0, {}), Result("m", 1.0, scores, extras)])) == expected


def test_the_page_is_self_contained_and_words_stay_text(tmp_path):
    results = [Result(MARKUP, 1.0, {"accuracy": 71.256}, OPEN_SET)]
    write_report(tmp_path / "r.html", MARKUP, {"data": {"classes": [MARKUP]}}, results)
    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert page.texts.count(MARKUP) == 4  # the title, the heading, the method and the setting
    assert {"71.26", "data.classes", "torch"} <= set(page.texts)
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    sources = [attrs["src"] for _, attrs in page.tags if "src" in attrs]
    decoded = [base64.b64decode(s.removeprefix("data:image/png;base64,")) for s in sources]
    assert [Image.open(io.BytesIO(data)).format for data in decoded] == ["PNG", "PNG"]


def test_a_feature_file_becomes_a_saved_picture(tmp_path):
    data = FeatureSet(torch.randn(12, 4), torch.arange(12) % 3, ("z", "y", "x"))
    figure = disk_figure(data, ["z", "x"], "mds", 0)
    assert [t.get_text() for t in figure.axes[0].get_legend().get_texts()][:2] == ["z", "x"]
    save_figure(figure, tmp_path / "disk.PNG")
    with pytest.raises(ValueError, match=r"End it in \.png"):
        save_figure(figure, tmp_path / "disk")
    assert [path.name for path in tmp_path.iterdir()] == ["disk.PNG"]
    assert Image.open(tmp_path / "disk.PNG").format == "PNG"
