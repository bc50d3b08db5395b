"""A stored classifier as one ONNX file, which runs without this package.

The input is float32, or float64 where float32 would lose the answer, as with Unix times. The
backbone's normalisation is inside the model. The metadata `unknown_thresholds` gives the score
above which to reject, for several rates of false rejections.

The metadata `images` says how to prepare an image: `resize` its shorter side with that `filter`,
then `crop` the central square. If it has a `mode`, `resize` and `crop` are each [height, width]:

- "squash" stretches the image to `resize`, and crops its centre.
- "cover" scales it until it just covers `resize`, and crops its centre.
- "border" scales it until it just fits, and crops its centre or pads it with the colour `fill`.

`levels` are the values that become black and white, in deep grey images of floats ("f") or integers
("i"). `format_version` is 2 if there is a `mode`, `levels` or a float64 input, and otherwise 1.
"""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import timm.data
import torch
from torch import Tensor, nn

from hdfa_plugins._support.atomic import atomic_path
from hdfa_plugins.classifier.hdfa import HDFA, snapshot_of
from hdfa_plugins.core.preprocessing import FeatureTransform, tukey
from hdfa_plugins.service import extraction
from hdfa_plugins.service.notes import Backbone, notes_of

# A file that version 1's manual would mislead, in its input's type or its recipe, has version 2.
_FIRST_VERSION, FORMAT_VERSION = 1, 2
_COARSE = 1e-3  # of a feature's typical length. If float32 rounds by more, the input is float64.
_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)
_LARGEST = 2**31 - 2**24  # bytes, in one protocol buffer


class _Both(nn.Module):
    def __init__(self, front: nn.Module, logits: Any) -> None:
        super().__init__()
        self.front, self.logits = front, logits

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self.front(x)
        return self.logits(features), self.logits.unknown_score(features)


class _Normalise(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.mean, self.std = (
            nn.Buffer(torch.tensor(config[key])[:, None, None]) for key in ("mean", "std")
        )

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class _Doubles(nn.Module):
    """Takes over the `prepare` of a transform, in float64, and leaves the transform the rest."""

    def __init__(self, transform: FeatureTransform) -> None:
        super().__init__()
        self.gain = nn.Buffer(transform.doublings.sum().double().exp2())
        self.softness = float(transform.tukey_softness) if transform.tukey else None
        self.asinh = nn.Buffer(transform.asinh.double())
        self.shift, self.unit = nn.Buffer(transform.shift.double()), float(transform.unit)
        fresh = FeatureTransform(len(transform.shift))
        for name in ("doublings", "tukey", "asinh", "shift", "unit"):
            setattr(transform, name, getattr(fresh, name))

    @staticmethod
    def are_needed(transform: FeatureTransform) -> bool:
        """Whether rounding a typical feature to float32 would move it noticeably."""
        exact = copy.deepcopy(transform).double()
        typical = exact.inverse(torch.zeros_like(exact.centre))
        moved = exact.standardise(exact.prepare(torch.stack([typical, typical * (1 + 2**-24)])))
        return bool(len(transform.doublings) or (moved.diff(dim=0).abs() > _COARSE).any())

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.gain
        x = x if self.softness is None else tukey(x, self.softness)
        if len(self.asinh):  # ONNX runtimes have no asinh for float64.
            centre, scale = self.asinh
            u = (x - centre) / scale.where(scale > 0, 1)
            x = (u.sign() * (u.abs() + (u * u + 1).sqrt()).log() * scale).where(scale > 0, x)
        return ((x - self.shift) / self.unit).float()


def export_onnx(model: HDFA, path: Path, backbone: Backbone | None) -> str:
    """Write the file, and say what it takes."""
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise ImportError("Exporting needs two more packages: pip install onnx onnxscript")
    now = snapshot_of(model)
    logits: Any = model.module().cpu()
    metadata: dict[str, Any] = {"format_version": _FIRST_VERSION, "classes": model.classes}
    name, front, dtype = "features", nn.Sequential(), torch.float32
    shape = [now.model.classifier.in_features]
    if backbone is not None:
        network, config = extraction.load_backbone(*backbone)
        network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        name, shape = "images", list(config["input_size"])
        front = nn.Sequential(_Normalise(config), network, nn.Flatten())
        folder = backbone.folder  # Its whole path is the user's own affair.
        metadata["backbone"] = f"local-dir:{folder.name}" if folder else backbone.name
        metadata["images"] = recipe = _recipe(config, notes_of(model).get("levels"))
        metadata["format_version"] = FORMAT_VERSION if len(recipe) > 3 else _FIRST_VERSION
    elif _Doubles.are_needed(transform := logits.classifier.transform):
        front, dtype = nn.Sequential(_Doubles(transform)), torch.float64
        metadata["format_version"] = FORMAT_VERSION
    if backbone is None and now.columns:
        metadata["columns"] = now.columns
    both = _Both(front, logits).eval()
    example = torch.rand(3, *shape, generator=torch.Generator(), dtype=dtype, device="cpu")
    if (size := sum(t.nbytes for t in both.state_dict().values())) > _LARGEST:
        raise ValueError(f"An ONNX file holds 2 GB, and this is {size / 1e9:.1f}. Lower `rank`.")
    with torch.no_grad():
        both(example)  # A backbone that does not suit the classifier is refused in plain words.
    metadata["unknown_thresholds"] = {str(rate): now.threshold(rate) for rate in _RATES}
    with _quietly():
        program = torch.onnx.export(
            both,
            (example,),
            input_names=[name],
            output_names=["logits", "unknown_score"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.metadata_props.update({k: json.dumps(v) for k, v in metadata.items()})
    with atomic_path(path) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
    kind = str(dtype).removeprefix("torch.")
    return f"{kind} {name} of shape (batch, {', '.join(map(str, shape))})"


def _recipe(config: dict[str, Any], levels: Any) -> dict[str, Any]:
    """timm's preparation of an image, in the terms of this module's docstring."""
    crop, mode = list(config["input_size"][1:]), config["crop_mode"]
    resize = [int(side / config["crop_pct"]) for side in crop]
    # Some versions of timm ignore the configuration's filter for crops that are not square.
    used = timm.data.create_transform(**config).transforms[0].interpolation.value
    recipe = {"resize": resize[0], "crop": crop[0], "filter": used}
    if mode != "center" or crop[0] != crop[1]:
        recipe |= {"resize": resize, "crop": crop, "mode": "cover" if mode == "center" else mode}
    if mode == "border":
        recipe["fill"] = [round(255 * value) for value in config["mean"]]
    return recipe | ({"levels": levels} if levels else {})


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own internals."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
