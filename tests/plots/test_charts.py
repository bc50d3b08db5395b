import io
import subprocess
import sys

import numpy as np
import pytest
import torch

from hdfa_plugins import plots

AWKWARD = [r"$\nonsense{$", "_hidden", "<b>"]


def legend_of(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_accuracy_is_drawn_against_the_classes_seen():
    figure = plots.accuracy({"hdfa": torch.tensor([90.0, 80.0], requires_grad=True)}, [50, 60])
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[50, 90], [60, 80]]


def test_names_stay_text():
    figure = plots.inner_loss({name: [2, 1] for name in AWKWARD})
    figure.savefig(io.BytesIO())
    assert legend_of(figure) == AWKWARD


def test_the_roc_area_is_the_share_of_well_ordered_pairs():
    figure = plots.roc({"a": [0.1, 0.6, 0.4, 0.9]}, [False, False, True, True])
    assert legend_of(figure) == ["a (area 75.0)"]


def test_histograms_give_shares_of_each_group():
    figure = plots.score_histogram([0, 0, 0, 1, 1], [0, 0, 0, 0, 1])
    known, unknown = (patch.get_data().values for patch in figure.axes[0].patches)
    assert (known[0], known[-1], unknown[0], unknown[-1]) == (75, 25, 0, 100)
    assert legend_of(plots.radii([2, 2], [2])) == ["real (2)", "synthetic (1)"]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.accuracy({}), "at least one"),
        (lambda: plots.accuracy({"a": [1, 2]}, [5]), "2 values for 1 experiences"),
        (lambda: plots.inner_loss({"a": [np.nan]}), "NaN"),
        (lambda: plots.roc({"a": [1, 2]}, [1, 1]), "both known and unknown"),
        (lambda: plots.radii([1], []), "'synthetic' are empty"),
        (lambda: plots.image_grid({"a": torch.zeros(2, 64)}), r"\(2, 64\)"),
    ],
)
def test_bad_input_names_its_cause(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def test_pyplot_is_never_imported():
    code = (
        "import io, sys; from hdfa_plugins import plots;"
        "plots.radii([1, 2], [1]).savefig(io.BytesIO());"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
