import pytest
import torch
from torch.nn.functional import pad
from torch.utils.data import default_collate

from hdfa_plugins.experiments.backbones import make_backbone
from hdfa_plugins.experiments.pixels import Mirrored, Shifted, Still, distort, to_float
from hdfa_plugins.experiments.training import Schedule, mixed_precision, train

IMAGE = torch.arange(3 * 8 * 10).view(3, 8, 10).byte()


@pytest.mark.parametrize(
    ("kind", "shifts", "sides"),
    [(Still, [1], 1), (Shifted, [0, 1, 2], 1), (Mirrored, [0, 1, 2], 2)],
)
def test_a_batch_holds_every_view_of_an_image_and_no_other(kind, shifts, sides):
    batch, _ = default_collate([(kind.mark(IMAGE), 0)] * 400)
    padded = pad(to_float(IMAGE), (1,) * 4)
    crops = [padded[:, top : top + 8, left : left + 10] for top in shifts for left in shifts]
    views = torch.stack([view for crop in crops for view in (crop, crop.flip(-1))[:sides]])
    assert type(batch) is torch.Tensor and torch.equal(batch.unique(dim=0), views.unique(dim=0))


@pytest.mark.parametrize(("capability", "native"), [((7, 5), False), ((8, 0), True)])
def test_bfloat16_is_used_only_where_it_is_native(capability, native, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch, "autocast", lambda *_, enabled, **__: enabled)
    assert mixed_precision(torch.device("cuda")) is native


@pytest.mark.parametrize(
    ("has", "dtype"),
    [("avx512_bf16", torch.bfloat16), ("amx_bf16", torch.bfloat16), ("avx512_f", torch.float32)],
)
def test_a_cpu_that_has_bfloat16_trains_in_it_and_keeps_features_in_float32(
    has, dtype, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {has: True})
    backbone, seen = make_backbone("multiscale"), []
    backbone.layers[0][0].register_forward_hook(lambda *call: seen.append(call[-1].dtype))
    pixels = torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)

    def loss(images, _):
        seen.append((features := backbone(images)).dtype)
        return features[:, 0].sum()

    train(backbone, loss, pixels, torch.arange(2), Schedule(1, 0.01), 0)
    assert seen == [dtype, torch.float32]


def test_distortion_covers_a_square_and_keeps_colours_in_range():
    images = to_float(torch.tensor([200, 90, 20])[:, None, None].expand(300, 3, 16, 24))
    distorted = distort(images)
    covered = (distorted == 0).all(1)
    assert covered.any(2).sum(1).eq(6).all() and covered.any(1).sum(1).eq(9).all()
    assert covered.any(0).all()
    brightness = (distorted * 64 + 120).mean(1).masked_fill(covered, 0).amax((1, 2)) / (310 / 3)
    assert 0.69 < brightness.min() < 0.75 and 1.25 < brightness.max() < 1.35
    assert distorted.min() >= -120 / 64 and distorted.max() <= 135 / 64
