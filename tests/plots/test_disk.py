import io

import numpy as np
import pytest
import torch
from scipy.spatial.distance import squareform
from sklearn.manifold._t_sne import _joint_probabilities

from hdfa_plugins import HDFA, plots
from hdfa_plugins.geometry import pairwise_distance
from hdfa_plugins.plots._projection import PROJECTIONS, affinities, co_sne, mds

NAMES = np.array([r"$\bad{$", "_b", "c"])


def clusters(count=12):
    labels = torch.arange(3).repeat_interleave(count)
    return torch.eye(8)[labels] + 0.08 * torch.randn(len(labels), 8), labels


def test_affinities_match_scikit_learn():
    x = torch.randn(40, 5)
    distances = torch.cdist(x, x)
    expected = squareform(_joint_probabilities(distances.square().numpy(), 8.0, 0))
    np.testing.assert_allclose(affinities(distances, 8.0), expected, atol=1e-5)


@pytest.mark.parametrize("projection", PROJECTIONS)
def test_projections_keep_neighbours_together(projection):
    x, labels = clusters()
    y = PROJECTIONS[projection](x, -1.0, 0)
    assert labels[torch.cdist(y, y).fill_diagonal_(torch.inf).argmin(1)].equal(labels)


def test_co_sne_keeps_the_order_of_radii_inside_the_disk():
    x, labels = clusters()
    radii = co_sne(x * torch.tensor([1.0, 0.4, 1.8])[labels, None], -0.1, 0).norm(dim=-1)
    middle, inner, outer = radii.view(3, -1).mean(1)
    assert inner + 0.1 < middle < outer - 0.1
    assert radii.max() < 1


def test_mds_reproduces_distances_along_a_geodesic():
    x = torch.linspace(-1, 1, 9)[:, None] * torch.ones(4)
    y = mds(x, -1.0, 0).float()
    torch.testing.assert_close(torch.cdist(y, y), pairwise_distance(x, x), atol=0.02, rtol=0)


def test_the_disk_tells_kinds_apart_and_leaves_the_generator_alone():
    x, labels = clusters()
    state = torch.get_rng_state()
    figure = plots.disk(x.numpy(), NAMES[labels], NAMES[:2])
    figure.savefig(io.BytesIO())
    assert torch.get_rng_state().equal(state)
    axes = figure.axes[0]
    words = [text.get_text() for text in axes.get_legend().get_texts()]
    assert words == [*NAMES[:2], "real", "augmented", f"synthetic: {NAMES[0]} + {NAMES[1]}"]
    assert [line.get_marker() for line in axes.lines] == ["+", "o", "x", "o", "x", "D"]


# The ODEs widen classes that lie far apart.
@pytest.mark.parametrize(("flows", "widest"), [(False, 1.4), (True, 2.5)])
def test_draws_surround_their_class_and_synthetic_ones_lie_between_their_parents(flows, widest):
    x, labels = clusters(40)
    model = HDFA(flows=flows).fit(x, 10 * labels)
    drawn = plots.augment(model, torch.tensor([20, 0, 10]), draws=400)
    real = {10 * k: drawn.embed(x[labels == k]) for k in range(3)}
    assert (drawn.classes, len(drawn.pairs)) == ([20, 0, 10], 3)
    for name, draws in zip(drawn.classes, drawn.augmented, strict=True):
        assert (draws.mean(0) - real[name].mean(0)).norm() < 0.05
        assert 0.7 < draws.var(0).sum() / real[name].var(0).sum() < widest
    for (first, second), draws in zip(drawn.pairs, drawn.synthetic, strict=True):
        assert (draws.mean(0) - (real[first] + real[second]).mean(0) / 2).norm() < 0.05


def test_a_model_of_any_engine_shows_the_synthetic_classes_that_it_could_have_had():
    x, labels = clusters()
    assert plots.augment(HDFA(estimator="local", pairs=0).fit(x, labels)).pairs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["c", "d"]}, "no class 'd'"),
        ({"classes": ["c"]}, "2 to 10 classes"),
        ({"projection": "pca"}, "Unknown projection"),
    ],
)
def test_bad_choices_are_refused(options, message):
    x, labels = clusters()
    with pytest.raises(ValueError, match=message):
        plots.disk(x, NAMES[labels], **options)
