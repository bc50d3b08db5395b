import pytest
import torch
from torch.nn.functional import pad
from torch.utils.data import default_collate

from hdfa_plugins.experiments.pixels import Mirrored, Shifted, Still, to_float
from hdfa_plugins.experiments.training import mixed_precision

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
    assert not mixed_precision(torch.device("cpu"))
