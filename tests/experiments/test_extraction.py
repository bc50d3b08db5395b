import numpy as np
import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from hdfa_plugins.data import ClassSplit, ImageSet
from hdfa_plugins.service.extraction import extract_features

IMAGES = ImageSet(
    list(np.random.default_rng(0).integers(0, 256, (3, 40, 50, 3), dtype=np.uint8)),
    torch.tensor([2, 0, 1]),
    ("a", "b", "c"),
    torch.tensor([True, False, True]),
    ClassSplit([0], [1], [2]),
)


def test_features_are_those_of_the_saved_model(tmp_path):
    model = timm.create_model("test_resnet").eval()
    save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    maps = model.forward_features(torch.stack([transform(IMAGES.image(i)) for i in range(3)]))
    state = torch.get_rng_state()
    data = extract_features(IMAGES, f"local-dir:{tmp_path}", batch_size=2)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(data.features, maps.mean((2, 3)))
    assert (data.labels.tolist(), data.is_train.tolist()) == ([2, 0, 1], [True, False, True])
    assert (data.class_names, data.split) == (IMAGES.class_names, IMAGES.split)


@pytest.mark.parametrize("backbone", ["test_vit", "test_resnet"])
def test_any_size(backbone):
    small, large = (extract_features(IMAGES, backbone, size=s, pretrained=False) for s in (32, 64))
    assert small.features.shape == large.features.shape
    assert not torch.equal(small.features, large.features)


def test_a_misspelt_backbone_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"Try resnet18\.a1_in1k"):
        extract_features(IMAGES, "resnt18.a1_in1k")
