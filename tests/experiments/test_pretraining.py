from dataclasses import replace

import numpy as np
import pytest
import torch

from hdfa_plugins.data import ImageSet
from hdfa_plugins.experiments.episodic.recipes import pretrained_features
from hdfa_plugins.experiments.training import Schedule
from tests.data.layouts import pixels

LABELS = torch.arange(4).repeat_interleave(3)
BASE = (LABELS == 1) | (LABELS == 3)


@pytest.fixture
def images():
    return ImageSet([pixels(60 * int(y), 16) for y in LABELS], LABELS, tuple("abcd"))


def features(images, base=BASE, recipe="small", **options):
    options = {"size": 16, "schedule": Schedule(1, 0.1)} | options
    return pretrained_features(images, base, recipe, "fewshot", **options).features


def test_only_the_base_images_are_trained_on(images):
    def with_another(row):
        sources = [pixels(255, 16) if i == row else s for i, s in enumerate(images.sources)]
        return features(replace(images, sources=sources))[-1]

    original = features(images)
    assert original.shape == (12, 2048)
    assert torch.equal(with_another(0), original[-1])
    assert not torch.equal(with_another(3), original[-1])


def test_an_image_and_its_mirror_image_get_one_feature(images):
    sides = [np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)]
    sides += [sides[0][:, ::-1].copy(), sides[0][::-1].copy()]
    images = replace(images, sources=[*sides, *images.sources[3:]])
    found = features(images, recipe="paper", backbone="multiscale")
    assert torch.allclose(found[0], found[1], atol=1e-5) and (found[0] - found[2]).norm() > 0.1


def test_rotated_views_are_read_apart_from_the_upright_ones(images):
    image = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    turned = [np.rot90(image, quarters).copy() for quarters in range(4)]
    images = replace(images, sources=[*images.sources[:8], *turned])
    upright, rotated = features(images, LABELS < 2)[8:].chunk(2, 1)
    # An image's rotated views are the three other images. Its upright views only resemble it.
    alone = rotated.sum(0) - 3 * rotated
    assert torch.cdist(alone / 0.7, upright).argmin(1).tolist() == [0, 1, 2, 3]


def test_the_network_is_reused(images, tmp_path, monkeypatch):
    first = features(images, cache=tmp_path)
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: pytest.fail("trained again"))
    assert torch.equal(features(images, cache=tmp_path), first)


def test_a_network_is_not_reused_for_other_code(images, tmp_path, monkeypatch):
    features(images, cache=tmp_path)
    monkeypatch.setattr("hdfa_plugins.experiments.training.code_digest", lambda *_: "other")
    features(images, cache=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_bad_input(images):
    with pytest.raises(ValueError, match="at least 2 base classes"):
        features(images, LABELS == 0)
